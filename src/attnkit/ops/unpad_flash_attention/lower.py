"""Lowering a call of `unpad_flash_attention` to an `AttentionProblem`: its batch, its mask and its scales.

A mask type that has a closed form becomes a `Visibility` or an ALiBi, and its mask tensor is never read.
"""

from dataclasses import replace

import torch

from attnkit.ops.checks import FLOATS, bad_shape, check_dtype, check_one_device, check_shape, checked_view, expect
from attnkit.ops.layouts import block_table_view, per_pair_view
from attnkit.ops.quantisation import channel_view
from attnkit.ops.unpad_flash_attention.lengths import COMPRESSED_COLUMNS, LengthCounts, razor_lengths
from attnkit.ops.unpad_flash_attention.options import RAZOR_TILE, Mask, Quant, Scale, Type, UnpadOptions, setting
from attnkit.ops.unpad_flash_attention.storage import KeyStorage, lower_keys, query_view, result
from attnkit.problem import attention
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem, Extents, RowOrder, Scores, Visibility
from attnkit.problem.view import Addressing, Quantisation, Spec, Specs, Varies, View

_DENSE_AXES = {Mask.NORM: ("SD", "BSD", "BNSD"), Mask.ALIBI: ("NSD", "BNSD"), Mask.LOOK_AHEAD: ("SD",)}
_ALIBI_FORMS = {
    Mask.ALIBI_COMPRESS: (1, False),
    Mask.ALIBI_COMPRESS_SQRT: (1, True),
    Mask.ALIBI_COMPRESS_LEFT_ALIGN: (-1, False),  # c * j and -c * (p - j) differ by a constant in each row
}
"""The sign of the coefficients, and whether they multiply the distance's square root."""
_FLOAT16_FLAGS = (Type.FP32, Type.MLA_HIGH_PRECISION)


def lower(
    specs: Specs, options: UnpadOptions, counts: LengthCounts, has_layer_id: bool
) -> tuple[AttentionProblem, Spec, int | None]:
    """Return the problem, its result, and the size of the caches' layer axis if they have one."""
    check_one_device(specs.values())
    q = query_view(specs, options)
    keys = lower_keys(specs, options, q, has_layer_id)
    (k, v), heads = keys.whole, q.shape.head
    batch = _batch(specs, q, keys, options, counts)

    expect(specs, "block_table", k.addressing is Addressing.PAGED, setting("type", options.type))
    table = block_table_view(specs["block_table"], specs["k"], k, batch) if "block_table" in specs else None
    out, out_view = result(specs, options, q, v.channels)
    storage = attention.Storage(
        *(q, k, v, out_view, None),
        queries=_query_extents(q, batch),
        keys=_key_extents(keys, table, batch, options, counts),
        block_table=table,
        k_scales=_cache_scales(specs, options, "qk", k),
        v_scales=_cache_scales(specs, options, "pv", v),
        listed=keys.listed or (),
        prefixes=_prefixes(keys, batch),
    )
    form = _mask_form(specs, options, counts.long_keys)
    scores = Scores(
        scale=q.channels**-0.5 if options.tor is None else options.tor,
        factors=_logn(specs, options, batch, out.dtype),
        clamp=(options.clamp_min, options.clamp_max) if options.is_clamp else None,
    )
    by_head = q.addressing is Addressing.PADDED and options.type not in (Type.RELAY, Type.RAZOR_FUSION)
    problem = AttentionProblem(
        batch,
        storage,
        _visibility(form, options),
        _with_mask(scores, form, specs, options, batch, heads),
        attention.Schedule(RowOrder.HEAD_MAJOR if by_head else RowOrder.POSITION_MAJOR),
        _int8_gemms(specs, options, heads),
    )
    return problem, out, keys.layers


