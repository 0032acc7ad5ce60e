"""The backward pass of causal attention in float32, beside that of PyTorch's SDPA."""

import statistics
import timeit
from functools import partial

import torch

import attnkit

SHAPES = ((1, 2048, 9, 3, 64), (1, 2048, 8, 2, 128), (8, 128, 12, 12, 64))
FUNCTIONS = (attnkit.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention)

for batch, length, heads, kv_heads, size in SHAPES:
    inputs = [torch.randn(batch, count, length, size, requires_grad=True) for count in (heads, kv_heads, kv_heads)]
    outs = [function(*inputs, is_causal=True, enable_gqa=True) for function in FUNCTIONS]
    passes = [partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True) for out in outs]
    turns = [[timeit.timeit(run, number=1) for run in passes] for _ in range(11)]
    milliseconds = 1e3 * statistics.median(ours for ours, _ in turns)
    ratio = statistics.median(theirs / ours for ours, theirs in turns)
    print(
        f"B{batch} S{length} H{heads}/{kv_heads} D{size}: {milliseconds:.0f} ms; PyTorch's time over ours {ratio:.2f}"
    )
