"""PyTorch's adapter: SDPA, RMSNorm in eager mode, its GEMMs and linear layers, and transformers' MLA layer.

`sdpa_forms` and `linear_forms` also serve the other adapters whose functions have PyTorch's signatures.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

from attnkit.bench.workloads import Forms, TimedCall, mla
from attnkit.bench.workloads.attention import AttentionInputs, AttentionWorkload, SdpaCall
from attnkit.bench.workloads.flex import FlexWorkload
from attnkit.bench.workloads.linear import GROUP_SIZE, LinearInputs, LinearWorkload
from attnkit.bench.workloads.norm import EPS, Normed, NormInputs, NormWorkload
from attnkit.bench.workloads.training import AttentionTraining, NormTraining, TrainingInputs
from attnkit.ops.linear.quantise import unpacked
from attnkit.samples import INT8_MAX, dtype_name, heads_first

_grouped = partial(scaled_dot_product_attention, enable_gqa=True)
_CHUNK_ROWS = 128

Sdpa = Callable[..., Tensor]
"""A function like `scaled_dot_product_attention`, with `is_causal` and `attn_mask`, that allows fewer KV heads."""


def attention(work: AttentionWorkload) -> Forms:
    return sdpa_forms(_grouped, work, work.dtype) | sdpa_forms(_grouped, work, torch.float32)


def sdpa_forms(sdpa: Sdpa, work: AttentionWorkload, dtype: torch.dtype) -> Forms:
    """Return the fastest way to run a workload with `sdpa`. Inputs are converted to `dtype` outside the timing."""
    ways = {
        "SDPA": True,
        "per sequence": work.ragged,
        "folded": work.decode,
        "chunks": any(_needs_mask(work, *lengths) for lengths in work.lengths),
        dtype_name(dtype): dtype != work.dtype,
    }
    return {", ".join(way for way, taken in ways.items() if taken): partial(_sdpa_form, sdpa, work, dtype)}


def _sdpa_form(sdpa: Sdpa, work: AttentionWorkload, dtype: torch.dtype, inputs: AttentionInputs) -> TimedCall:
    # The fused kernels need equal head sizes, so where V is a part of K they get all of K.
    tensors = [tokens.to(dtype) for tokens in inputs[: 2 if work.latent_size else 3]]
    if work.ragged:
        lengths = work.queries, work.keys, work.keys
        batches = [tokens[None].split(sizes, 1) for tokens, sizes in zip(tensors, lengths, strict=False)]
    else:
        batches = [(work.batched(tokens),) for tokens in tensors]
    calls = []
    for batch in zip(*batches, strict=True):
        q, *caches = map(heads_first, batch)
        calls += _sdpa_calls(sdpa, work, q, caches[0], caches[-1])

    def joined(outs: list[Tensor]) -> Tensor:
        unpacked = [out.reshape(len(out), work.heads, -1, work.head_size) for out in outs]
        return torch.cat(unpacked, dim=2).transpose(1, 2)[..., : work.value_size]

    if len(calls) == 1:
        return TimedCall(calls[0], lambda out: joined([out]))
    return TimedCall(lambda: [call() for call in calls], joined)


def _needs_mask(work: AttentionWorkload, queries: int, keys: int) -> bool:
    """Tell whether `is_causal` falls short: it has no window, and aligns the first query with the first key."""
    return work.causal and queries > 1 and (queries < keys or work.visible(keys - 1, keys).start > 0)


def _sdpa_calls(sdpa: Sdpa, work: AttentionWorkload, q: Tensor, k: Tensor, v: Tensor) -> list[partial[Tensor]]:
    """Return one call, or, if a mask is needed, one for each chunk of rows, over only the keys that it sees."""
    queries, keys = q.shape[2], k.shape[2]
    if queries > 1 and not _needs_mask(work, queries, keys):
        return [partial(sdpa, q, k, v, is_causal=work.causal)]
    calls = []
    chunks = torch.arange(keys - queries, keys).split(_CHUNK_ROWS)
    for rows, positions in zip(q.split(_CHUNK_ROWS, 2), chunks, strict=True):
        seen = slice(work.visible(int(positions[0]), keys).start, int(positions[-1]) + 1)
        # GQA packing: the query heads of a group become rows, so that their keys are read once.
        group = work.heads // work.kv_heads if queries <= _CHUNK_ROWS else 1
        options = {}
        if queries > 1:
            hidden = ~work.visible_pairs(positions, keys)[None, None, :, seen].repeat(1, 1, group, 1)
            options["attn_mask"] = q.new_zeros(hidden.shape).masked_fill(hidden.to(q.device), -math.inf)
        packed = rows.unflatten(1, (-1, group)).flatten(2, 3)
        calls.append(partial(sdpa, packed, k[:, :, seen], v[:, :, seen], **options))
    return calls


def flex_attention(work: FlexWorkload) -> Forms:
    """It needs a C++ compiler. After a few workloads Dynamo would stop compiling, unless it forgot the earlier ones."""
    from torch.nn.attention import flex_attention

    torch.compiler.reset()
    return work.forms("compiled flex_attention", torch.compile(flex_attention.flex_attention, dynamic=False))


def sdpa_call(work: SdpaCall) -> Forms:
    return work.forms(scaled_dot_product_attention)


def norm(work: NormWorkload) -> Forms:
    return {"eager": partial(_add_norm, work)} if work.residual else {"F.rms_norm": _norm}


def _norm(inputs: NormInputs) -> TimedCall:
    return TimedCall(partial(rms_norm, inputs.x, tuple(inputs.weight.shape), inputs.weight, EPS), Normed)


def _add_norm(work: NormWorkload, inputs: NormInputs) -> TimedCall:
    """Add in place, but normalise into a new tensor: `rms_norm` has no `out`, and a copy would be extra work."""
    x, residual, weight = inputs

    def run() -> Normed:
        normed = rms_norm(residual.add_(x), weight.shape, weight, EPS)
        if not work.quantised:
            return Normed(normed, residual)
        scale = normed.abs().amax(-1, keepdim=True).float() / INT8_MAX
        return Normed((normed / scale).round_().to(torch.int8), residual, scale)

    return TimedCall(run)


def attention_training(work: AttentionTraining) -> Forms:
    def attend(*tensors: Tensor) -> Tensor:
        options: dict[str, Any] = {"is_causal": work.causal, "enable_gqa": work.heads > work.kv_heads}
        q, k, v = (tokens.transpose(1, 2) for tokens in tensors)
        return scaled_dot_product_attention(q, k, v, dropout_p=work.dropout, **options).transpose(1, 2)

    # Without instructions for bfloat16, PyTorch takes many times as long in it.
    narrow = [work.dtype] if torch.cpu.get_capabilities().get("avx512_bf16") else []
    return _training_forms("SDPA", attend, *narrow)


def norm_training(work: NormTraining) -> Forms:
    return _training_forms("eager", work.stock, work.dtype)


def _training_forms(name: str, forward: Callable[..., Tensor], *dtypes: torch.dtype) -> Forms:
    """Always offer float32 too: PyTorch's gradients in bfloat16 may be too inaccurate to count."""

    def form(dtype: torch.dtype, inputs: TrainingInputs) -> TimedCall:
        return inputs.to(dtype).step(forward)

    return {f"{name}, {dtype_name(dtype)}": partial(form, dtype) for dtype in (*dtypes, torch.float32)}


