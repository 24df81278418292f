import math

import pytest
import torch

from symstep.codegen.formats.floats import Floats
from symstep.codegen.formats.int8 import Codes
from symstep.codegen.ir import DType
from symstep.runtime.state.convert import recode

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")


@hypothesis.settings(max_examples=40, derandomize=True, deadline=None)
@hypothesis.given(st.integers(1, 100), st.integers(-90, 100), st.sampled_from([DType.I8, DType.U8]))
def test_codes_keep_each_value_within_half_a_spacing(columns, exponent, dtype):
    values = torch.randn(3, columns).mul(3).exp() * 2.0**exponent / 1e6
    values *= torch.randn_like(values).sign() if dtype is DType.I8 else 1
    codes = torch.empty_like(values, dtype=getattr(torch, dtype))
    parts, back = [codes, torch.empty(3, math.ceil(columns / 32))], torch.empty_like(values)
    recode(Floats(DType.F32), [values], Codes(dtype), parts)
    recode(Codes(dtype), parts, Floats(DType.F32), [back])
    for found, exact in zip(back.split(32, 1), values.split(32, 1), strict=True):
        largest = exact.abs().amax(1, keepdim=True).clamp(min=2.0**-100)
        relative, floor = (1 / 64, 1 / 900) if dtype is DType.I8 else (1 / 32, 1e-6)
        assert ((found - exact).abs() <= relative * exact.abs() + floor * largest).all()
