"""Sparse modes 2 to 4 at 2048 tokens, where an explicit mask has the shape of the compressed one."""

import pytest
import torch

import attnkit
from attnkit.compat import _torch_npu as torch_npu
from tests.compat.torch_npu.formulas import TRIANGLE

MODES = {
    2: {"mask_mode": "causal"},
    3: {"mask_mode": "causal"},
    4: {"mask_mode": "band", "win_left": 5, "win_right": 3},
}


@pytest.mark.parametrize("leading", [(), (1, 1), (2, 1)], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_the_mask_applies_unless_it_is_the_triangle(mode, leading):
    x, triangle = torch.randn(2, 2048, 1, 16), TRIANGLE.expand(*leading, -1, -1).clone()
    explicit = torch.rand(triangle.shape) < 0.5
    for mask, meaning in ((triangle, None), (explicit, explicit.view(-1, 1, 2048, 2048))):
        options = {"atten_mask": mask, "sparse_mode": mode, "scale": 0.25}
        expected = attnkit.flash_attn(x, x, x, attn_mask=meaning, **MODES[mode])
        out, _ = torch_npu.npu_fused_infer_attention_score(
            x, x, x, num_heads=1, input_layout="BSND", pre_tokens=5, next_tokens=3, **options
        )
        torch.testing.assert_close(out, expected)
    out, *_ = torch_npu.npu_fusion_attention(x, x, x, 1, "BSND", pre_tockens=5, next_tockens=3, **options)
    torch.testing.assert_close(out, expected)
