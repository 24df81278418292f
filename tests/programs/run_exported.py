"""Train with exported files, where symstep cannot be imported."""

import io
import runpy
import sys
from pathlib import Path

import torch


def train(make, case):
    """Two groups, a schedule, a parameter that rests, and a resume from a checkpoint."""
    generator = torch.Generator().manual_seed(0)
    dtype = getattr(torch, case.get("dtype", "float32"))

    def random(shape):
        return torch.randn(shape, generator=generator).to(dtype)

    params = [random(shape).requires_grad_() for shape in case["shapes"]]
    if params[-1].ndim == 4:
        params[-1].data = params[-1].data.contiguous(memory_format=torch.channels_last)

    def build():
        return make([{"params": params[:1], **case.get("group", {})}, {"params": params[1:]}])

    optimizer = build()
    for step in range(5):
        if step == 2:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer = build()
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            optimizer.param_groups[1].update(case.get("later", {}))
            if "lr" in optimizer.defaults:
                scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for param in params:
            param.grad = random(param.shape)
        if step in (0, 3):
            params[1].grad = None
        optimizer.step(*[lambda: torch.tensor(0.7)] * case.get("has_loss", False))
        if step >= 2 and "lr" in optimizer.defaults:
            scheduler.step()
    viewed = []
    if "view" in case:
        with optimizer.view(case["view"]):
            viewed = [param.detach().clone() for param in params]
    return [p.detach() for p in params], [dict(optimizer.state[p]) for p in params], viewed


if __name__ == "__main__":
    sys.modules["symstep"] = None
    folder, results = Path(sys.argv[1]), {}
    for name, case in torch.load(folder / "cases.pt").items():
        names = runpy.run_path(str(folder / f"{name}.py"))
        classes = [x for x in names.values() if isinstance(x, type)]
        (exported,) = (x for x in classes if issubclass(x, torch.optim.Optimizer))
        results[name] = train(exported, case)
    torch.save(results, folder / "results.pt")
