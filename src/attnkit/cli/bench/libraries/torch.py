"""PyTorch's own fused attention."""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from attnkit.cli.bench.attention import Attention
from attnkit.cli.bench.libraries import sdpa
from attnkit.cli.bench.workload import Forms

_grouped = partial(scaled_dot_product_attention, enable_gqa=True)


def attention(work: Attention) -> Forms:
    return sdpa.forms(_grouped, work, work.dtype) | sdpa.forms(_grouped, work, torch.float32)
