"""attnkit's adapter, which calls only public functions. The first form of a workload has the default layout."""

from functools import partial
from itertools import cycle
from typing import Any

import torch

import attnkit
from attnkit.bench import workloads
from attnkit.bench.workloads import Forms, TimedCall
from attnkit.bench.workloads.attention import STEPS_PER_UNIT, AttentionInputs, AttentionWorkload
from attnkit.bench.workloads.flex import FlexWorkload
from attnkit.bench.workloads.indexer import IndexerWorkload
from attnkit.bench.workloads.key_lists import ListedAttention
from attnkit.bench.workloads.linear import LinearInputs, LinearWorkload
from attnkit.bench.workloads.masks import MaskedAttention, MaskedTraining, visible
from attnkit.bench.workloads.mla import LayerInputs, MlaLayerWorkload, MlaPreprocessWorkload, Preprocessed
from attnkit.bench.workloads.model import ModelForms, ModelWorkload
from attnkit.bench.workloads.norm import Normed, NormInputs, NormWorkload
from attnkit.bench.workloads.reading import SUM, Reading
from attnkit.bench.workloads.training import AttentionTraining, NormTraining
from attnkit.samples import ShuffledPages, heads_first, int32, starts


def attention(work: AttentionWorkload) -> Forms:
    if work.page_size:
        paged: Forms = {layout: partial(_paged, work, work.page_size, layout) for layout in ("PA_BBND", "PA_BNBD")}
        return paged | (_contiguous(work) if work.every_layout else {})
    return _contiguous(work)


def _contiguous(work: AttentionWorkload) -> Forms:
    if work.ragged:
        return {"TND": partial(_packed, work)}
    return {"BSND": partial(_tokens_first, work), "BNSD": partial(_heads_first, work)}


def _tokens_first(work: AttentionWorkload, inputs: AttentionInputs) -> TimedCall:
    return TimedCall(partial(attnkit.flash_attn, *map(work.batched, inputs), **_mask(work)))


def _heads_first(work: AttentionWorkload, inputs: AttentionInputs) -> TimedCall:
    q, k, v = (heads_first(work.batched(tokens)) for tokens in inputs)
    run = partial(attnkit.flash_attn, q, k, v, layout_q="BNSD", **_mask(work))
    return TimedCall(run, lambda out: out.transpose(1, 2))


def _packed(work: AttentionWorkload, inputs: AttentionInputs) -> TimedCall:
    options: dict[str, Any] = _mask(work) | {"cu_seqlens_q": starts(work.queries), "cu_seqlens_kv": starts(work.keys)}
    return TimedCall(partial(attnkit.flash_attn, *inputs, layout_q="TND", **options))


def _paged(work: AttentionWorkload, page_size: int, layout: str, inputs: AttentionInputs) -> TimedCall:
    pages = ShuffledPages.allocate(work.keys, page_size)
    cache = pages.cache if layout == "PA_BBND" else lambda tokens: heads_first(pages.cache(tokens))
    k = cache(inputs.k)
    v = k[..., : work.latent_size] if work.latent_size else cache(inputs.v)
    options = _mask(work) | {"block_table": pages.table, "seqused_kv": int32(work.keys), "layout_kv": layout}
    if len(set(work.queries)) > 1:
        q, options = inputs.q, options | {"layout_q": "TND", "cu_seqlens_q": starts(work.queries)}
    else:
        q = work.batched(inputs.q)
    return TimedCall(partial(attnkit.flash_attn, q, k, v, **options))


def _mask(work: AttentionWorkload) -> dict[str, Any]:
    if work.window:
        return {"mask_mode": "band", "win_left": work.window - 1, "win_right": 0}
    return {"mask_mode": "causal"} if work.causal else {}


def rounded_prefill(work: workloads.attention.RoundedPrefill) -> Forms:
    def rounded(make: Any, inputs: AttentionInputs) -> TimedCall:
        call = make(inputs)
        return call._replace(run=partial(call.run, precision="int8"))

    return {layout: partial(rounded, make) for layout, make in attention(work).items()}


def masked_attention(work: MaskedAttention) -> Forms:
    def form(inputs: AttentionInputs) -> TimedCall:
        hidden = ~visible(work.pattern, work.keys[0])[None, None]
        options: dict[str, Any] = {"attn_mask": hidden}
        if work.additive:
            options = {"attn_bias": torch.zeros_like(hidden, dtype=work.dtype).masked_fill(hidden, -torch.inf)}
        return TimedCall(partial(attnkit.flash_attn, *map(work.batched, inputs), **options))

    return {"BSND": form}


