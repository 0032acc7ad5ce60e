"""PyTorch's adapter on a GPU: each fused backend of SDPA, `flex_attention`, and norms under `torch.compile`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from attnkit.bench.peers import torch as eager
from attnkit.bench.peers.torch import sdpa_forms
from attnkit.bench.workloads import Forms, TimedCall
from attnkit.bench.workloads.attention import AttentionInputs, AttentionWorkload
from attnkit.bench.workloads.norm import NormInputs, NormWorkload
from attnkit.samples import heads_first

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def attention(work: AttentionWorkload) -> Forms:
    forms = {
        f"{name} {form}": make
        for name, backend in _BACKENDS.items()
        for form, make in sdpa_forms(partial(_sdpa, backend), work, work.dtype).items()
    }
    return forms if work.ragged or work.latent_size else forms | {"flex_attention": partial(_flex, work)}


def norm(work: NormWorkload) -> Forms:
    ((name, make),) = eager.norm(work).items()

    def compiled(inputs: NormInputs) -> TimedCall:
        call = make(inputs)
        return call._replace(run=torch.compile(lambda: call.run(), dynamic=False))

    return {name: make, "compiled": compiled}


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def _flex(work: AttentionWorkload, inputs: AttentionInputs) -> TimedCall:
    q, k, v = (heads_first(work.batched(tokens)) for tokens in inputs)
    reach = work.window or k.shape[2]

    def visible(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < reach)

    mask = create_block_mask(visible, None, None, q.shape[2], k.shape[2], q.device) if work.causal else None
    run = partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=mask, enable_gqa=True)
    return TimedCall(run, lambda out: out.transpose(1, 2))
