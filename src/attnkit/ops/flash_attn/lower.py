"""Checking the tensors of `flash_attn` against each other, and lowering a call to an `AttentionProblem`.

Only dtypes, shapes and strides are looked at here. The contents of lengths and block tables are for `problem.lengths`.
"""

import torch

from attnkit.ops import checks, layouts, quantisation
from attnkit.ops.checks import FLOATS, HALVES, INDICES, bad_shape, check_dtype, checked_view, expect, one_of
from attnkit.ops.flash_attn.compressed_mask import has_compressed_shape
from attnkit.ops.flash_attn.options import FlashAttnOptions, reaches, row_order
from attnkit.ops.quantisation import QUANTISED_ELEMENTS, ScaleMode
from attnkit.problem.attention import (
    MAX_LENGTH,
    Alibi,
    AttentionProblem,
    Extents,
    Schedule,
    Scores,
    Storage,
    Visibility,
)
from attnkit.problem.dropout import Dropout
from attnkit.problem.recipe import HEADER
from attnkit.problem.view import Addressing, Element, Quantisation, Spec, Specs, Varies, View

_QUANTISED_QUERIES = (torch.int8, torch.float8_e4m3fn)
_BLOCK_QUERIES = 128
_BLOCK_HEAD_SIZE = 128


def lower(specs: Specs, options: FlashAttnOptions) -> tuple[AttentionProblem, list[Spec]]:
    """Return the problem, and the results that the call returns."""
    # `attnkit.plan` takes no tensors, so its plans are on the host wherever the call is.
    on_device = [spec for spec in specs.values() if not (spec.name == "metadata" and spec.device.type == "cpu")]
    checks.check_one_device(on_device)
    batch, storage, results = _lower_storage(specs, options)
    left, right = reaches(options.mask_mode, options.win_left, options.win_right)
    key_indices = _lower_key_indices(specs, options, storage)
    visibility = Visibility(left, right, lower_key_ranges(specs, batch), key_indices=key_indices)
    scores = _lower_scores(specs, options, batch, storage)
    schedule = Schedule(row_order(options.layout_q), options.batch_invariant, _recipe(specs, batch, options))
    dropout = _lower_dropout(specs, options, storage)
    rounds = _may_round_to_int8(specs, options)
    return AttentionProblem(batch, storage, visibility, scores, schedule, None, dropout, rounds), results


def _lower_storage(specs: Specs, options: FlashAttnOptions) -> tuple[int, Storage, list[Spec]]:
    """Return the number of sequences, the storage, and the results that the call returns."""
    dtype = _result_dtype(specs, options)
    q = layouts.view_in(options.layout_q, specs["q"])
    if options.layout_kv == "PA_BBND" and len(specs["k"].shape) == 3:
        specs = _with_head_axes(specs, q)
    k, v = (layouts.cache_view(options.layout_kv, specs[name]) for name in "kv")
    _check_together(q, k, v, specs)

    paged = k.addressing is Addressing.PAGED
    expect(specs, "cu_seqlens_q", q.addressing is Addressing.PACKED, f"layout_q is {options.layout_q}")
    expect(specs, "cu_seqlens_kv", k.addressing is Addressing.PACKED, f"layout_kv is {options.layout_kv}")
    expect(specs, "block_table", paged, f"layout_kv is {options.layout_kv}")
    batch = _batch(q, k, specs)
    table = None
    if paged:
        expect(specs, "seqused_kv", True, f"layout_kv is {options.layout_kv}")
        table = layouts.block_table_view(specs["block_table"], specs["k"], k, batch)
    queries = lower_extents(specs, "q", batch, q.shape.token)
    keys = lower_extents(specs, "kv", batch, k.shape.token * (table.shape.token if table else 1))

    results = _results(q, v, specs, options, dtype)
    out = layouts.view_in(options.layout_out, specs.get("out", results[0]))
    lse = View.of(results[1], _lse_axes(q, options), q.addressing) if options.return_softmax_lse else None
    q_scales, k_scales, v_scales = _lower_all_scales(specs, q, k, v, options, batch, dtype)
    q_rope, k_rope = _rotary_parts(q, k, specs, options)
    storage = Storage(q, k, v, out, lse, queries, keys, table, q_scales, k_scales, v_scales, q_rope, k_rope)
    return batch, storage, results


