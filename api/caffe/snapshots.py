"""Snapshots: all that a run needs in order to go on exactly, in one torch file."""

import contextlib
import os
import pickle
import random
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from symstep.runtime.groups import as_builtin

from .config import SolverConfig


class Snapshots:
    """Files called `<snapshot_prefix>_iter_<i>.pt`. With no prefix, the solver file gives one."""

    def __init__(self, config: SolverConfig, objects: Mapping[str, Any]) -> None:
        source = Path(config.source or "solver").with_suffix("")
        prefix = config.snapshot_prefix
        path = Path(prefix) if prefix else source
        if prefix and (path.is_dir() or prefix.endswith(("/", os.sep))):
            path /= source.name
        self._folder, self._stem, self._objects = path.parent, f"{path.name}_iter_", objects
        self._pointer = self._folder / f".{self._stem}latest"

    def check_writable(self) -> None:
        """Find out now, and not after hours of training."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            for name in self._objects.keys() - {"model", "solver"}:
                file.seek(0)
                torch.save(self._objects[name].state_dict(), file)
                file.truncate()
                file.seek(0)
                try:
                    torch.load(file, weights_only=True)
                except pickle.UnpicklingError:
                    raise ValueError(
                        f"A snapshot could not restore {name!r}: its state_dict() must hold "
                        "tensors and built-in types only."
                    ) from None

    def latest(self) -> Path | None:
        """The last that was written, which an earlier and longer run may have gone beyond."""
        pattern = re.compile(rf"{re.escape(self._stem)}(\d+)\.pt")
        found = {int(m[1]): p for p in self._folder.glob("*") if (m := pattern.fullmatch(p.name))}
        with contextlib.suppress(OSError, ValueError, KeyError):
            return found[int(self._pointer.read_text())]
        return found[max(found)] if found else None

    def save(self, iteration: int, losses: list[float]) -> Path:
        content = {name: thing.state_dict() for name, thing in self._objects.items()}
        generators = {
            "python": random.getstate(),
            "numpy": as_builtin(np.random.get_state()),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        }
        path = self._folder / f"{self._stem}{iteration}.pt"
        unfinished = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with unfinished.open("wb") as file:
                torch.save(content | {"loop": {"losses": losses, "generators": generators}}, file)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
            unfinished.write_text(str(iteration))
            unfinished.replace(self._pointer)
        finally:
            unfinished.unlink(missing_ok=True)
        return path

    def load(self, path: Any) -> list[float]:
        """Restore the objects and the generators, and return the recent losses."""
        content = torch.load(path, map_location="cpu", weights_only=True)
        if missing := {*self._objects, "loop"} - set(content):
            raise ValueError(f"{path} is not a snapshot of this run: it lacks {sorted(missing)}.")
        model = self._objects["model"].state_dict()
        if odd := [
            k for k in model | content["model"] if _form(model, k) != _form(content["model"], k)
        ]:
            raise ValueError(f"{path} is not a snapshot of this model: `{odd[0]}` differs.")
        for name, thing in reversed(list(self._objects.items())):  # The solver checks the shapes.
            thing.load_state_dict(content[name])
        generators = content["loop"]["generators"]
        random.setstate(generators["python"])
        np.random.set_state(generators["numpy"])
        torch.set_rng_state(generators["torch"])
        torch.cuda.set_rng_state_all(generators["cuda"][: torch.cuda.device_count()])
        return content["loop"]["losses"]


def _form(weights: Mapping[str, Any], key: str) -> Any:
    return key in weights and [getattr(weights[key], "shape", None)]
