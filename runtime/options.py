"""The settings that apply to a whole optimizer."""

from typing import NamedTuple

from symstep.codegen.compiler import require_choice

BACKENDS = ("auto", "triton", "numba", "torch")


class Options(NamedTuple):
    backend: str = "auto"
    flatten: bool = False
    in_backward: bool = False
    offload: bool = False
    skip_nonfinite: bool = False
    debug: bool = False

    def check(self) -> None:
        for name, value in self._asdict().items():
            require_choice(name, value, BACKENDS if name == "backend" else (False, True))
        if self.debug and self.in_backward:
            raise ValueError(
                "debug=True looks at a whole step, and in_backward=True takes it in parts."
            )
