"""PyTorch's `scaled_dot_product_attention` with and without `install("sdpa")`, on both sides of each limit.

The limits are in `compat/_torch_sdpa/limits.py`. In the "new" columns no call has a shape that attnkit has seen before.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, repeat
from typing import Annotated, NamedTuple

import torch
import typer
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attnkit.compat import install, uninstall

ROUNDS, MOST_CALLS, SECONDS = 3, 30, 0.015
SMALL_MICROSECONDS = 50


class Call(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    channels: int = 64
    kind: str = ""
    """Any of "mask", "dropout", "backward" and "module"."""


CALLS = [
    Call(1, 2, 4, 4),
    Call(1, 2, 4, 4, kind="mask"),
    *(Call(1, 12, 1, keys) for keys in (16, 96, 512, 4096)),
    *(Call(8, 12, 1, keys, kind="mask") for keys in (16, 512)),
    *(Call(1, 12, tokens, tokens, kind=kind) for tokens in (40, 108, 150, 512) for kind in ("", "mask")),
    Call(1, 12, 4, 5500),
    Call(2, 8, 1024, 64, 40),
    Call(2, 8, 1024, 128, 40, "mask"),
    Call(1, 1, 184, 184, 512),
    *(Call(1, 12, tokens, tokens, kind="backward") for tokens in (56, 300)),
    *(Call(1, 12, tokens, tokens, kind=f"dropout{also}") for tokens in (16, 108, 256) for also in ("", " backward")),
    *(Call(1, 12, tokens, tokens, kind="module") for tokens in (16, 150, 512)),
]


def prepared(call: Call, dtype: torch.dtype) -> Callable[[int], Callable[[], object]]:
    """Return a function that makes a call, whose keys lie in a cache with room for a given number more."""
    trains = "backward" in call.kind
    if call.kind == "module":
        module = torch.nn.MultiheadAttention(call.heads * call.channels, call.heads, batch_first=True, dtype=dtype)
        x = torch.randn(call.batch, call.queries, module.embed_dim, dtype=dtype)
        return lambda _: partial(module.eval().requires_grad_(False), x, x, x, need_weights=False)
    q = torch.randn(call.batch, call.heads, call.queries, call.channels, dtype=dtype, requires_grad=trains)
    mask = torch.rand(call.batch, 1, call.queries, call.keys) > 0.1 if call.kind == "mask" else None
    shape, most_room = (call.batch, call.heads, call.keys, call.channels), 16 * (ROUNDS * MOST_CALLS + 1)
    caches = torch.randn(2, call.batch * call.heads * (call.keys * call.channels + most_room), dtype=dtype)
    attend = partial(scaled_dot_product_attention, dropout_p=0.1 * ("dropout" in call.kind))

    def train(k: Tensor, v: Tensor) -> object:
        return torch.autograd.grad(attend(q, k, v), (q, k, v), q)

    def with_room(room: int) -> Callable[[], object]:
        head = call.keys * call.channels + 16 * room
        k, v = (x.as_strided(shape, (call.heads * head, head, call.channels, 1)).requires_grad_(trains) for x in caches)
        return partial(train, k, v) if trains else partial(attend, q, k, v, mask)

    return with_room


def microseconds(make: Callable[[int], Callable[[], object]], rooms: Callable[[], Iterator[int]]) -> list[float]:
    """Return the least time of PyTorch's call, and of the same after `install`."""
    sides = [(switch, rooms(), list[float]()) for switch in (uninstall, install)]
    for _ in range(ROUNDS):
        for switch, room, seconds in sides:
            switch("sdpa")
            end = time.perf_counter() + SECONDS
            for _ in range(MOST_CALLS):
                run = make(next(room))
                start = time.perf_counter()
                run()
                seconds.append(time.perf_counter() - start)
                if start > end:
                    break
    return [1e6 * min(seconds) for _, _, seconds in sides]


def main(dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32") -> None:
    print(f"{'B, N, Sq, Skv, D':42}{'stock µs':>9}{'added µs':>10}{'speed-up':>10}{'new: added':>12}{'speed-up':>10}")
    added, speedups = [], []
    for call in CALLS:
        make = prepared(call, getattr(torch, dtype))
        (stock, ours), (new_stock, new) = microseconds(make, partial(repeat, 0)), microseconds(make, partial(count, 1))
        name = f"{', '.join(map(str, call[:5]))} {call.kind}"
        print(f"{name:42}{stock:9.0f}{ours - stock:10.0f}{stock / ours:10.2f}", end="")
        print(f"{new - new_stock:12.0f}{new_stock / new:10.2f}", flush=True)
        if stock < SMALL_MICROSECONDS:
            added += [ours - stock, new - new_stock]
        else:
            speedups += [stock / ours, new_stock / new]
    print(f"Calls under {SMALL_MICROSECONDS} µs: at most {max(added, default=0):.0f} µs added. The target is 10.")
    print(f"Longer calls: a speed-up of at least {min(speedups):.2f}. The target is 1.")


if __name__ == "__main__":
    typer.run(main)
