"""Fills a `Call` with all that a problem decides."""

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.mla_preprocess import records
from attnkit.backends.cpu.mla_preprocess.products import absorb, combine_tile, dot_tile, project
from attnkit.backends.cpu.panels import pack_rows, unpack_rows
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.backends.cpu.simd.weight_tiles import BAND
from attnkit.backends.cpu.simd.weight_tiling import Tiling
from attnkit.problem.mla_preprocess import Activations, MlaPreprocessProblem, Projection
from attnkit.problem.view import Axes, Element, View
from attnkit.runtime.kernel import load
from attnkit.runtime.language import Target
from attnkit.runtime.record import CACHE_LINE
from attnkit.runtime.strided import Bindings, Strided

# A tile of tokens may stream from the second-level cache, unless float32 weights take up its bandwidth. For those,
# short segments keep it in the first, and keep the sums accurate too.
_SEGMENT_CHANNELS, _FLOAT32_SEGMENT_REGISTERS = 8192, 128
_BLOCK_BYTES = 144 << 10  # the block in use and the next fill about half of that cache
_MOST_BLOCK_ROWS = 96


def padded(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def spaced(size: int) -> int:
    """Room for a row and what steps overrun, in an odd number of cache lines, so that rows fall in different sets."""
    return (padded(size, CACHE_LINE) + BAND * Element.FLOAT32.size) | CACHE_LINE


def pitch_for(floats: int) -> int:
    return spaced(floats * Element.FLOAT32.size) // Element.FLOAT32.size


class Describer:
    def __init__(self, call: records.Call, problem: MlaPreprocessProblem, isa: Isa) -> None:
        self.bindings, self._isa = Bindings(), isa
        element = problem.down.weight.element
        self._tiling = tiling = Tiling.of(isa, element)
        call.tile_tokens, call.tile_rows = tiling.tokens, tiling.rows
        call.turn_bytes, call.turn_input_bytes = tiling.turn * element.size, tiling.turn * tiling.inputs.size
        self._segment = (
            _FLOAT32_SEGMENT_REGISTERS * isa.register_lanes if element is Element.FLOAT32 else _SEGMENT_CHANNELS
        )
        call.segment_turns = self._segment // tiling.turn
        call.counts_weights = problem.activations is Activations.PER_TOKEN_ASYMM or tiling.inputs is Element.UINT8
        call.activations, call.eps, call.capacity = problem.activations, problem.eps, problem.capacity
        call.project, call.absorb = (load(stage, Target()).address for stage in (project, absorb))

        self.bindings.describe(call.slots, problem.slots)
        for name in ("x", "latent_scale", "q_nope_scale"):
            self._decoded(getattr(call, name), getattr(problem, name))
        for strided, view in zip((call.cos, call.sin), problem.rotation or (), strict=False):
            self._decoded(strided, view)
        for name in ("input_norm", "q_norm", "kv_norm"):
            if norm := getattr(problem, name):
                self._decoded(getattr(call, name).weight, norm.weight)
                self._decoded(getattr(call, name).bias, norm.bias)
        for name in ("latent_cache", "rope_cache", "q_nope", "q_rope", "q_latent"):
            if view := getattr(problem, name):
                self.bindings.describe(getattr(call, name), view)
                getattr(call, name).stage = load(unpack_rows, isa, view.element).address
        self._linear(call.down, problem.down)
        self._linear(call.up, problem.up)
        self._matrix(call.absorbed, problem.absorbed, BAND)
        paired = isa.multiplies_pairs and problem.x.element is Element.BFLOAT16 and call.absorbed.rows % 2 == 0
        call.absorbed.view.stage = load(combine_tile, isa, problem.absorbed.element, paired).address

        call.projected_pitch, call.angle_pitch = pitch_for(problem.down.rows), pitch_for(problem.q_rope.channels)
        head_rows = call.absorbed.rows + call.q_rope.channels
        call.pairs_at = padded(head_rows, LANES) if paired else 0
        call.sum_pitch = pitch_for(max(call.down.block_rows, head_rows, call.pairs_at + call.absorbed.rows // 2))
        call.q_nope_pitch = pitch_for(problem.q_nope.channels)

    def _decoded(self, strided: Strided, view: View | None) -> None:
        if view is None:
            return
        if view.element in (Element.INT32, Element.INT64):  # their low words are copied as they are
            words = view.element.size // Element.FLOAT32.size
            view = view._replace(element=Element.FLOAT32, strides=Axes(*(words * step for step in view.strides)))
        self.bindings.describe(strided, view)
        strided.stage = load(pack_rows, self._isa, view.element).address

    def _matrix(self, record: records.Matrix, view: View, unit: int) -> None:
        self.bindings.describe(record.view, view)
        record.rows, record.padded_bytes = view.shape.token, padded(view.channels, unit) * view.element.size
        record.view.in_place = view.strides.channel == 1 and view.shape.group == 1 and view.channels % unit == 0

    def _linear(self, record: records.Linear, linear: Projection) -> None:
        weight, tiling = linear.weight, self._tiling
        self._matrix(record.weight, weight, tiling.turn)
        record.weight.view.stage = load(dot_tile, self._isa, weight.element).address
        for name in ("descale", "bias", "scale", "offset"):
            self._decoded(getattr(record, name), getattr(linear, name))
        record.input_stride = spaced(padded(weight.channels, tiling.turn) * tiling.inputs.size)
        rows = _BLOCK_BYTES // (min(weight.channels, self._segment) * weight.element.size)
        record.block_rows = min(max(rows // LANES * LANES, LANES), _MOST_BLOCK_ROWS)