def masked_training(work: MaskedTraining) -> Forms:
    return {"BSND": lambda inputs: inputs.step(partial(attnkit.flash_attn, attn_mask=work.hidden()))}


def indexer(work: IndexerWorkload) -> Forms:
    if work.plain:
        return {"PyTorch": lambda inputs: TimedCall(partial(work.in_pytorch, inputs))}
    run = partial(attnkit.lightning_indexer, topk=work.topk, mask_mode="causal")
    return {"BSND": lambda inputs: TimedCall(partial(run, *inputs))}


def listed_attention(work: ListedAttention) -> Forms:
    def form(inputs: AttentionInputs) -> TimedCall:
        dense: Any = _paged(work, work.page_size, "PA_BBND", inputs) if work.page_size else _tokens_first(work, inputs)
        calls = [partial(dense.run, key_indices=lists) for lists in work.lists()]
        turns = cycle(calls)
        return TimedCall(lambda: next(turns)(), lambda _: calls[0]())

    return {"PA_BBND" if work.page_size else "BSND": form}


def flex_attention(work: FlexWorkload) -> Forms:
    return work.forms("flex_attention", attnkit.flex_attention)


def sdpa_call(work: workloads.attention.SdpaCall) -> Forms:
    return work.forms(attnkit.scaled_dot_product_attention)


def reading(work: Reading) -> Forms:
    """This is PyTorch's function. It runs here, on our threads, so that it is timed even in a run without peers."""
    return {SUM: lambda numbers: TimedCall(numbers.sum)}


def quantised_decode(work: workloads.attention.QuantisedDecode) -> Forms:
    return {"PA_BBND": partial(_quantised, work)}


def _quantised(work: workloads.attention.QuantisedDecode, inputs: workloads.attention.QuantisedInputs) -> TimedCall:
    assert work.page_size
    pages = ShuffledPages.allocate(work.keys, work.page_size)
    options: dict[str, Any] = {"block_table": pages.table, "seqused_kv": int32(work.keys)}
    for side, (raw, scales) in (("k", inputs.k), ("v", inputs.v)):
        options[side] = pages.cache(raw).view(work.format.element.dtype)
        options |= work.format.scale_arguments(side, scales, work.keys, pages)
    return TimedCall(partial(attnkit.flash_attn, work.batched(inputs.q), **options))


def unpad(work: workloads.attention.Unpad) -> Forms:
    return {work.type: partial(_unpad_type, work)}


def _unpad_type(work: workloads.attention.Unpad, inputs: AttentionInputs) -> TimedCall:
    q, k, v = inputs
    if work.latent_size:
        return _unpad_call(work, q, k, type=work.type, head_dim_v=work.latent_size)
    if work.page_size:
        pages = ShuffledPages.allocate(work.keys, work.page_size)
        return _unpad_call(work, q, pages.cache(k), pages.cache(v), type=work.type, block_table=pages.table)
    return _unpad_call(work, q, *(work.batched(x).flatten(2) if work.decode else x for x in (k, v)), type=work.type)


def _unpad_call(work: AttentionWorkload, *tensors: torch.Tensor, **options: Any) -> TimedCall:
    options["mask_type"] = "swa_norm" if work.window else "causal_mask" if work.causal else "none"
    options |= {"q_seq_len": list(work.queries), "kv_seq_len": list(work.keys), "window_size": work.window or 0}
    return TimedCall(partial(attnkit.unpad_flash_attention, *tensors, **options))


def shared_prefix(work: workloads.attention.SharedPrefix) -> Forms:
    return {"decoder" if work.copied else "relay": partial(_shared_prefix, work)}


def _shared_prefix(work: workloads.attention.SharedPrefix, inputs: AttentionInputs) -> TimedCall:
    options: dict[str, Any] = {"kv_share_map": [0] * work.batch, "kv_share_len": [work.shared], "type": "relay"}
    options = {"type": "decoder"} if work.copied else options
    for side, tokens in (("k", inputs.k), ("v", inputs.v)):
        shared, *own = tokens.split(work.stored_lengths)
        options[f"{side}_tensor_list"] = [torch.cat([shared, x]) for x in own] if work.copied else own
        options[f"{side}_share_tensor_list"] = None if work.copied else [shared]
    return _unpad_call(work, inputs.q, **options)


def razor(work: workloads.attention.Razor) -> Forms:
    return {"razor_fusion": partial(_razor, work)}


def _razor(work: workloads.attention.Razor, inputs: AttentionInputs) -> TimedCall:
    text = work.keys[0] - work.frames * work.frame
    sizes = {"tile_q": work.frames, "tile_kv": work.frames, "text_q_len": text, "text_kv_len": text}
    reaches = {"pre_tokens": work.reach, "next_tokens": work.reach}
    return _unpad_call(work, *inputs, type="razor_fusion", razor_len=work.frame, **sizes, **reaches)