def linear_layer(work: LinearWorkload) -> Forms:
    """Offer 16-bit and quantised weights as they are for few rows. For many, float32 is several times as fast."""
    forms = linear_forms("F.linear", lambda x, weight: partial(linear, x, weight), work, emulates=work.few_rows)
    if work.quantised and work.few_rows:
        forms[f"{work.quantised}pack_mm"] = _int8pack if work.quantised == "int8" else _int4pack
    return forms


def linear_forms(
    name: str, bind: Callable[[Tensor, Tensor], Any], work: LinearWorkload, emulates: bool = False
) -> Forms:
    """Return a form in float32, and one in the workload's dtype if the CPU has it or the library `emulates` it."""

    def form(dtype: torch.dtype, inputs: LinearInputs) -> TimedCall:
        weight = (work.float32_weight() if work.quantised else inputs.weight).to(dtype)
        return TimedCall(bind(inputs.x.to(dtype), weight), read_bytes=weight.nbytes)

    narrow = [work.dtype] if emulates or torch.cpu.get_capabilities().get("avx512_bf16") else []
    return {f"{name}, {dtype_name(dtype)}": partial(form, dtype) for dtype in (*narrow, torch.float32)}


def _int8pack(inputs: LinearInputs) -> TimedCall:
    x, weight, scale = inputs
    assert scale is not None
    return TimedCall(partial(torch._weight_int8pack_mm, x, weight, scale.to(x.dtype)))


def _int4pack(inputs: LinearInputs) -> TimedCall:
    """Its values are unsigned, and each scale is followed by a zero point."""
    x, weight, scale = inputs
    assert scale is not None
    packed = torch._convert_weight_to_int4pack_for_cpu(unpacked(weight) + 8, 1)
    scales = torch.stack([scale.T, torch.zeros_like(scale.T)], dim=-1)
    return TimedCall(partial(torch._weight_int4pack_mm_for_cpu, x, packed, GROUP_SIZE, scales))


def mla_preprocess(work: mla.MlaPreprocessWorkload) -> Forms:
    forms = mla.gemm_forms(work, "qlinear", _qlinear)
    if torch.cpu.get_capabilities().get("avx512_vnni"):  # without it, this is a plain loop
        forms |= mla.gemm_forms(work, "_int_mm", _int_mm)
    for name, dtype in mla.quick_dtypes(work).items():
        forms |= mla.gemm_forms(work, f"{name} linear", partial(_dequantised, dtype))
    return forms


def _qlinear(v: Tensor, weight: Tensor, descale: Tensor) -> TimedCall:
    """Multiply with oneDNN, on unsigned activations, since signed ones take its reference kernel."""
    (quantised, scale), middle = mla.quantise_per_token(v), INT8_MAX + 1
    packed, zeros = torch.ops.onednn.qlinear_prepack(weight, list(v.shape)), torch.zeros(len(weight), dtype=torch.long)
    operands = ((quantised + middle).to(torch.uint8), 1.0, middle, packed, descale, zeros, None)
    run = partial(torch.ops.onednn.qlinear_pointwise, *operands, 1.0, 0, torch.float32, "none", [], "")
    return TimedCall(run, lambda acc: acc * scale)


def _int_mm(v: Tensor, weight: Tensor, descale: Tensor) -> TimedCall:
    quantised, scale = mla.quantise_per_token(v)
    run = partial(torch._int_mm, quantised.to(torch.int8), weight.T.contiguous())
    return TimedCall(run, lambda acc: acc * descale * scale)


def _dequantised(dtype: torch.dtype, v: Tensor, weight: Tensor, descale: Tensor) -> TimedCall:
    return TimedCall(partial(linear, v.to(dtype), weight.to(dtype)), lambda acc: acc * descale)


def mla_layer(work: mla.MlaLayerWorkload) -> Forms:
    return {"transformers": mla.stock_step}
