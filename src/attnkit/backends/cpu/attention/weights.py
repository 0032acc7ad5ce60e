"""Weights as int8 codes, for `Int8Gemms`. A step that is given is applied once, to the finished sums."""

from attnkit.backends.cpu.attention.records import Call, Options, Workspace
from attnkit.backends.cpu.planner.records import Block
from attnkit.backends.cpu.simd.convert import ROUNDER
from attnkit.backends.cpu.simd.functions import exp
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.products import Product, fold_weights, steps_per_lane
from attnkit.backends.cpu.simd.vector import LANES, Vector, maximum, minimum, splat
from attnkit.backends.cpu.simd.wide_tiles import KEY_STEP
from attnkit.problem.attention import LARGEST_PROB
from attnkit.runtime.instructions import floats_at, round_up
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import Strided, row_address

_LEAST_STEP = 1e-30  # so that its reciprocal is finite


@step
def of_head(view: Strided, head: int) -> float:
    """1 if the view is absent."""
    return floats_at(row_address(view, 0, head, 0))[0] if view.address else 1.0


@step
def worth_of_sums(options: Options, head: int) -> float:
    return of_head(options.value_scales, head) * abs(of_head(options.prob_steps, head))


@step
def encode_weights(
    call: Call, work: Workspace, row: int, weights: Floats, width: int, count: int, largest: Vector, product: Product
) -> None:
    """For the wide engine. `largest` is the logarithm of the strip's largest weights."""
    worth, factor = splat(1.0), load(work.rows.codes_per_weight + row)
    if not call.options.prob_steps.address:
        worth = maximum(exp(largest) / LARGEST_PROB, splat(_LEAST_STEP))
        factor = splat(1.0) / worth
    store(work.prob_steps + row, worth)
    steps = steps_per_lane(product)
    for line in range(round_up(count, KEY_STEP) // steps):
        codes = fold_weights(weights + line * steps * width, width, factor, LARGEST_PROB, product)
        store(weights + line * width, codes)


@step
def round_weights(call: Call, block: Block, work: Workspace, row: int, width: int, start: int, count: int) -> None:
    """For the narrow engine, whose sums of so few and such small integers are exact in float32."""
    for lane in range(0, width, LANES):
        factor = load(work.rows.codes_per_weight + (row + lane))
        for key in range(count):
            at = work.scores + (key * width + lane)
            store(at, minimum(load(at) * factor, splat(LARGEST_PROB)) + ROUNDER - ROUNDER)
