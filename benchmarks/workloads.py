"""Models, as the shapes of their parameters."""

from dataclasses import dataclass
from math import prod

import torch

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    shapes: list[Shape]
    channels_last: bool = False
    tensors_per_group: int | None = None

    @property
    def numel(self) -> int:
        return sum(map(prod, self.shapes))

    def tensors(self, device: str, dtype: torch.dtype, scale: float) -> list[torch.Tensor]:
        tensors = [torch.randn(s, device=device).mul_(scale).to(dtype) for s in self.shapes]
        if self.channels_last:
            layout = torch.channels_last
            return [t.contiguous(memory_format=layout) if t.ndim == 4 else t for t in tensors]
        return tensors

    def matrices(self) -> "Workload":
        """What torch's Muon takes: no vectors, and filters as matrices."""
        shapes: list[Shape] = [(s[0], prod(s[1:])) for s in self.shapes if len(s) > 1]
        return Workload(shapes, tensors_per_group=self.tensors_per_group and 1)

    def groups(self, params: list[torch.Tensor]) -> list[dict]:
        size = self.tensors_per_group or len(params)
        return [{"params": params[at : at + size]} for at in range(0, len(params), size)]


def transformer(width: int, layers: int, vocabulary: int = 50257) -> list[Shape]:
    norm = [(width,), (width,)]
    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [*norm, *norm, *(shape for size in sizes for shape in (size, size[1:]))]
    return [(vocabulary, width), (1024, width), *layer * layers, *norm]


def resnet50() -> list[Shape]:
    def convolution(outputs: int, inputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, channels = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(4 * width, channels, 1)
        for _ in range(blocks):
            shapes += convolution(width, channels, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            channels = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


WORKLOADS = {
    "gpt2": Workload(transformer(768, 12)),
    "resnet50": Workload(resnet50()),
    "resnet50-nhwc": Workload(resnet50(), channels_last=True),
    "lora": Workload([(8, 1024)] * 448),
    "tiny": Workload([(32, 32), (32,)] * 500),
    "groups": Workload(resnet50(), tensors_per_group=3),
    "odd": Workload([(n * 37 % 1013 + 1, n * 101 % 787 + 1) for n in range(1, 98)]),
    "1b": Workload(transformer(2048, 18)),
    "smoke": Workload([(33, 67), (5,)]),
}
