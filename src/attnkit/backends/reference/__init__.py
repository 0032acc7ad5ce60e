"""The reference backend: each operator's formula in plain float64 PyTorch, which the tests hold the kernels to."""

from functools import partial

import torch

from attnkit.backends import Backend
from attnkit.backends.reference.attention import attend, differentiate_attention, merge_states
from attnkit.backends.reference.cache_write import write_cache
from attnkit.backends.reference.linear import project
from attnkit.backends.reference.mla_preprocess import preprocess
from attnkit.backends.reference.norm import differentiate, normalise
from attnkit.backends.reference.rope import rotate
from attnkit.backends.reference.swiglu import apply_gate


def backend_for(device: torch.device, isa_name: str | None) -> Backend:
    return Backend(
        attention=lambda problem: partial(attend, problem),
        attention_gradient=lambda problem: partial(differentiate_attention, problem),
        norm=lambda problem: partial(normalise, problem),
        norm_gradient=lambda problem: partial(differentiate, problem),
        linear=lambda problem: partial(project, problem),
        rope=lambda problem: partial(rotate, problem),
        swiglu=lambda problem: partial(apply_gate, problem),
        merge=lambda problem: partial(merge_states, problem),
        cache_write=lambda problem: partial(write_cache, problem),
        mla_preprocess=lambda problem: partial(preprocess, problem),
    )
