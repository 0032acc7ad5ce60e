"""The ring's arithmetic, for more ranks than a test can start."""

import torch

from attnkit.distributed._ring import merged
from tests.support import formula
from tests.support.accuracy import assert_accurate, attend


def test_512_partial_results_meet_the_error_rule(dtype):
    q, (k, v) = torch.randn(1, 3, 2, 32).to(dtype), torch.randn(2, 1, 2048, 2, 32).to(dtype)
    state = torch.zeros(q.shape), torch.full((1, 2, 3), torch.inf, dtype=torch.float64)
    for keys, values in zip(k.chunk(512, 1), v.chunk(512, 1), strict=True):
        out, lse = attend({"q": q, "k": keys, "v": values})
        state = merged(state, (out.float(), lse))
    exact, plain = formula.flash_attn(q, k, v), formula.flash_attn(q, k, v, precision=dtype)
    assert_accurate(state[0].to(dtype), exact[0], plain[0], "out")
    assert_accurate(state[1].float(), exact[1], formula.flash_attn(q, k, v, precision=torch.float32)[1], "lse")
