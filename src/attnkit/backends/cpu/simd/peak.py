"""Arithmetic with nothing in its way."""

from attnkit.backends.cpu.simd.integers import dot_integers, integers_per_lane
from attnkit.backends.cpu.simd.memory import read, store
from attnkit.backends.cpu.simd.pairs import dot_pairs
from attnkit.backends.cpu.simd.vector import LANES, fma, isa
from attnkit.problem.view import Element
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import F32, I32, loop


@instruction
def multiply_in_registers(memory: Floats, turns: int, factors: Element) -> int:
    """Keep three quarters of the registers accumulating. Returns the number of operations."""
    vectors = isa().registers * 3 // 4 * isa().register_lanes // LANES
    accumulate, lane, products = {
        Element.FLOAT32: (fma, F32, 1),
        Element.BFLOAT16: (dot_pairs, F32, 2),
        Element.INT8: (dot_integers, I32, integers_per_lane()),
    }[factors]
    factor, *starts = (read(memory + index * LANES, lane) for index in range(1 + vectors))
    for index, total in enumerate(loop(turns, starts, lambda _, sums: [accumulate(x, factor, x) for x in sums])):
        store(memory + (1 + index) * LANES, total)
    return turns * vectors * LANES * 2 * products