def int8_prefill(work: workloads.attention.Int8Prefill) -> Forms:
    return {"encoder": partial(_int8_prefill, work)}


def _int8_prefill(work: workloads.attention.Int8Prefill, inputs: AttentionInputs) -> TimedCall:
    steps = {"qk_descale": STEPS_PER_UNIT**2, "pv_descale": STEPS_PER_UNIT, "p_scale": torch.iinfo(torch.int8).max}
    scales = {name: torch.full((work.heads,), 1 / count) for name, count in steps.items()}
    quantised = ((x * STEPS_PER_UNIT).to(torch.int8) for x in inputs)
    quant_type = "qkv_offline" if work.offline else "qkv_online"
    return _unpad_call(work, *quantised, quant_type=quant_type, out_data_type=work.dtype, **scales)


def norm(work: NormWorkload) -> Forms:
    if not work.residual:
        return {"rms_norm": lambda inputs: TimedCall(partial(attnkit.rms_norm, inputs.x, inputs.weight), Normed)}
    return {"in place": partial(_add_norm, work)}


def _add_norm(work: NormWorkload, inputs: NormInputs) -> TimedCall:
    x, residual, weight = inputs
    run = partial(attnkit.rms_norm, x, weight, residual=residual, sum_out=residual)
    if not work.quantised:
        return TimedCall(partial(run, out=x), lambda _: Normed(x, residual))
    out = torch.empty_like(x, dtype=torch.int8)
    return TimedCall(partial(run, out=out, quant="dynamic_symmetric"), lambda got: Normed(out, residual, got[1]))


def attention_training(work: AttentionTraining) -> Forms:
    options: dict[str, Any] = {"mask_mode": "causal" if work.causal else "none", "dropout_p": work.dropout}
    if not work.packed:
        return {"BSND": lambda inputs: inputs.step(partial(attnkit.flash_attn, **options))}
    options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), starts([work.tokens] * work.batch))

    def packed(*tensors: torch.Tensor) -> torch.Tensor:
        q, k, v = (tokens.flatten(0, 1) for tokens in tensors)
        return attnkit.flash_attn(q, k, v, layout_q="TND", **options).view_as(tensors[0])

    return {"TND": lambda inputs: inputs.step(packed)}


def norm_training(work: NormTraining) -> Forms:
    function: Any = attnkit.layer_norm if work.centred else attnkit.rms_norm
    return {function.__name__: lambda inputs: inputs.step(function)}


def linear_layer(work: LinearWorkload) -> Forms:
    return {"linear": _linear}


def _linear(inputs: LinearInputs) -> TimedCall:
    return TimedCall(partial(attnkit.linear, inputs.x, inputs.weight, weight_scale=inputs.scale))


def mla_preprocess(work: MlaPreprocessWorkload) -> Forms:
    return {"whole operator": _mla_preprocess}


def _mla_preprocess(inputs: dict[str, Any]) -> TimedCall:
    latents = inputs["kv_cache"].flatten(0, 2)
    return TimedCall(partial(attnkit.mla_preprocess, **inputs), lambda q: Preprocessed(q[0], q[1], latents))


def mla_layer(work: MlaLayerWorkload) -> Forms:
    return {"MLAAttention": partial(_mla_layer, work)}


def _mla_layer(work: MlaLayerWorkload, inputs: LayerInputs) -> TimedCall:
    pages, keys = ShuffledPages.allocate([work.keys], 128), inputs.rotary_keys
    past = torch.cat([inputs.latents, keys[..., 0::2], keys[..., 1::2]], -1)[0].transpose(0, 1)
    cache = pages.cache(torch.cat([past, torch.zeros_like(past[:1])]))
    layer = attnkit.nn.MLAAttention.from_transformers(inputs.attention)
    lengths = {"block_table": pages.table, "seqused_kv": int32([work.keys])}
    return TimedCall(partial(layer, inputs.x, inputs.angles, pages.slots[None, -1:], cache, **lengths))


def load_model(work: ModelWorkload) -> str | None:
    """Return why the model cannot be loaded, or None if it has been."""
    try:
        work.stock()
    except OSError as error:
        return f"{work.model} could not be loaded: {str(error).splitlines()[0]}"
    return None


def whole_model(work: ModelWorkload) -> ModelForms:
    from attnkit.bench.peers import attnkit_models  # only this needs transformers

    return attnkit_models.forms(work)