def _batch(specs: Specs, q: View, keys: KeyStorage, options: UnpadOptions, counts: LengthCounts) -> int:
    packed = q.addressing is Addressing.PACKED
    if counts.queries is not None:
        batch, source = counts.queries, "q_seq_len"
    elif counts.keys is not None and not options.has_one_query:
        batch, source = counts.keys, "kv_seq_len"
    elif packed and options.type == Type.RAZOR_FUSION:
        length = razor_lengths(options)[0]
        batch, source = q.shape.token // max(length, 1), "q"
        if batch * length != q.shape.token:
            raise bad_shape(specs["q"], f"whole sequences of tile_q * razor_len + text_q_len = {length} tokens")
    else:
        batch, source = q.shape.token if packed else q.shape.outer, "q"

    if counts.keys is None and options.type != Type.RAZOR_FUSION and batch:
        raise ValueError(f"kv_seq_len is None, but is required when {setting('type', options.type)}")
    if keys.listed is not None and len(keys.listed) != batch:
        raise ValueError(f"k_tensor_list has {len(keys.listed)} tensors, but {source} has {batch} sequences")
    for view in (q, keys.whole.k) if keys.listed is None else (q,):
        if view.addressing is Addressing.PADDED and view.shape.outer != batch:
            raise bad_shape(specs[view.name], f"that of the {batch} sequences in {source}")
    return batch


def _on_host(name: str, *shape: int) -> View:
    """Describe an operand that `length_operands` makes for each call."""
    return View.of(Spec.dense(name, torch.int64, shape, torch.device("cpu")), "BN"[: len(shape)])


def _query_extents(q: View, batch: int) -> Extents:
    if q.addressing is Addressing.PACKED:
        return Extents(q.shape.token, starts=_on_host("q_starts", batch + 1))
    return Extents(q.shape.token, lengths=_on_host("q_seq_len", batch))


def _key_extents(
    keys: KeyStorage, table: View | None, batch: int, options: UnpadOptions, counts: LengthCounts
) -> Extents:
    k, heads = keys.whole.k, 1
    if counts.keys not in (None, batch):
        heads, allowed = k.shape.head, options.compress_head and k.addressing is not Addressing.PACKED
        if not allowed or counts.keys != batch * heads:
            why = f", or {batch * heads} for their KV heads" if allowed else ""
            why = " (compress_head needs storage that is not ragged)" if options.compress_head and not why else why
            raise ValueError(f"kv_seq_len has {counts.keys} entries, but must have {batch} for the sequences{why}")
    own = max([k.shape.token, *(segment.k.shape.token for segment in keys.listed or ())])
    shared = max([0, *(segment.k.shape.token for segment in keys.shared)])
    starts = _on_host("kv_starts", batch + 1) if k.addressing is Addressing.PACKED else None
    capacity = own * (table.shape.token if table else 1) + shared
    return Extents(capacity, starts, _on_host("kv_seq_len", batch, heads))


def _prefixes(keys: KeyStorage, batch: int) -> attention.Prefixes | None:
    if not keys.shared:
        return None
    return attention.Prefixes(keys.shared, _on_host("kv_share_len", len(keys.shared)), _on_host("kv_share_map", batch))


def _mask_form(specs: Specs, options: UnpadOptions, long_keys: bool) -> Mask:
    """Return the mask type that flags and shapes select. `long_keys` is as in `LengthCounts`."""
    asked, shape = Mask(options.mask_type), specs["mask"].shape if "mask" in specs else None
    compressed = bool(long_keys and shape and shape[-1] == COMPRESSED_COLUMNS)
    if asked is Mask.ALIBI and compressed and shape and len(shape) == 3:
        return Mask.ALIBI_COMPRESS_128
    if asked is Mask.ALIBI and "alibi_coeff" in specs and (shape is None or len(shape) == 2):
        if options.alibi_left_align:
            return Mask.ALIBI_COMPRESS_LEFT_ALIGN
        return Mask.ALIBI_COMPRESS_SQRT if options.is_alibi_mask_sqrt else Mask.ALIBI_COMPRESS
    if asked is Mask.NORM and options.is_triu_mask and (shape is None or compressed):
        return Mask.CAUSAL_MASK
    return asked


