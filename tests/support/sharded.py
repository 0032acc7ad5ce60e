"""What the tests of `attnkit.distributed` share."""

import torch
import torch.distributed as dist

from tests.support import formula
from tests.support.accuracy import assert_accurate, assert_identical, assert_lse_accurate


def of_this_rank(values):
    return values[dist.get_rank()]


def check_results(results, call):
    """Every rank has the same `out` and `lse`, and they meet the error rule for the whole call."""
    exact, plain = formula.flash_attn(**call), formula.flash_attn(**call, precision=call["q"].dtype)
    out, lse = results[0]
    assert (out.dtype, lse.dtype) == (call["q"].dtype, torch.float32)
    assert_accurate(out, exact[0], plain[0], "out")
    assert_lse_accurate(lse, exact[1], call)
    assert_identical(results, results[:1] * len(results))
