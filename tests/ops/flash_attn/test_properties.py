"""Random calls, with every feature crossed with every other."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.accuracy import check_attention
from tests.support.process import threads
from tests.support.strategies import SHAPES, in_two_parts, maybe_in_two_parts, quantised, trials


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=20, phases=[Phase.generate])  # a smaller seed is no simpler a case
@given(data=st.data())
@pytest.mark.large
def test_any_call_obeys_the_error_rule(backend, shape, dtype, data):
    trial = data.draw(trials(shape, dtype))
    with threads(trial.threads):
        check_attention(trial.call())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@settings(max_examples=12, phases=[Phase.generate])
@given(data=st.data())
@pytest.mark.large
def test_any_quantised_call_obeys_the_error_rule(backend, shape, dtype, data):
    trial = data.draw(trials(shape, dtype, quantised, maybe_in_two_parts))
    with threads(trial.threads):
        check_attention(trial.call())


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=4, phases=[Phase.generate])
@given(data=st.data())
def test_any_call_with_rotary_parts_obeys_the_error_rule(backend, shape, dtype, data):
    trial = data.draw(trials(shape, dtype, in_two_parts))
    with threads(trial.threads):
        check_attention(trial.call())
