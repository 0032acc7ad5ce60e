"""`flash_attn` reads the caches as `mla_preprocess` leaves them."""

from functools import partial

import pytest
import torch

import attnkit
from tests.support.mla import CACHE_MODES, PAGE_SIZE, formula, make_call
from tests.support.tracing import operator_arguments

TOKENS, SCALE = 13, 0.1


def attention_arguments(call, q):
    """As the manual gives them."""
    cache = call["kv_cache"]
    if call["cache_mode"] == "combined":
        return {"q": q, "k": cache, "v": cache[..., :64]}
    cache, keys = (x if call["cache_mode"] == "split" else x[:, None] for x in (cache, call["rope_cache"]))
    arguments = {"q": q[0], "k": cache, "v": cache, "q_rope": q[1], "k_rope": keys}
    if call["cache_mode"] == "int8_nz":
        q_scale, scale = (1 / call["q_nope_scale"]).expand(TOKENS, -1), call["kv_cache_scale"]
        arguments |= {"q_scale": q_scale, "q_quant_mode": 3, "k_scale": scale, "v_scale": scale}
    return arguments | {"layout_kv": "PA_BBND" if call["cache_mode"] == "split" else "PA_NZ"}


@pytest.mark.parametrize("cache_mode", CACHE_MODES)
def test_attention_reads_each_cache_mode_without_a_copy(cache_mode):
    table, position = torch.tensor([[3, 0, 2]]), torch.arange(TOKENS)
    call = make_call(cache_mode=cache_mode, tokens=TOKENS) | {"return_q_latent": False}
    call["slot_mapping"] = table[0, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
    arguments = attention_arguments(call, attnkit.mla_preprocess(**call))
    arguments |= {"block_table": table, "seqused_kv": torch.tensor([TOKENS]), "cu_seqlens_q": torch.tensor([0, TOKENS])}
    attend = partial(attnkit.flash_attn, **arguments, layout_q="TND", mask_mode="causal", softmax_scale=SCALE)
    out, operands = attend(), operator_arguments(torch.ops.attnkit.flash_attn.default, attend)
    assert operands[1].data_ptr() == operands[2].data_ptr() == call["kv_cache"].data_ptr()

    q_nope, q_rope, _, latents, keys = formula(call)
    if cache_mode == "int8_nz":
        q_nope, latents = q_nope / call["q_nope_scale"][:, None], latents * call["kv_cache_scale"]
    scores = (q_nope @ latents.T + q_rope @ keys.T) * SCALE
    exact = scores.masked_fill((position > position[:, None])[:, None], -torch.inf).softmax(-1) @ latents
    assert (out - exact).norm() <= torch.finfo(out.dtype).eps * exact.norm()
