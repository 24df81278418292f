"""What can be known about the GPU kernels without a GPU."""

import json

import pytest
from support import ROOT, python

from symstep.rules import CATALOGUE

pytest.importorskip("triton")
SAMPLE = ["adamw", "lars", "adafactor"]
TRIGONOMETRIC = ["sgld"]


@pytest.mark.parametrize("arch", ["sm_90", "sm_80", "sm_100", "gfx942"])
def test_kernels_compile_to_wide_single_accesses_with_no_spills(arch, request):
    rules = CATALOGUE if arch in request.config.getoption("--every-kernel") else SAMPLE
    report = json.loads(python(ROOT / "tests/programs/compile_for_gpus.py", arch, *rules).stdout)
    for name, kernels in report.items():
        for kernel in kernels:
            assert kernel["local"] == 0 or name in TRIGONOMETRIC, name
            assert not kernel.get("approximate") or "state" in name, name
            if any(kernel["bytes"]):
                check_accesses(name, kernel)


def check_accesses(name, kernel):
    """Each byte of a full block moves once, in a 16-byte access."""
    elements = kernel["elements"] // kernel["threads"]
    for found, size in zip(kernel["wide"], kernel["bytes"], strict=True):
        expected = size * elements // 16
        if kernel["has_branches"]:  # A load that no branch needs is dropped.
            assert 0 < found <= expected or found == expected, name
        else:  # Tiles also move the values of their rows and columns.
            assert found == expected if kernel["is_flat"] else found >= expected, name
    if "instructions" in kernel and name not in TRIGONOMETRIC:
        per_byte = kernel["instructions"] / elements / sum(kernel["bytes"])
        assert 0 < per_byte < 5 or not kernel["is_flat"], name
        # int8 kernels are not below 5, but stay within the 10 that an H100 can issue.
        assert per_byte < 10 or "int8" not in name, name
