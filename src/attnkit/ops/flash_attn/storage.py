"""Checks q, k, v, their lengths and the results against each other, and describes where their tokens are."""

import torch

from attnkit.ops.checks import FLOATS, HALVES, INDICES, Specs, bad_shape, check_dtype, check_shape, check_target, expect
from attnkit.ops.flash_attn.options import Options
from attnkit.ops.flash_attn.scales import lower_all_scales, result_dtype
from attnkit.ops.layouts import (
    LAYOUTS,
    block_table_view,
    cache_view,
    check_head_size,
    check_heads,
    check_same_tokens,
    view_in,
)
from attnkit.ops.quantisation import QUANTISED_ELEMENTS
from attnkit.problem.attention import MAX_HEAD_SIZE, Extents, Storage
from attnkit.problem.view import Addressing, Spec, View


def lower_storage(specs: Specs, options: Options) -> tuple[int, Storage, list[Spec]]:
    """The number of sequences, the storage, and the results that the call returns."""
    dtype = result_dtype(specs, options)
    q = view_in(options.layout_q, specs["q"])
    if options.layout_kv == "PA_BBND" and len(specs["k"].shape) == 3:
        specs = _with_head_axes(specs, q)
    k, v = (cache_view(options.layout_kv, specs[name]) for name in "kv")
    _check_together(q, k, v, specs)

    paged = k.addressing is Addressing.PAGED
    expect(specs, "cu_seqlens_q", q.addressing is Addressing.PACKED, f"layout_q is {options.layout_q}")
    expect(specs, "cu_seqlens_kv", k.addressing is Addressing.PACKED, f"layout_kv is {options.layout_kv}")
    expect(specs, "block_table", paged, f"layout_kv is {options.layout_kv}")
    batch = _batch(q, k, specs)
    table = None
    if paged:
        expect(specs, "seqused_kv", True, f"layout_kv is {options.layout_kv}")
        table = block_table_view(specs["block_table"], specs["k"], k, batch)
    queries = lower_extents(specs, "q", batch, q.shape.token)
    keys = lower_extents(specs, "kv", batch, k.shape.token * (table.shape.token if table else 1))

    results = _results(q, v, specs, options, dtype)
    out = view_in(options.layout_out, specs.get("out", results[0]))
    lse = View.of(results[1], "BNS"[-len(results[1].shape) :], q.addressing) if options.return_softmax_lse else None
    q_scales, k_scales, v_scales = lower_all_scales(specs, q, k, v, options, batch, dtype)
    q_rope, k_rope = _rotary_parts(q, k, specs, options)
    return (
        batch,
        Storage(q, k, v, out, lse, queries, keys, table, q_scales, k_scales, v_scales, q_rope, k_rope),
        results,
    )


def lower_extents(specs: Specs, side: str, batch: int, capacity: int) -> Extents:
    def per_sequence(name: str, entries: int) -> View | None:
        if name not in specs:
            return None
        check_dtype(specs[name], INDICES)
        check_shape(specs[name], (entries,), why=f" for {batch} sequences")
        return View.of(specs[name], "B")

    return Extents(capacity, per_sequence(f"cu_seqlens_{side}", batch + 1), per_sequence(f"seqused_{side}", batch))


def _with_head_axes(specs: Specs, q: View) -> Specs:
    """For pages of (P, Z, Nkv * D). The head size of q tells the number of heads."""
    check_head_size(q)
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
        check_heads(view, specs[view.name])
    if k.channels != q.channels:
        raise ValueError(f"k has head size {k.channels}, but q has {q.channels}")
    check_same_tokens(v, k, specs)
    if q.shape.head % k.shape.head:
        raise ValueError(f"q has {q.shape.head} heads, but must have a multiple of the {k.shape.head} heads of k")


def _rotary_parts(q: View, k: View, specs: Specs, options: Options) -> tuple[View | None, View | None]:
    if "q_rope" not in specs and "k_rope" not in specs:
        return None, None
    expect(specs, "q_rope", True, "k_rope is given")
    expect(specs, "k_rope", True, "q_rope is given")
    check_dtype(specs["q_rope"], [q.element.dtype] if q.element.dtype in FLOATS else HALVES)
    check_dtype(specs["k_rope"], [specs["q_rope"].dtype], ", like q_rope")
    q_rope, k_rope = view_in(options.layout_q, specs["q_rope"]), view_in(options.layout_kv, specs["k_rope"])
    for part, whole in ((q_rope, q), (k_rope, k)):
        if part.shape[:3] != whole.shape[:3]:
            raise bad_shape(
                specs[part.name], f"that of {whole.name}, {tuple(specs[whole.name].shape)}, but for its width"
            )
    if k_rope.channels != q_rope.channels:
        raise ValueError(f"k_rope has width {k_rope.channels}, but q_rope has {q_rope.channels}")
    if not 1 <= q_rope.channels <= MAX_HEAD_SIZE - q.channels:
        raise ValueError(f"q_rope has width {q_rope.channels}, but it must be from 1 to {MAX_HEAD_SIZE} less q's")
    return q_rope, k_rope


def _batch(q: View, k: View, specs: Specs) -> int:
    if q.addressing is Addressing.PACKED:
        starts = specs["cu_seqlens_q"]
        if len(starts.shape) != 1 or starts.shape[0] == 0:
            raise bad_shape(starts, "(B + 1,)")
        return starts.shape[0] - 1
    if k.addressing is Addressing.PADDED and k.shape.outer != q.shape.outer:
        raise ValueError(f"k has batch size {k.shape.outer}, but q has {q.shape.outer}")
    return q.shape.outer


def _results(q: View, v: View, specs: Specs, options: Options, dtype: torch.dtype) -> list[Spec]:
    sizes = {"B": q.shape.outer, "N": q.shape.head, "S": q.shape.token, "D": v.channels}
    device = specs["q"].device
    results = [Spec.dense("out", dtype, tuple(sizes[axis] for axis in LAYOUTS[options.layout_out].axes), device)]
    if "out" in specs:
        check_target(specs["out"], results[0])
    if options.return_softmax_lse:
        axes = "NS" if q.addressing is Addressing.PACKED else "BNS"
        results.append(Spec.dense("lse", torch.float32, tuple(sizes[axis] for axis in axes), device))
    return results
