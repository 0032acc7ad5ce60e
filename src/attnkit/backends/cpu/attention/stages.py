"""Describes a problem's operands to the kernel, and picks the stages that it needs."""

from attnkit.backends.cpu.attention import dequantise
from attnkit.backends.cpu.attention.narrow import add_rotary_scores, attend_narrow
from attnkit.backends.cpu.attention.records import MAX_KEYS, Call, Dequantise, Scales
from attnkit.backends.cpu.attention.wide import attend_wide
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.backends.cpu.slabs import decode_rows, encode_rows
from attnkit.planner.blocks import LARGE_HEAD
from attnkit.planner.records import Engine
from attnkit.problem.attention import AttentionProblem, Storage
from attnkit.problem.element import Element
from attnkit.problem.quantisation import Quantisation, Varies
from attnkit.problem.view import View
from attnkit.runtime.kernel import load
from attnkit.runtime.strided import Bindings, Strided

_LEAST_CAP = 2.0**-126  # workers take anything smaller for 0, and they divide by the cap


def describe_operands(call: Call, problem: AttentionProblem, bindings: Bindings, isa: Isa) -> None:
    storage, scores = problem.storage, problem.scores

    def decoded(strided: Strided, view: View | None) -> None:
        bindings.describe(strided, view)
        if view and view.element is not Element.E8M0:
            strided.stage = load(decode_rows, isa, view.element).address

    def quantised(record: Scales, scales: Quantisation | None) -> None:
        if scales:
            record.varies, record.token_bits = scales.varies, scales.tokens_per_scale.bit_length() - 1
            decoded(record.scale, scales.scale)
            decoded(record.offset, scales.offset)

    for name in ("q", "k", "v", "q_rope", "k_rope"):
        decoded(getattr(call, name), getattr(storage, name))
    for name in ("q_scales", "k_scales", "v_scales"):
        quantised(getattr(call, name), getattr(storage, name))
    decoded(call.bias, scores.bias)
    decoded(call.hidden, scores.hidden)
    bindings.describe(call.alibi_slopes, scores.alibi and scores.alibi.slopes)
    bindings.describe(call.sinks, scores.sinks)
    bindings.describe(call.lse, storage.lse)
    bindings.describe(call.out, storage.out)
    call.out.stage = load(encode_rows, isa, storage.out.element).address
    if storage.k_scales and storage.v_scales:
        call.dequantise = _dequantise(storage.k_scales, storage.v_scales, isa)

    k, v = storage.k, storage.v
    call.scale, call.softcap = scores.scale, scores.softcap and min(max(scores.softcap, _LEAST_CAP), 1 / _LEAST_CAP)
    call.keys_at_once = MAX_KEYS // (2 if storage.key_channels + v.channels > LARGE_HEAD else 1)  # to stay in L2
    bare_codes = not call.dequantise.groups
    call.values_follow_keys = bare_codes and v.strides == k.strides and v.channels <= k.channels
    call.k.in_place = call.v.in_place = bare_codes and all(
        x.strides.channel == 1 and x.channels >= LANES for x in (k, v)
    )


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


def load_engines(call: Call, engines: int, storage: Storage, isa: Isa) -> None:
    """Only once a plan needs them: each takes seconds to compile."""
    element = storage.k.element
    if engines & Engine.WIDE:
        call.wide = load(attend_wide, isa, isa.multiplies_pairs and element is Element.BFLOAT16).address
    if engines & Engine.NARROW:
        call.narrow = load(attend_narrow, isa, element if call.k.in_place else Element.FLOAT32).address
        if storage.k_rope:
            call.narrow_rotary = load(add_rotary_scores, isa, Element.FLOAT32).address
