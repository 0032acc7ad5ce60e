"""Small calls that between them need every kernel that a model does. No kernel is compiled for a length."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import attnkit
from attnkit.cli.warmup.model import Heads, Model
from attnkit.ops.checks import FLOATS, one_of

_PREFILL_TOKENS = 80  # more rows than the narrow engine takes
_WIDTH = 64


def rehearsals(model: Model, dtype: torch.dtype) -> list[tuple[str, Callable[[], None]]]:
    """Each with a title."""
    steps = {
        "prefill": partial(_attend, model, dtype, _PREFILL_TOKENS),
        "decode": partial(_attend, model, dtype, 1),
        "masks and biases": partial(_modify_scores, model, dtype),
        "cache writes": partial(_write_cache, dtype),
        "norms": partial(_normalise, dtype),
        "norms in float32": partial(_normalise, torch.float32),  # some models keep their residuals in it
    }
    return [(f"{one_of([dtype])}: {title}", step) for title, step in steps.items()]


def _attend(model: Model, dtype: torch.dtype, queries: int, **options: Any) -> None:
    for heads in model.heads:
        attnkit.flash_attn(**_operands(heads, dtype, queries), mask_mode="causal", **options)


def _operands(heads: Heads, dtype: torch.dtype, queries: int) -> dict[str, Any]:
    of_queries = partial(torch.zeros, 1, queries, heads.of_queries, dtype=dtype)
    of_keys = partial(torch.zeros, 1, _PREFILL_TOKENS, heads.of_keys, dtype=dtype)
    rotary = {"q_rope": of_queries(heads.rotary), "k_rope": of_keys(heads.rotary)} if heads.rotary else {}
    return {"q": of_queries(heads.size), "k": of_keys(heads.size), "v": of_keys(heads.size), **rotary}


def _modify_scores(model: Model, dtype: torch.dtype) -> None:
    for_each_key = partial(torch.zeros, 1, 1, 1, _PREFILL_TOKENS)
    for of_mask in (torch.bool, torch.int8, torch.uint8):
        _attend(model, dtype, 1, attn_mask=for_each_key(dtype=of_mask))
    for of_bias in (*FLOATS, torch.float64):
        _attend(model, dtype, 1, attn_bias=for_each_key(dtype=of_bias))


def _write_cache(dtype: torch.dtype) -> None:
    token, (k_cache, v_cache) = torch.zeros(1, 1, _WIDTH, dtype=dtype), torch.zeros(2, 1, 1, 1, _WIDTH, dtype=dtype)
    attnkit.write_kv_cache(token, token, k_cache, v_cache, torch.tensor([0]))


def _normalise(dtype: torch.dtype) -> None:
    """A weighted RMSNorm has a kernel of its own, and all other norms share one."""
    x = torch.zeros(1, _WIDTH, dtype=dtype)
    attnkit.layer_norm(x)
    for of_weight in (dtype, torch.float32):
        attnkit.rms_norm(x, torch.ones(_WIDTH, dtype=of_weight))
