import pytest
import torch

import attnkit


def test_no_target_is_written_if_autograd_would_refuse_the_other():
    x, out, leaf = torch.randn(2, 8), torch.zeros(2, 8), torch.randn(2, 8, requires_grad=True)
    with pytest.raises(ValueError, match="sum_out is a leaf"):
        attnkit.rms_norm(x, residual=leaf, out=out, sum_out=leaf)
    assert not out.any()


def test_any_nan_in_rstd_reaches_the_gradient(backend):
    x, rstd = torch.randn(2, 8).bfloat16(), torch.full((2,), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    assert attnkit.rms_norm_backward(x, x, rstd, x[0])[0].isnan().all()


def test_a_scale_that_is_zero_in_float32_is_refused():
    with pytest.raises(ValueError, match="quant_scale is 1e-60"):
        attnkit.rms_norm(torch.ones(1, 8), quant="static", quant_scale=torch.tensor([1e-60], dtype=torch.float64))
