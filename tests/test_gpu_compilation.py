"""What can be known about the GPU kernels without a GPU."""

import json

import pytest
from support import ROOT, python

from symstep.codegen.dialects import TRITON
from symstep.rules import CATALOGUE

pytest.importorskip("triton")
SAMPLE = ["adamw", "lars", "rprop"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_kernels_compile_to_wide_single_accesses_with_no_spills(arch, request):
    rules = CATALOGUE if arch == "sm_90" or request.config.getoption("--every-kernel") else SAMPLE
    report = json.loads(python(ROOT / "tests/programs/compile_for_gpus.py", arch, *rules).stdout)
    for name, kernels in report.items():
        for kernel in kernels:
            assert kernel["local"] == 0, name
            assert not kernel.get("approximate"), name
            if not kernel["is_element_stage"]:
                continue
            elements = TRITON.block // kernel["threads"]
            # Each byte of a full block moves once, in a 16-byte access.
            assert kernel["wide"] == [size * elements // 16 for size in kernel["bytes"]], name
            if arch == "sm_90":
                assert 0 < kernel["instructions"] / elements / sum(kernel["bytes"]) < 5, name