def _with_head_axes(specs: Specs, q: View) -> Specs:
    """Split the last axis of pages of (P, Z, Nkv * D). The head size of q tells the number of heads."""
    layouts.check_head_size(q)
    k, split = specs["k"], dict(specs)
    heads = k.shape[2] * (QUANTISED_ELEMENTS[k.dtype].per_item if k.dtype in QUANTISED_ELEMENTS else 1) // q.channels
    for spec in (specs[name] for name in ("k", "v", "k_rope") if name in specs):
        if len(spec.shape) != 3 or heads == 0 or spec.shape[2] % heads:
            raise bad_shape(
                spec, f"(pages, page size, N, D), or (pages, page size, N * D) like k, where q has D = {q.channels}"
            )
        (pages, rows, width), step = spec.shape, spec.strides[2]
        strides = (*spec.strides[:2], width // heads * step, step)
        split[spec.name] = spec._replace(shape=(pages, rows, heads, width // heads), strides=strides)
    return split


def _check_together(q: View, k: View, v: View, specs: Specs) -> None:
    for view in (q, k, v):
        layouts.check_heads(view, specs[view.name])
    if k.channels != q.channels:
        raise ValueError(f"k has head size {k.channels}, but q has {q.channels}")
    layouts.check_same_tokens(v, k, specs)
    if q.shape.head % k.shape.head:
        raise ValueError(f"q has {q.shape.head} heads, but must have a multiple of the {k.shape.head} heads of k")


def _batch(q: View, k: View, specs: Specs) -> int:
    if q.addressing is Addressing.PACKED:
        starts = specs["cu_seqlens_q"]
        if len(starts.shape) != 1 or starts.shape[0] == 0:
            raise bad_shape(starts, "(B + 1,)")
        return starts.shape[0] - 1
    if k.addressing is Addressing.PADDED and k.shape.outer != q.shape.outer:
        raise ValueError(f"k has batch size {k.shape.outer}, but q has {q.shape.outer}")
    return q.shape.outer


def lower_extents(specs: Specs, side: str, batch: int, capacity: int) -> Extents:
    def per_sequence(name: str, entries: int) -> View | None:
        why = f" for {batch} sequences"
        return checked_view(specs[name], "B", INDICES, (entries,), why=why) if name in specs else None

    return Extents(capacity, per_sequence(f"cu_seqlens_{side}", batch + 1), per_sequence(f"seqused_{side}", batch))


def _results(q: View, v: View, specs: Specs, options: FlashAttnOptions, dtype: torch.dtype) -> list[Spec]:
    sizes = {"B": q.shape.outer, "N": q.shape.head, "S": q.shape.token, "D": v.channels}
    axes, device = layouts.LAYOUTS[options.layout_out].axes, specs["q"].device
    results = [Spec.dense("out", dtype, tuple(sizes[axis] for axis in axes), device)]
    if "out" in specs:
        checks.check_like(specs["out"], results[0], "the result")
    if options.return_softmax_lse:
        sizes["D"] = 2
        results.append(Spec.dense("lse", torch.float32, tuple(sizes[axis] for axis in _lse_axes(q, options)), device))
    return results


def _lse_axes(q: View, options: FlashAttnOptions) -> str:
    return ("NS" if q.addressing is Addressing.PACKED else "BNS") + ("D" if options.max_and_sum else "")


def _rotary_parts(q: View, k: View, specs: Specs, options: FlashAttnOptions) -> tuple[View | None, View | None]:
    if "q_rope" not in specs and "k_rope" not in specs:
        return None, None
    expect(specs, "q_rope", True, "k_rope is given")
    expect(specs, "k_rope", True, "q_rope is given")
    check_dtype(specs["q_rope"], [q.element.dtype] if q.element.dtype in FLOATS else HALVES)
    check_dtype(specs["k_rope"], [specs["q_rope"].dtype], ", like q_rope")
    q_rope = layouts.view_in(options.layout_q, specs["q_rope"])
    k_rope = layouts.view_in(options.layout_kv, specs["k_rope"])
    for part, whole in ((q_rope, q), (k_rope, k)):
        if part.shape[:3] != whole.shape[:3]:
            shape = tuple(specs[whole.name].shape)
            raise bad_shape(specs[part.name], f"that of {whole.name}, {shape}, but for its width")
    if k_rope.channels != q_rope.channels:
        raise ValueError(f"k_rope has width {k_rope.channels}, but q_rope has {q_rope.channels}")
    layouts.check_rotary_width(q_rope, q)
    return q_rope, k_rope


def _result_dtype(specs: Specs, options: FlashAttnOptions) -> torch.dtype:
    q, asked = specs["q"], options.out_dtype
    check_dtype(q, (*FLOATS, *_QUANTISED_QUERIES))
    quantised = f", like q, or quantised as {one_of(QUANTISED_ELEMENTS)}" if q.dtype in HALVES else ", like q"
    if not (q.dtype in HALVES and specs["k"].dtype in QUANTISED_ELEMENTS):
        check_dtype(specs["k"], [q.dtype], quantised)
    check_dtype(specs["v"], [specs["k"].dtype], ", like k")
    allowed = (torch.bfloat16, torch.float16) if q.dtype in _QUANTISED_QUERIES else (q.dtype,)
    if asked is not None and asked not in allowed:
        raise ValueError(f"out_dtype is {one_of([asked])}, but must be {one_of(allowed)} when q is {one_of([q.dtype])}")
    return asked or allowed[0]


def _lower_all_scales(
    specs: Specs, q: View, k: View, v: View, options: FlashAttnOptions, batch: int, dtype: torch.dtype
) -> list[Quantisation | None]:
    """Describe the scales of q, k and v."""
    modes = options.k_quant_mode, options.v_quant_mode
    if specs["q"].dtype not in _QUANTISED_QUERIES:
        quantisation.check_unquantised(specs, "q", options.q_quant_mode, "q")
        if options.k_quant_mode == ScaleMode.BLOCK:
            raise ValueError(f"k_quant_mode is 7, which needs a quantised q, but q is {q.element.name.lower()}")
        return [None, *quantisation.lower_scales(specs, (k, v), modes, batch, dtype)]
    query_scales = _query_scales(specs, q, options, dtype)
    for side, mode, cache in zip("kv", modes, (k, v), strict=True):
        _check_scales_beside_q(specs, side, mode, cache, options.q_quant_mode)
    return [query_scales, *quantisation.lower_scales(specs, (k, v), modes, batch, dtype)]


def _check_scales_beside_q(specs: Specs, side: str, mode: int, cache: View, q_mode: int) -> None:
    """Beside a quantised q, keys and values have one scale, or one for each block if q has."""
    wanted = ScaleMode.BLOCK if q_mode == ScaleMode.BLOCK else ScaleMode.CHANNEL
    if mode != wanted:
        raise ValueError(f"{side}_quant_mode is {mode}, but must be {wanted:d} when q is quantised in mode {q_mode}")
    if f"{side}_offset" in specs:
        raise ValueError(f"{side}_offset is given, but must be None when q is quantised")
    if wanted is ScaleMode.CHANNEL:
        checks.check_shape(quantisation.required_scale(specs, side, cache), (1,), why=" when q is quantised")


def _query_scales(specs: Specs, q: View, options: FlashAttnOptions, dtype: torch.dtype) -> Quantisation:
    scale, mode = quantisation.required_scale(specs, "q", q), options.q_quant_mode
    why = f" in mode {mode}"
    check_dtype(scale, (torch.float32, dtype))
    if mode == ScaleMode.CHANNEL:
        return Quantisation(Varies.BY_CHANNEL, quantisation.view_of_shape(scale, "1", (1,), why))
    if mode == ScaleMode.TOKEN_HEAD:
        axes = layouts.LAYOUTS[options.layout_q].axes[:-1]
        view = quantisation.view_of_shape(scale, axes, tuple(specs["q"].shape[:-1]), why)
        return Quantisation(Varies.BY_TOKEN, view._replace(addressing=q.addressing))
    if mode != ScaleMode.BLOCK or q.element is not Element.FLOAT8_E4M3FN or q.addressing is Addressing.PACKED:
        raise ValueError(f"q_quant_mode is {mode}, but must be 0 or 3, or 7 for a float8_e4m3fn q that is not TND")
    if q.channels > _BLOCK_HEAD_SIZE:
        raise ValueError(f"q has head size {q.channels}, but mode 7 is defined only up to {_BLOCK_HEAD_SIZE}")
    sizes = (q.shape.outer, q.shape.head, (q.shape.token + _BLOCK_QUERIES - 1) // _BLOCK_QUERIES, 1)
    view = quantisation.view_of_shape(scale, "BNS1", sizes, why)
    return Quantisation(Varies.BY_TOKEN, view, tokens_per_scale=_BLOCK_QUERIES)


def lower_key_ranges(specs: Specs, batch: int) -> View | None:
    if (spec := specs.get("key_ranges")) is None:
        return None
    check_dtype(spec, (torch.uint8, torch.int8, torch.int16, *INDICES))
    if len(spec.shape) != 3 or spec.shape[0] not in (1, batch) or spec.shape[2] != 2:
        raise bad_shape(spec, f"({batch} or 1, queries or 1, 2)")
    return View.of(spec, "BSD")


def _lower_key_indices(specs: Specs, options: FlashAttnOptions, storage: Storage) -> View | None:
    if (spec := specs.get("key_indices")) is None:
        return None
    check_dtype(spec, INDICES)
    q, kv_heads, axes = storage.q.shape, storage.k.shape.head, layouts.LAYOUTS[options.layout_q].axes
    # `lightning_indexer` gives "BNSD" queries (B, S, 1, topk) too, which has no other meaning.
    as_indexed = options.layout_q == "BNSD" and tuple(spec.shape[1:3]) == (q.token, 1)
    view = layouts.view_in("BSND" if as_indexed else options.layout_q, spec) if len(spec.shape) == len(axes) else None
    if not view or view.shape.outer != q.outer or view.shape.token != q.token or view.shape.head not in (1, kv_heads):
        sizes = {"B": q.outer, "S": q.token, "N": "1" if kv_heads == 1 else f"1 or {kv_heads}", "D": "topk"}
        raise bad_shape(spec, f"({', '.join(str(sizes[axis]) for axis in axes)}) in layout {options.layout_q}")
    if view.channels > MAX_LENGTH:
        raise ValueError(f"key_indices has lists of {view.channels} keys, but the limit is {MAX_LENGTH}")
    unserved = {
        "dropout_p is above 0": options.dropout_p,
        "precision is 'int8'": options.precision,
        "metadata is given": "metadata" in specs,
        "q is quantised": storage.q_scales,
    }
    for reason, holds in unserved.items():
        if holds:
            raise NotImplementedError(f"key_indices is given, but must be None when {reason}")
    return view


def _lower_scores(specs: Specs, options: FlashAttnOptions, batch: int, storage: Storage) -> Scores:
    heads = storage.q.shape.head
    alibi = bias = hidden = sinks = None
    why = f", as q has {heads} heads in layout {options.layout_q}"
    if spec := specs.get("alibi_slopes"):
        alibi = Alibi(checked_view(spec, "BN", [torch.float32], (heads,), (batch, heads)))
    if spec := specs.get("attn_bias"):
        check_dtype(spec, (*FLOATS, torch.float64), ". A boolean mask goes in attn_mask, where True hides a key")
        bias = layouts.per_pair_view(spec, ("BNSD",), batch, heads, "queries or 1", why)
    if spec := specs.get("attn_mask"):
        check_dtype(spec, (torch.bool, torch.int8, torch.uint8), ", where True hides a key. Numbers go in attn_bias")
        if not has_compressed_shape(spec, options.mask_mode):
            hidden = layouts.per_pair_view(spec, ("SD", "BSD", "BNSD"), batch, heads, "queries or 1", why)
    if spec := specs.get("sinks"):
        view = checked_view(spec, "N", [torch.float32], (heads,), (0,))
        sinks = view if spec.shape[0] else None
    scale = storage.key_channels**-0.5 if options.softmax_scale is None else options.softmax_scale
    return Scores(scale, softcap=options.softcap, alibi=alibi, bias=bias, hidden=hidden, sinks=sinks)


def _lower_dropout(specs: Specs, options: FlashAttnOptions, storage: Storage) -> Dropout | None:
    if not options.dropout_p:
        return None
    if storage.k_scales:
        raise NotImplementedError(f"dropout_p is {options.dropout_p}, but must be 0 when k and v are quantised")
    seed = checks.required(specs, "dropout_seed", " when dropout_p is above 0")
    check_dtype(seed, [torch.int64])
    checks.check_shape(seed, (), (1,))
    return Dropout(options.dropout_p, View.of(seed, "B" * len(seed.shape)))


def _may_round_to_int8(specs: Specs, options: FlashAttnOptions) -> bool:
    if options.precision is None:
        return False
    q, k = specs["q"].dtype, specs["k"].dtype
    if q != k or q not in (*FLOATS, torch.int8):
        raise NotImplementedError(
            f"precision is 'int8', which needs q, k and v that are all floats or all int8, but q is {one_of([q])} "
            f"and k is {one_of([k])}"
        )
    if options.dropout_p:
        raise NotImplementedError(f"precision is 'int8', but must be None when dropout_p is {options.dropout_p}")
    return True


def _recipe(specs: Specs, batch: int, options: FlashAttnOptions) -> View | None:
    if (spec := specs.get("metadata")) is None:
        return None
    if options.batch_invariant:
        raise ValueError(
            "metadata is given, but must be None when batch_invariant is True: a plan depends on the batch"
        )
    check_dtype(spec, [torch.int64])
    if len(spec.shape) != 1 or spec.strides[0] != 1 or spec.shape[0] < HEADER or (spec.shape[0] - HEADER) % 2:
        raise bad_shape(spec, "the contiguous tensor of a plan")
    if (planned := (spec.shape[0] - HEADER) // 2) != batch:
        raise ValueError(f"metadata was planned for {planned} sequences, but the call has {batch}")
    return View.of(spec, "B")