def _visibility(form: Mask, options: UnpadOptions) -> Visibility:
    if options.type == Type.RAZOR_FUSION and options.razor_len and options.tile_q and options.tile_kv:
        before, after = (reach // RAZOR_TILE - 1 for reach in (options.pre_tokens, options.next_tokens))
        frames = attention.Frames(options.razor_len, RAZOR_TILE, before, after, options.tile_q, options.tile_kv)
        return Visibility(frames=frames)
    causal = options.is_triu_mask or form not in (Mask.NONE, *_DENSE_AXES)
    return Visibility(options.window_size - 1 if options.has_window else MAX_LENGTH, 0 if causal else MAX_LENGTH)


def _with_mask(scores: Scores, form: Mask, specs: Specs, options: UnpadOptions, batch: int, heads: int) -> Scores:
    why = setting("mask_type", options.mask_type)
    if form in _ALIBI_FORMS:
        expect(specs, "alibi_coeff", True, why)
        slopes = checked_view(specs["alibi_coeff"], "N", [torch.float32], (heads,))
        return replace(scores, alibi=attention.Alibi(slopes, *_ALIBI_FORMS[form]))
    if form not in (*_DENSE_AXES, Mask.ALIBI_COMPRESS_128):
        return scores

    expect(specs, "mask", True, why + (", unless alibi_coeff is given" if form is Mask.ALIBI else ""))
    mask = specs["mask"]
    check_dtype(mask, (*FLOATS, torch.bool) if form in (Mask.NORM, Mask.LOOK_AHEAD) else FLOATS, f" when {why}")
    if form is Mask.ALIBI_COMPRESS_128:
        table = per_pair_view(mask, ("NSD",), batch, heads, "rows")
        if table.channels != COMPRESSED_COLUMNS:
            raise bad_shape(mask, f"({heads} or 1, rows, {COMPRESSED_COLUMNS}) when {why}")
        first_column = table._replace(shape=table.shape._replace(channel=1), strides=table.strides._replace(channel=0))
        return replace(scores, distance_bias=first_column)
    addressing = Addressing.PACKED if form is Mask.LOOK_AHEAD else _row_addressing(options)
    view = per_pair_view(mask, _DENSE_AXES[form], batch, heads, "rows")._replace(addressing=addressing)
    flags = (torch.bool, torch.bfloat16, *([torch.float16] if options.type in _FLOAT16_FLAGS else []))
    hides = mask.dtype in flags and form is not Mask.ALIBI
    return replace(scores, hidden=view) if hides else replace(scores, bias=view)


def _row_addressing(options: UnpadOptions) -> Addressing:
    """Return how the rows of a dense mask, and the factors of logn, are addressed."""
    return Addressing.DIAGONAL if options.type == Type.PREFIX_CACHE else Addressing.PADDED


def _logn(specs: Specs, options: UnpadOptions, batch: int, out_dtype: torch.dtype) -> View | None:
    if options.scale_type == Scale.TOR:
        return None
    why = setting("scale_type", options.scale_type)
    expect(specs, "logn", True, why)
    logn, per_sequence = specs["logn"], options.has_one_query
    check_dtype(logn, [torch.float32 if options.scale_type == Scale.LOGN_FP32 else out_dtype], f" when {why}")
    if len(logn.shape) != 1 or (per_sequence and logn.shape[0] < batch):
        raise bad_shape(logn, f"a factor for each of {batch} sequences" if per_sequence else "a factor for each row")
    return View.of(logn, "B") if per_sequence else View.of(logn, "S", _row_addressing(options))


def _cache_scales(specs: Specs, options: UnpadOptions, gemm: str, cache: View) -> Quantisation | None:
    """Describe the scales of an int8 cache. `gemm` is "qk" for the keys and "pv" for the values."""
    if options.quant_type != Quant.DEQUANT_FUSION:
        return None
    heads, channels = cache.shape.head, cache.channels

    def per_channel(name: str, dtypes: tuple[torch.dtype, ...]) -> View:
        spec = specs[name]
        check_dtype(spec, dtypes)
        check_shape(spec, (heads * channels,), why=", with an entry for each channel of each KV head")
        return channel_view(spec, heads, channels)

    expect(specs, f"{gemm}_descale", True, setting("quant_type", options.quant_type))
    offset = per_channel(f"{gemm}_offset", (torch.int32,)) if f"{gemm}_offset" in specs else None
    return Quantisation(Varies.BY_CHANNEL, per_channel(f"{gemm}_descale", FLOATS), offset)


def _int8_gemms(specs: Specs, options: UnpadOptions, heads: int) -> attention.Int8Gemms | None:
    if not options.is_all_int8:
        return None
    why = setting("quant_type", options.quant_type)

    def per_head(name: str) -> View:
        expect(specs, name, True, why)
        return checked_view(specs[name], "N", [torch.float32], (heads,), why=", with a scale for each query head")

    for name in ("qk_offset", "pv_offset"):
        expect(specs, name, False, why)
    steps = per_head("p_scale") if options.quant_type == Quant.QKV_OFFLINE else None
    return attention.Int8Gemms(per_head("qk_descale"), per_head("pv_descale"), steps)
