"""`attnkit.compat.cann.flash_attn` has upstream's defaults."""

import pytest
import torch

import attnkit
from attnkit.compat import cann


def test_a_scale_of_1_and_always_a_pair():
    q, k, v = torch.randn(3, 2, 5, 4, 8)
    scores = torch.einsum("bind,bjnd->bnij", q, k)
    out, placeholder = cann.flash_attn(q, k, v)
    torch.testing.assert_close(out, torch.einsum("bnij,bjnd->bind", scores.softmax(-1), v))
    torch.testing.assert_close(placeholder, torch.zeros(1))
    plan = cann.flash_attn_metadata(4, 4, 8, batch_size=2, max_seqlen_q=5, max_seqlen_kv=5)
    _, lse = cann.flash_attn(q=q, k=k, v=v, metadata=plan, softmax_scale=0.5, return_softmax_lse=True)
    torch.testing.assert_close(lse, (scores / 2).logsumexp(-1))


def test_dropout():
    (q, k, v), options = torch.randn(3, 2, 5, 4, 8), {"dropout_p": 0.5, "dropout_seed": torch.tensor(7)}
    assert torch.equal(cann.flash_attn(q, k, v, **options)[0], attnkit.flash_attn(q, k, v, softmax_scale=1, **options))


def test_no_layout_follows_another():
    x = torch.randn(2, 4, 5, 8)
    assert cann.flash_attn(x, x, x, layout_q="BNSD", layout_kv="BNSD")[0].shape == (2, 5, 4, 8)
    with pytest.raises(ValueError, match="layout_kv is 'BSND'"):
        cann.flash_attn(x, x, x, layout_q="BNSD")
