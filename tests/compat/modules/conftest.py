import pytest
import torch

from attnkit.compat.modules import linear, speed
from attnkit.ops.checks import FLOATS


@pytest.fixture(autouse=True)
def _as_on_avx2(monkeypatch):
    """So that every machine makes the same choices."""
    monkeypatch.setattr(speed, "SERVED", frozenset(FLOATS))
    monkeypatch.setattr(speed, "_EMULATED", frozenset([torch.float16, torch.bfloat16]))
    monkeypatch.setattr(speed, "_LEAD_FROM", {})
    monkeypatch.setattr(speed, "_RECORDED_LEAD_FROM", {})


@pytest.fixture
def served(monkeypatch):
    """The weight of each product that has run in attnkit's kernels since."""
    weights, product = [], linear.product

    def spy(x, weight, bias, scale):
        if (y := product(x, weight, bias, scale)) is not None:
            weights.append(weight.shape)
        return y

    monkeypatch.setattr(linear, "product", spy)
    monkeypatch.setattr("attnkit.compat.modules.experts.product", spy)
    return weights
