"""The settings that apply to a whole optimizer."""

from typing import NamedTuple

from symstep.codegen.compiler import require_choice
from symstep.codegen.launch_config import BACKENDS, LaunchConfig


class Options(NamedTuple):
    backend: str | LaunchConfig = "auto"
    flatten: bool = False
    in_backward: bool = False
    offload: bool = False
    skip_nonfinite: bool = False
    debug: bool = False

    def check(self) -> None:
        switches = self._asdict()
        backend = switches.pop("backend")
        require_choice("backend", getattr(backend, "backend", backend), ("auto", *BACKENDS))
        for name, value in switches.items():
            require_choice(name, value, (False, True))
        if self.debug and self.in_backward:
            raise ValueError(
                "debug=True looks at a whole step, and in_backward=True takes it in parts."
            )
