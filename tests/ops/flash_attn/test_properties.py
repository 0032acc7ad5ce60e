"""Random calls, with every feature crossed with every other."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.accuracy import check_attention
from tests.support.process import threads
from tests.support.strategies import SHAPES, trials


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=20, phases=[Phase.generate])  # a smaller seed is no simpler a case
@given(data=st.data())
def test_any_call_obeys_the_error_rule(backend, shape, dtype, data):
    trial = data.draw(trials(shape, dtype))
    with threads(trial.threads):
        check_attention(trial.call())
