"""What PyTorch brings for a GPU: each fused backend of SDPA, `flex_attention`, and norms under `torch.compile`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from attnkit.cli.bench.attention import Attention, Inputs
from attnkit.cli.bench.libraries import sdpa
from attnkit.cli.bench.libraries import torch as eager
from attnkit.cli.bench.norm import Norm, NormInputs
from attnkit.cli.bench.workload import Call, Forms
from attnkit.cli.tensors import heads_first

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def attention(work: Attention) -> Forms:
    forms = {
        f"{name} {form}": make
        for name, backend in _BACKENDS.items()
        for form, make in sdpa.forms(partial(_sdpa, backend), work, work.dtype).items()
    }
    return forms if work.ragged or work.latent_size else forms | {"flex_attention": partial(_flex, work)}


def norm(work: Norm) -> Forms:
    ((name, make),) = eager.norm(work).items()

    def compiled(inputs: NormInputs) -> Call:
        call = make(inputs)
        return call._replace(run=torch.compile(lambda: call.run(), dynamic=False))

    return {name: make, "compiled": compiled}


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def _flex(work: Attention, inputs: Inputs) -> Call:
    q, k, v = (heads_first(work.batched(tokens)) for tokens in inputs)
    reach = work.window or k.shape[2]

    def visible(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < reach)

    mask = create_block_mask(visible, None, None, q.shape[2], k.shape[2], q.device) if work.causal else None
    run = partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=mask, enable_gqa=True)
    return Call(run, lambda out: out.transpose(1, 2))
