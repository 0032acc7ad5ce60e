"""`flash_attn_with_statistics`, which returns the online softmax's `row_max` and `row_sum`."""

import math

import pytest
import torch

from attnkit.ops.flash_attn import flash_attn, flash_attn_with_statistics
from tests.support.accuracy import assert_identical


@pytest.mark.parametrize(("queries", "keys"), [(20, 18), (1, 1500)], ids=["prefill", "split decode"])
def test_the_maximum_and_the_sum(backend, queries, keys):
    q, (k, v), lengths = torch.randn(2, queries, 2, 16), torch.randn(2, 2, keys, 1, 16), torch.tensor([keys, 0])
    call = {"q": q, "k": k, "v": v, "seqused_kv": lengths, "mask_mode": "causal", "softmax_scale": 0.3}
    out, statistics = flash_attn_with_statistics(**call)
    assert_identical(out, flash_attn(**call))
    hidden = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1) | (lengths == 0).view(2, 1, 1, 1)
    scores = (0.3 * torch.einsum("bind,bjd->bnij", q.double(), k[:, :, 0].double())).masked_fill(hidden, -math.inf)
    row_max = scores.amax(-1, keepdim=True)
    row_sum = (scores - row_max).exp().nan_to_num(0).sum(-1, keepdim=True)
    torch.testing.assert_close(statistics, torch.cat([row_max, row_sum], -1).float())
