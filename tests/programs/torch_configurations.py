"""Save torch's own test configurations. Importing them freezes global flags, hence a process."""

import sys

import torch
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

found = {}
for info in optim_db:
    cpu = torch.device("cpu")
    errors = info.optim_error_inputs_func(device=cpu, dtype=torch.float32)
    found[info.optim_cls.__name__] = {
        "valid": [case.kwargs for case in info.optim_inputs_func(device=cpu, dtype=torch.float32)],
        "invalid": [
            (case.optimizer_error_input.kwargs, case.error_type.__name__, case.error_regex)
            for case in errors
            if case.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR
            and case.optimizer_error_input.params is None
        ],
    }
torch.save(found, sys.argv[1])
