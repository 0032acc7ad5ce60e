"""How long planning takes: for a caller who asks for a plan, and inside the calls where it weighs most."""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

import attnkit
from attnkit.backends.cpu.attention.launch import AttentionLauncher
from attnkit.ops.flash_attn import _prepare


def best(function: Callable[[], object], repeat: int = 30) -> float:
    return min(timeit.repeat(function, number=1, repeat=repeat))


def planning_and_whole(call: dict[str, Any]) -> tuple[float, float]:
    """The seconds of a call's native planning, with its checks of lengths and tables, and of the whole call."""
    whole = best(partial(attnkit.flash_attn, **call), repeat=10)
    with mock.patch.object(AttentionLauncher, "run", autospec=True, side_effect=AttentionLauncher.run) as run:
        _prepare.cache_clear()
        attnkit.flash_attn(**call)
    _prepare.cache_clear()
    launch = run.call_args.args[0]
    return best(partial(launch._planners[0].run, launch._plan_address)), whole


def decode(batch: int, keys: int, size: int, page_size: int = 0) -> dict[str, Any]:
    """With one head, so that the least work stands against each sequence and each page."""
    call = {"q": torch.randn(batch, 1, 1, size), "seqused_kv": torch.full((batch,), keys)}
    cache = torch.randn(batch, keys, 1, size)
    if page_size:
        cache = cache.view(-1, page_size, 1, size)
        call["block_table"] = torch.arange(len(cache), dtype=torch.int32).view(batch, -1)
    return call | {"k": cache, "v": cache}


def ranged(tokens: int, heads: int, size: int, reach: int) -> dict[str, Any]:
    x, ends = torch.randn(1, heads, tokens, size), torch.arange(tokens) + 1
    return {"q": x, "k": x, "v": x, "layout_q": "BNSD", "key_ranges": torch.stack([ends - reach, ends], -1)[None]}


def main() -> None:
    lengths = torch.randint(1, 32768, (256,), dtype=torch.int32)
    plan = partial(attnkit.plan, 1, lengths.tolist(), num_heads=32, num_kv_heads=8, head_dim=128, workers=132)
    metadata = partial(attnkit.flash_attn_metadata, 32, 8, 128, max_seqlen_q=1, seqused_kv=lengths)
    for name, function in {
        "plan(...).loads": lambda: plan().loads,
        "flash_attn_metadata(...)": metadata,
        "flash_attn_metadata(...).loads": lambda: metadata().loads,
    }.items():
        print(f"{name:44}{best(function, repeat=200) * 1e6:7.0f} us for {len(lengths)} sequences")
    for name, call in {
        "8192 sequences of 8 keys, head size 16": decode(8192, 8, 16),
        "2048 sequences of 32 keys, head size 32": decode(2048, 32, 32),
        "pages of 1 token, head size 16": decode(64, 4096, 16, page_size=1),
        "pages of 1 token, head size 64": decode(64, 4096, 64, page_size=1),
        "key_ranges of 4 keys, 1 head of size 16": ranged(32768, 1, 16, 4),
        "key_ranges of 4 keys, 8 heads of size 16": ranged(8192, 8, 16, 4),
    }.items():
        planning, whole = planning_and_whole(call)
        print(f"{name:44}{planning * 1e6:7.0f} us, {planning / whole:.1%} of {whole * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
