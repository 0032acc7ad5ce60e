"""Times the workloads that have a target on an H100, and lists them from the largest gap down.

    python benchmarks/gpu_targets.py

Rates are those of replays of a CUDA graph, in bfloat16. `attnkit bench --device cuda` checks results, and has peers.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import attnkit
from attnkit.bench import gpu
from attnkit.bench.peers import attnkit as ours
from attnkit.bench.workloads import Workload
from attnkit.bench.workloads.attention import AttentionWorkload
from attnkit.bench.workloads.norm import NormWorkload
from attnkit.samples import moved

EAGER_CALLS, TURNS = 100, 7
SMALL = {"norm": NormWorkload(1, 4096), "decode": AttentionWorkload((512,), 32, 8, 128, decode=True, page_size=128)}


def first_form(work: Workload, device: torch.device) -> Callable[[], Any]:
    make = next(iter(getattr(ours, work.family)(work).values()))
    return gpu.on_device(make(moved(work.inputs(), device)), device).run


def teraflops(name: str, device: torch.device) -> float:
    work = gpu.WORKLOADS[name]
    return work.flops / gpu.seconds(first_form(work, device)) / 1e12


def terabytes(name: str, device: torch.device) -> float:
    work = gpu.WORKLOADS[name]
    return work.streamed_bytes / gpu.seconds(first_form(work, device)) / 1e12


def backward_teraflops(name: str, device: torch.device) -> float:
    """Count five GEMMs to the forward pass's two, as FlashAttention does. A graph must hold both passes."""
    work = gpu.WORKLOADS[name]
    leaves = [work.batched(tokens).to(device).requires_grad_() for tokens in work.inputs()]
    forward, dout = partial(attnkit.flash_attn, *leaves, mask_mode="causal"), torch.randn_like(leaves[0])
    both = gpu.seconds(lambda: torch.autograd.grad(forward(), leaves, dout))
    return 2.5 * work.flops / (both - gpu.seconds(forward)) / 1e12


def host_microseconds(name: str, device: torch.device) -> float:
    """Time an eager call. The calls are small and few, so the host never waits for the GPU's queue."""
    run, turns = first_form(SMALL[name], device), []
    for _ in range(TURNS):
        run()
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(EAGER_CALLS):
            run()
        turns.append((time.perf_counter() - start) / EAGER_CALLS * 1e6)
    return statistics.median(turns)


UNITS = {teraflops: "TFLOP/s", backward_teraflops: "TFLOP/s", terabytes: "TB/s", host_microseconds: "µs"}


class Target(NamedTuple):
    title: str
    measure: Callable[[str, torch.device], float]
    workload: str
    goal: float

    def share(self, figure: float) -> float:
        return self.goal / figure if self.measure is host_microseconds else figure / self.goal

    def line(self, figure: float) -> str:
        return f"{self.title:<28}{figure:>8.4g} {UNITS[self.measure]:<8} {self.share(figure):>5.0%} of {self.goal:g}"


TARGETS = (
    Target("MLA decode, 128 heads", teraflops, "D3a", 450),
    Target("int4 cache", terabytes, "D1-int4", 1.8),
    Target("int8 cache", terabytes, "D1-int8", 2.5),
    Target("fp8 cache", terabytes, "D1-fp8", 2.5),
    Target("host time, eager norm", host_microseconds, "norm", 40),
    Target("host time, eager attention", host_microseconds, "decode", 40),
    Target("causal prefill", teraflops, "P1", 600),
    Target("paged decode", terabytes, "D1", 3.0),
    Target("causal backward", backward_teraflops, "P1", 350),  # last, as it is the likeliest to fault and end the run
)


def main(device: torch.device) -> None:
    """Rank what has been timed, even if a later workload fails."""
    figures = {}
    try:
        for target in TARGETS:
            figures[target] = target.measure(target.workload, device)
            print(target.line(figures[target]), flush=True)
    finally:
        print("\nFrom the largest gap down. The targets are for an H100.")
        for target in sorted(figures, key=lambda target: target.share(figures[target])):
            print(target.line(figures[target]))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU")
    main(torch.device("cuda"))
