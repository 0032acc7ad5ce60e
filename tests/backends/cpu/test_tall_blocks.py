"""Row blocks of 512, which long calls get where the instruction set has room for them."""

import pytest
import torch

import attnkit
from attnkit.backends.cpu.attention.launch import AttentionLauncher
from tests.support.accuracy import check_attention
from tests.support.process import threads


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
@pytest.mark.parametrize(
    "options",
    [{"mask_mode": "causal", "softcap": 5.0}, {"mask_mode": "band", "win_left": 70, "win_right": 9}],
    ids=["causal", "band"],
)
def test_a_long_call_gets_them(layout, options, monkeypatch):
    heights, run = [], AttentionLauncher.run

    def watched(self, *arguments):
        run(self, *arguments)
        heights.append(self._plan.block_rows)

    monkeypatch.setattr(AttentionLauncher, "run", watched)
    call = {name: torch.randn(1, 1020, heads, 128).bfloat16() for name, heads in (("q", 5), ("k", 1), ("v", 1))}
    if layout == "BNSD":
        call = {name: x.transpose(1, 2) for name, x in call.items()}
    with attnkit.backend("cpu", isa="avx512bf16-twin"), threads(1):
        check_attention(call, layout_q=layout, **options)
    assert heights == [512]
