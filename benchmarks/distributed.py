"""A causal prefill on one-thread ranks, against one such rank alone. They take turns, in one run.

torchrun --standalone --nproc-per-node 2 benchmarks/distributed.py
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import attnkit
from attnkit.distributed import Sharding, head_parallel_attention, ring_attention

Q_HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 64


def seconds(function: Callable[[], object]) -> float:
    """Time a function on every rank, until the last is done."""
    dist.barrier()
    start = time.perf_counter()
    function()
    dist.barrier()
    return time.perf_counter() - start


def contenders(tokens: int) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    whole = [torch.randn(1, tokens, heads, HEAD_SIZE).bfloat16() for heads in (Q_HEADS, KV_HEADS, KV_HEADS)]

    def on_shards(function: Callable[..., object], sharding: Sharding) -> Callable[[], object]:
        return partial(function, *map(sharding.shard, whole), sharding, mask_mode="causal")

    return {
        "one rank": lambda: dist.get_rank() == 0 and attnkit.flash_attn(*whole, mask_mode="causal"),
        "ring": on_shards(ring_attention, Sharding(tokens)),
        "head-parallel": on_shards(head_parallel_attention, Sharding(tokens)),
        "ring, not balanced": on_shards(ring_attention, Sharding(tokens, balanced=False)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")

    for warm_up in contenders(512).values():
        warm_up()
    functions = contenders(arguments.tokens)
    turns = [{name: seconds(function) for name, function in functions.items()} for _ in range(arguments.turns)]
    if dist.get_rank() == 0:
        for name in functions:
            ratios = sorted(turn["one rank"] / turn[name] for turn in turns)
            print(
                f"{name:20}{statistics.median(turn[name] for turn in turns):6.2f} s   speed-up "
                f"{statistics.median(ratios):.2f} (turns from {ratios[0]:.2f} to {ratios[-1]:.2f})"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
