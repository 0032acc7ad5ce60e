"""Stock time over patched time, for plain modules on both sides of each limit in `compat/modules/speed.py`."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock
from transformers.pytorch_utils import Conv1D

import attnkit
from attnkit.compat.modules.speed import lacks_gemm

ROWS = (1, 2, 8, 32, 128, 512)
SECONDS, MOST_WORK = 0.15, {torch.float32: 4e9, torch.bfloat16: 3e8 if lacks_gemm(torch.bfloat16) else 4e9}
Run = Callable[[nn.Module, Tensor], object]


def mlp(width: int, layer: Callable[[int, int], nn.Module] = nn.Linear) -> nn.Module:
    return nn.Sequential(layer(width, 4 * width), nn.GELU(), layer(4 * width, width))


def mixture(width: int) -> nn.Module:
    sizes = {"hidden_size": width, "moe_intermediate_size": width, "num_experts": 16, "num_experts_per_tok": 2}
    block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm"))
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.02)
    return block


@torch.no_grad()
def infer(model: nn.Module, x: Tensor) -> None:
    model(x)


def train(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    model(x).sum().backward()


def cases() -> Iterator[tuple[str, int, nn.Module, Run]]:
    for width in (32, 128, 256, 384, 768):
        yield f"MLP of {width}", width, mlp(width), infer
    for width in (256, 768):
        yield f"Conv1D MLP of {width}", width, mlp(width, lambda inputs, outputs: Conv1D(outputs, inputs)), infer
    yield "16 experts of 768", 768, mixture(768), infer
    for width in (32, 256, 768):
        yield f"training, MLP of {width}", width, mlp(width), train


def ratio(*calls: Callable[[], object]) -> float:
    """Return the first call's best time over the second's. They take turns."""
    for call in calls:
        call()
    best, rounds, end = [float("inf")] * 2, 0, time.perf_counter() + SECONDS
    while (rounds := rounds + 1) <= 3 or time.perf_counter() < end:
        for side, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[side] = min(best[side], time.perf_counter() - start)
    return best[0] / best[1]


def main() -> None:
    for dtype, most_work in MOST_WORK.items():
        print(f"{f'{dtype}; rows:':24}", *(f"{rows:6}" for rows in ROWS))
        for name, width, stock, run in cases():
            attnkit.patch(patched := copy.deepcopy(stock.to(dtype)))
            inputs = [torch.randn(1, rows, width, dtype=dtype) for rows in ROWS if rows * 8 * width**2 <= most_work]
            ratios = (ratio(partial(run, stock, x), partial(run, patched, x)) for x in inputs)
            print(f"{name:24}", *(f"{each:6.2f}" for each in ratios), flush=True)


if __name__ == "__main__":
    main()
