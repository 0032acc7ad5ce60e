"""When a result counts as right."""

import torch

import attnkit
from tests.support import formula
from tests.support.memory import guarded, map_tensors
from tests.support.process import threads


def assert_accurate(actual, exact, plain, name="result"):
    """The error rule: at most twice the largest error of `plain` PyTorch against `exact`, plus one rounding."""
    assert actual.shape == exact.shape
    finite = exact.isfinite()
    assert_identical(actual.double()[~finite], exact[~finite])
    if finite.any():
        error, plain_error = ((x.double() - exact)[finite].abs().max() for x in (actual, plain))
        assert plain_error.isfinite(), f"plain PyTorch overflows on {name}, so the rule would allow anything"
        allowed = 2 * plain_error + torch.finfo(actual.dtype).eps * exact[finite].abs().max()
        assert error <= allowed, f"{name} is off by {error:.3g}, and plain PyTorch by {plain_error:.3g}"


def assert_lse_accurate(lse, exact, call):
    """The error rule in float32, whatever the inputs. PyTorch may sum a score as its BLAS does, or in order."""
    with threads(1):
        try:
            assert_accurate(lse, exact, formula.flash_attn(**call, precision=torch.float32)[1], "lse")
        except AssertionError:
            assert_accurate(lse, exact, formula.flash_attn(**call, precision=torch.float32, in_order=True)[1], "lse")


def assert_identical(actual, expected):
    """For tensors, or tuples of them. NaN equals NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def attend(call, **changes):
    """`out` and `lse` for a dictionary of arguments."""
    return attnkit.flash_attn(**call | changes, return_softmax_lse=True)


def check_attention(call, **changes):
    """Runs `flash_attn`, holds `out` and `lse` to the error rule, each in its own dtype, and returns them."""
    call = call | changes
    dtype = formula.result_dtype(**call)
    with threads(1):  # PyTorch's sums, and so the bound, would depend on the thread count
        exact, plain = formula.flash_attn(**call), formula.flash_attn(**call, precision=dtype)
    out, lse = attend(call)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    assert_accurate(out, exact[0], plain[0], "out")
    assert_lse_accurate(lse, exact[1], call)
    return out, lse


def assert_stays_inside(call, side):
    expected = attend(call)
    fenced = map_tensors(lambda x: guarded(x, side), call | {"out": torch.empty_like(expected[0])})
    assert_identical(attend(fenced), expected)
