"""The reference backend: each operator's formula in plain float64 PyTorch, which the tests hold the kernels to.

The `torch` backend runs the same formulas in float32, on any device. So each takes the `dtype` to compute in, names no
other wide one, and keeps to the operators that Apple's GPUs have.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from attnkit.backends import Backend, Run
from attnkit.backends.reference.attention import attend, differentiate_attention
from attnkit.backends.reference.cache_write import write_cache
from attnkit.backends.reference.indexer import select_keys
from attnkit.backends.reference.linear import project
from attnkit.backends.reference.merge import merge_states
from attnkit.backends.reference.mla_preprocess import preprocess
from attnkit.backends.reference.norm import differentiate, normalise
from attnkit.backends.reference.rope import rotate
from attnkit.backends.reference.swiglu import apply_gate


def backend_for(device: torch.device, isa_name: str | None) -> Backend:
    return formulas_in(torch.float64)


def formulas_in(dtype: torch.dtype) -> Backend:
    def by(formula: Callable[..., None]) -> Callable[[Any], Run]:
        return lambda problem: partial(formula, problem, dtype=dtype)

    return Backend(
        attention=by(attend),
        attention_gradient=by(differentiate_attention),
        indexer=by(select_keys),
        norm=by(normalise),
        norm_gradient=by(differentiate),
        linear=by(project),
        rope=by(rotate),
        swiglu=by(apply_gate),
        merge=by(merge_states),
        cache_write=by(write_cache),
        mla_preprocess=by(preprocess),
    )
