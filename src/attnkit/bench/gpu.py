"""The benchmark on a GPU. Contenders share this process, and are timed as replays of a CUDA graph."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

import attnkit
from attnkit.bench.peers import ATTNKIT, PEERS
from attnkit.bench.report import BenchReport, Comparison, Skip, Timing, judged
from attnkit.bench.workloads import TimedCall, Workload
from attnkit.bench.workloads.attention import AttentionWorkload, QuantisedDecode
from attnkit.bench.workloads.mla import MlaPreprocessWorkload
from attnkit.bench.workloads.norm import NormWorkload
from attnkit.samples import FLOAT8, INT4, INT8_BY_TOKEN, distance, moved

_D1 = AttentionWorkload((4096,) * 64, 32, 8, 128, decode=True, page_size=128)
_D3 = AttentionWorkload((4096,) * 128, 16, 1, 576, decode=True, page_size=128, latent_size=512)
_N1 = NormWorkload(32768, 4096)

WORKLOADS: dict[str, Workload] = {
    "P1": AttentionWorkload((8192,) * 4, 48, 48, 128, causal=True),
    "P2": AttentionWorkload(tuple(range(128, 4096, 250)), 32, 8, 128, causal=True),
    "P3": AttentionWorkload((2048,) * 16, 16, 16, 64),
    "P4": AttentionWorkload((16384,), 32, 8, 128, causal=True, window=4096),
    "D1": _D1,
    "D1-16": replace(_D1, page_size=16),
    "D1-int8": QuantisedDecode.like(_D1, format=INT8_BY_TOKEN),
    "D1-fp8": QuantisedDecode.like(_D1, format=FLOAT8),
    "D1-int4": QuantisedDecode.like(_D1, format=INT4),
    "D2": replace(_D1, keys=(131072,)),
    "D3a": replace(_D3, heads=128),
    "D3b": _D3,
    "N1": _N1,
    "N2": replace(_N1, quantised=True),
    **{f"M1-{tokens}": MlaPreprocessWorkload(tokens) for tokens in (1, 512)},
}
_CEILING_SIDE = 8192


def measure(report: BenchReport, names: list[str], with_torch: bool, rounds: int, device: torch.device) -> None:
    """Time the named workloads on the Triton backend, and on PyTorch if asked, and add the results to the report."""
    import triton

    from attnkit.bench.peers import attnkit as ours
    from attnkit.bench.peers import torch_gpu

    libraries = {ATTNKIT.name: ours} | ({PEERS["torch"].name: torch_gpu} if with_torch else {})
    report.versions |= {"attnkit": attnkit.__version__, "torch": torch.__version__, "triton": triton.__version__}
    torch.cuda.set_device(device.index if device.type == "cuda" else -1)  # graphs are captured on the current one
    flop_rate, byte_rate = _ceilings(device)
    for name in track(names, "timing", console=Console(stderr=True), auto_refresh=False, transient=True):
        work = WORKLOADS[name]
        torch.compiler.reset()  # or it would stop compiling after a few shapes
        with attnkit.backend("triton"):
            timings = _timings(report, name, libraries, rounds, device)
        floors = {"arithmetic": work.flops / flop_rate, "read+write": work.streamed_bytes / byte_rate}
        report.comparisons.append(Comparison(name, work.description, work.flops, work.streamed_bytes, floors, timings))


def _timings(
    report: BenchReport, name: str, libraries: dict[str, Any], rounds: int, device: torch.device
) -> list[Timing]:
    work, timings = WORKLOADS[name], []
    inputs, exact = work.inputs(), work.exact_sample()
    for library, module in libraries.items():
        for form, make in getattr(module, work.family, lambda _: {})(work).items():
            try:
                call = on_device(make(moved(inputs, device)), device)
                error = distance(work.sample(call.result(call.run())).cpu(), exact)
                timings.append(judged(library, form, [seconds(call.run) for _ in range(rounds)], error, work, exact))
            except Exception as failure:
                if library == ATTNKIT.name:
                    raise
                reason = str(failure).strip().partition("\n")[0]
                report.skipped.append(Skip(library, f"{reason}, in {name} ({form})"))
    return timings


def on_device(call: TimedCall, device: torch.device) -> TimedCall:
    """Move a call's keyword tensors to the device, since forms make their lengths and tables on the host."""
    if not isinstance(run := call.run, partial):
        return call
    keywords = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in run.keywords.items()}
    return call._replace(run=partial(run.func, *run.args, **keywords))


def _ceilings(device: torch.device) -> tuple[float, float]:
    """Measure the FLOP/s of a large GEMM in PyTorch, and the bytes per second of its copy."""
    a, b, c = torch.randn(3, _CEILING_SIDE, _CEILING_SIDE, dtype=torch.bfloat16, device=device)
    return 2 * _CEILING_SIDE**3 / seconds(lambda: torch.mm(a, b, out=c)), 2 * a.nbytes / seconds(lambda: c.copy_(a))


def seconds(run: Callable[[], Any]) -> float:
    """Return the median time of a call, replayed in a CUDA graph."""
    from triton.testing import do_bench_cudagraph

    return do_bench_cudagraph(run, rep=5, return_mode="median") / 1e3
