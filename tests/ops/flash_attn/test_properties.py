"""Random calls, with every feature crossed with every other."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.accuracy import check_attention
from tests.support.memory import STRIDES
from tests.support.process import THREAD_COUNTS, threads
from tests.support.strategies import SHAPES, cases, strides


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=20, phases=[Phase.generate])  # a smaller seed is no simpler a case
@given(data=st.data())
def test_any_call_obeys_the_error_rule(backend, shape, dtype, data):
    call, chosen = data.draw(cases(shape, dtype)).call(), data.draw(strides())
    for name, x in call.items():
        if isinstance(x, torch.Tensor):
            call[name] = STRIDES[chosen.get(name, chosen["others"])](x)
    with threads(data.draw(st.sampled_from(THREAD_COUNTS), label="threads")):
        check_attention(call)
