"""The GPU backend: Triton kernels. The host never reads what a GPU holds, so grids depend on shapes alone."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction

from attnkit.backends import Backend
from attnkit.backends.triton.attention.backward.launcher import TritonAttentionGradient
from attnkit.backends.triton.attention.launcher import TritonAttention
from attnkit.backends.triton.cache_write import cache_write
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.indexer import TritonIndexer
from attnkit.backends.triton.linear import linear
from attnkit.backends.triton.merge import merge
from attnkit.backends.triton.mla_preprocess import TritonMlaPreprocess
from attnkit.backends.triton.norm import norm, norm_gradient
from attnkit.backends.triton.rope import rope
from attnkit.backends.triton.swiglu import swiglu

_deserialize = ASTFunction.deserialize


def backend_for(device: torch.device, isa_name: str | None) -> Backend:
    _repair_triton_3_6()
    gpu = Gpu.of(device)
    return Backend(
        attention=partial(TritonAttention, gpu=gpu),
        attention_gradient=partial(TritonAttentionGradient, gpu=gpu),
        indexer=partial(TritonIndexer, gpu=gpu),
        norm=partial(norm, gpu=gpu),
        norm_gradient=partial(norm_gradient, gpu=gpu),
        linear=partial(linear, gpu=gpu),
        rope=partial(rope, gpu=gpu),
        swiglu=partial(swiglu, gpu=gpu),
        merge=partial(merge, gpu=gpu),
        cache_write=partial(cache_write, gpu=gpu),
        mla_preprocess=partial(TritonMlaPreprocess, gpu=gpu),
    )


def _repair_triton_3_6() -> None:
    """Repair two faults in Triton 3.6's handling of named tuples, which 3.7 lacks. No code that compiles changes."""
    if triton.__version__.startswith("3.6."):
        tl.core._type_for_tuple_values = _type_of_record
        ASTFunction.deserialize = lambda prototype, function: _retyped(_deserialize(prototype, function))


def _type_of_record(values: list[Any], fields: list[str] | None = None) -> Any:
    """Type a tuple. Triton's own function fails on a field that is None or a string, as in `record is None`."""
    return tl.tuple_type([(x if isinstance(x, tl.core.base_value) else tl.constexpr(x)).type for x in values], fields)


def _retyped(value: Any) -> Any:
    """Type a tuple again. Triton types it before the tuples inside it are filled, whose fields then become None."""
    if isinstance(value, tl.tuple):
        value.type = _type_of_record([_retyped(field) for field in value.values], value.type.fields)
    return value
