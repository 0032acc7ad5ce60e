"""The adapter for OpenVINO's attention nodes.

They run in bfloat16 if the inputs and the CPU have it. Otherwise the inputs become float32 outside the timing.
"""

from functools import lru_cache, partial

import numpy as np
import openvino as ov
import torch
from openvino import opset13 as ops
from openvino.op import Constant, _PagedAttentionExtension
from torch import Tensor

from attnkit.bench.workloads import Forms, TimedCall
from attnkit.bench.workloads.attention import AttentionInputs, AttentionWorkload
from attnkit.samples import ShuffledPages, heads_first, int32, starts

_PAGE_SIZE = 32  # the only size that the CPU plug-in takes
_TYPES = {torch.bfloat16: ov.Type.bf16, torch.float32: ov.Type.f32, torch.int32: ov.Type.i32}

_core = ov.Core()
_HAS_BFLOAT16 = "BF16" in _core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def attention(work: AttentionWorkload) -> Forms:
    forms: Forms = {}
    suffix = "" if work.dtype == _dtype(work) else ", float32"
    if not (work.ragged or work.window or (work.causal and work.new_tokens)):
        forms[("SDPA, folded" if work.decode else "SDPA") + suffix] = partial(_sdpa, work)
    if work.decode or work.causal:
        forms["PagedAttention" + suffix] = partial(_paged, work)
    return forms


def _dtype(work: AttentionWorkload) -> torch.dtype:
    return torch.bfloat16 if _HAS_BFLOAT16 and work.dtype == torch.bfloat16 else torch.float32


def _sdpa(work: AttentionWorkload, inputs: AttentionInputs) -> TimedCall:
    q, k, v = (heads_first(work.batched(tokens.to(_dtype(work)))) for tokens in inputs)
    v = k if work.latent_size else v
    if work.decode:
        q = q.view(work.batch, work.kv_heads, -1, work.head_size)
    else:  # the node has no groups
        k, v = (tensor.repeat_interleave(work.heads // work.kv_heads, dim=1) for tensor in (k, v))
    run, out, _ = _request(_sdpa_model(q.shape, k.shape, work.causal, q.dtype), [q, k, v])
    return TimedCall(run, lambda ran: (out(ran) if work.decode else out(ran).transpose(1, 2))[..., : work.value_size])


def _paged(work: AttentionWorkload, inputs: AttentionInputs) -> TimedCall:
    """Run PagedAttention, which also writes the new keys and values into its cache."""
    q, k, v = (tokens.to(_dtype(work)) for tokens in inputs)
    pages = ShuffledPages.allocate(work.keys, _PAGE_SIZE)
    tensors = [
        *(tokens.flatten(1).contiguous() for tokens in (q, k[work.new_keys], v[work.new_keys])),
        *(heads_first(pages.cache(tokens)) for tokens in (k, v)),
        int32(work.keys) - int32(work.queries),
        starts(work.queries),
        torch.cat(pages.of_sequence).int(),
        starts([len(owned) for owned in pages.of_sequence]),
    ]
    return _request(_paged_model(work), tensors)


@lru_cache(maxsize=1)  # a compiled model has its own threads, so rotated inputs must share one
def _sdpa_model(q_shape: torch.Size, kv_shape: torch.Size, causal: bool, dtype: torch.dtype) -> ov.CompiledModel:
    parameters = [ops.parameter(list(shape), _TYPES[dtype]) for shape in (q_shape, kv_shape, kv_shape)]
    return _compiled(ops.scaled_dot_product_attention(*parameters, causal=causal), parameters)


@lru_cache(maxsize=1)
def _paged_model(work: AttentionWorkload) -> ov.CompiledModel:
    element = _TYPES[_dtype(work)]
    widths = (work.heads * work.head_size, work.kv_heads * work.head_size, work.kv_heads * work.value_size)
    parameters = [
        *(ops.parameter([-1, width], element) for width in widths),
        *(ops.parameter([-1] * 4, ov.Type.dynamic, name=f"{name}_cache.0") for name in ("key", "value")),
        *(ops.parameter([-1], ov.Type.i32) for _ in range(4)),
    ]

    def scalar(value: int) -> Constant:
        return ops.constant(np.int32(value))

    def absent(*types: ov.Type) -> list[Constant]:
        return [Constant(kind, ov.Shape([0]), []) for kind in types]

    i32, f32 = ov.Type.i32, ov.Type.f32
    settings = [ops.constant(np.float32(work.scale)), scalar(work.window or 0), *absent(f32), scalar(max(work.keys))]
    # The node insists on an input for each feature left unused: cache rotation, sparsity, sinks, eviction and more.
    unused = [*absent(i32, i32, i32, f32, f32), scalar(0), scalar(0), *absent(element), scalar(0)]
    unused += absent(i32, i32, i32, i32, ov.Type.u8, i32)
    node = _PagedAttentionExtension([source.output(0) for source in parameters + settings + unused])
    for side, size in (("k", work.head_size), ("v", work.value_size)):
        node.get_rt_info()[f"num_{side}_heads"] = work.kv_heads
        node.get_rt_info()[f"{side}_head_size"] = size
    return _compiled(node, parameters)


def _compiled(node: ov.Node, parameters: list[ov.Node]) -> ov.CompiledModel:
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": parameters[0].get_element_type(),
        "KV_CACHE_PRECISION": parameters[0].get_element_type(),
    }
    return _core.compile_model(ov.Model([node.output(0)], parameters), "CPU", settings)


def _request(model: ov.CompiledModel, tensors: list[Tensor]) -> TimedCall:
    """Return a call that runs the model on the tensors' own memory."""
    request = model.create_infer_request()
    arrays = [(tensor.view(torch.float16) if tensor.dtype == torch.bfloat16 else tensor).numpy() for tensor in tensors]
    for index, (tensor, array) in enumerate(zip(tensors, arrays, strict=True)):
        request.set_input_tensor(index, ov.Tensor(array, list(tensor.shape), _TYPES[tensor.dtype]))

    def output(_: object, keep_alive: object = arrays) -> Tensor:
        return torch.from_numpy(request.get_output_tensor(0).data.view(np.uint8)).view(tensors[0].dtype)

    return TimedCall(partial(request.infer, share_outputs=True), output)
