"""Describes a problem's operands to the kernel, and picks the stages that it needs."""

import ctypes
from functools import partial
from typing import Any

from attnkit.backends.cpu.attention import dequantise
from attnkit.backends.cpu.attention.narrow import add_rotary_scores, attend_narrow
from attnkit.backends.cpu.attention.options import apply_options, describe_options, fill_settings
from attnkit.backends.cpu.attention.records import MAX_KEYS, Call, Dequantise, Options, QuantisationRecord, Segment
from attnkit.backends.cpu.attention.relay import relay
from attnkit.backends.cpu.attention.weights import round_weights
from attnkit.backends.cpu.attention.wide import attend_wide
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.panels import pack_rows, pack_rows_as, unpack_rows
from attnkit.backends.cpu.planner.blocks import LARGE_HEAD
from attnkit.backends.cpu.planner.records import Engine
from attnkit.backends.cpu.simd.products import Product
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.attention import AttentionProblem, Scores, Storage
from attnkit.problem.view import Element, Quantisation, Varies, View
from attnkit.runtime.kernel import load
from attnkit.runtime.record import pointer_to
from attnkit.runtime.strided import Bindings, Strided


def describe_operands(call: Call, problem: AttentionProblem, bindings: Bindings, isa: Isa) -> None:
    storage, scores, decoded = problem.storage, problem.scores, partial(_describe_decoded, bindings, isa)

    def quantised(record: QuantisationRecord, scales: Quantisation | None) -> None:
        if scales:
            record.varies, record.token_bits = scales.varies, scales.tokens_per_scale.bit_length() - 1
            decoded(record.scale, scales.scale)
            decoded(record.offset, scales.offset)

    for name in ("q", "k", "v", "q_rope", "k_rope"):
        decoded(getattr(call, name), getattr(storage, name))
    factor = _product(problem, isa).factor_on(isa)
    if factor is not Element.FLOAT32:
        call.k.stage = call.v.stage = call.k_rope.stage = load(pack_rows_as, isa, storage.k.element, factor).address
    for name in ("q_scales", "k_scales", "v_scales"):
        quantised(getattr(call, name), getattr(storage, name))
    _describe_options(call.options, problem, bindings, isa)
    bindings.describe(call.sinks, scores.sinks)
    bindings.describe(call.lse, storage.lse)
    bindings.describe(call.out, storage.out)
    call.out.stage = load(unpack_rows, isa, storage.out.element).address
    if storage.k_scales and storage.v_scales:
        call.dequantise = _dequantise(storage.k_scales, storage.v_scales, isa)
    if problem.integers and problem.integers.prob_steps:
        call.dequantise.weights = load(round_weights, isa).address
    if storage.prefixes:
        call.relay = load(relay, isa).address

    k, v = storage.k, storage.v
    call.scale = scores.scale
    large = factor is Element.FLOAT32 and storage.key_channels + v.channels > LARGE_HEAD
    call.keys_at_once = MAX_KEYS // (2 if large else 1)  # to stay in L2
    # A list's k and v have no tokens, and stand for all its segments.
    segments = storage.segments if storage.listed else ((k, v), *storage.segments)
    bare_codes = not call.dequantise.groups
    call.values_follow_keys = (
        bare_codes and v.channels <= k.channels and all(x.strides == y.strides for x, y in segments)
    )
    call.k.in_place = call.v.in_place = bare_codes and all(
        x.strides.channel == 1 and x.channels >= LANES for segment in segments for x in segment
    )


def describe_segments(call: Call, storage: Storage, bindings: Bindings) -> Any:
    """Returns the memory that `call.segments` points to."""
    records = (Segment * len(storage.segments))()
    for record, segment in zip(records, storage.segments, strict=True):
        for strided, view, like in zip((record.k, record.v), segment, (call.k, call.v), strict=True):
            bindings.describe(strided, view)
            strided.stage, strided.in_place = like.stage, like.in_place
    call.segments = pointer_to(ctypes.addressof(records))
    return records


def _describe_decoded(bindings: Bindings, isa: Isa, strided: Strided, view: View | None) -> None:
    bindings.describe(strided, view)
    if view and view.element is not Element.E8M0:
        strided.stage = load(pack_rows, isa, view.element).address


def _describe_options(options: Options, problem: AttentionProblem, bindings: Bindings, isa: Isa) -> None:
    scores = problem.scores
    if scores == Scores(scores.scale, sinks=scores.sinks) and not problem.integers:
        return
    options.describe, options.apply = (load(stage, isa).address for stage in (describe_options, apply_options))
    fill_settings(options, scores, bindings, partial(_describe_decoded, bindings, isa))
    for name, view in problem.integers._asdict().items() if problem.integers else ():
        bindings.describe(getattr(options, name), view)


def _dequantise(keys: Quantisation, values: Quantisation, isa: Isa) -> Dequantise:
    if keys.varies is Varies.BY_GROUP:
        return Dequantise(groups=load(dequantise.scale_groups, isa).address)
    needed = {
        "queries": True,
        "scores": keys.varies is Varies.BY_TOKEN or keys.offset is not None,
        "weights": values.varies is Varies.BY_TOKEN,
        "sums": values.varies is Varies.BY_CHANNEL or values.offset is not None,
    }
    return Dequantise(
        **{name: load(getattr(dequantise, f"scale_{name}"), isa).address for name in needed if needed[name]}
    )


def _product(problem: AttentionProblem, isa: Isa) -> Product:
    if problem.integers:
        return Product.INT8
    paired = isa.multiplies_pairs and problem.storage.k.element is Element.BFLOAT16
    return Product.BFLOAT16 if paired else Product.FLOAT32


def narrow_rows(isa: Isa) -> int:
    """With AVX-512, a single strip leaves the wide engine too few products for each key that it copies."""
    return LANES if isa.register_lanes == LANES else 0


def load_engines(call: Call, engines: int, problem: AttentionProblem, isa: Isa) -> None:
    """Only once a plan needs them: each takes seconds to compile."""
    storage, product = problem.storage, _product(problem, isa)
    if engines & Engine.WIDE:
        call.wide = load(attend_wide, isa, product).address
    if engines & Engine.NARROW:
        in_slab, product = product.factor_on(isa), product if product.is_paired else Product.FLOAT32
        call.narrow = load(attend_narrow, isa, storage.k.element if call.k.in_place else in_slab, product).address
        if storage.k_rope:
            call.narrow_rotary = load(add_rotary_scores, isa, in_slab, product).address
