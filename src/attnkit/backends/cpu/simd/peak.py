"""Arithmetic with nothing in its way."""

from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.pairs import dot_pairs
from attnkit.backends.cpu.simd.vector import LANES, fma, isa
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats
from attnkit.runtime.values import loop


@instruction
def multiply_in_registers(memory: Floats, turns: int, paired: bool) -> int:
    """Keep three quarters of the registers accumulating. Returns the number of floating-point operations."""
    vectors = isa().registers * 3 // 4 * isa().register_lanes // LANES
    accumulate = dot_pairs if paired else fma
    factor = load(memory)
    starts = [load(memory + (1 + index) * LANES) for index in range(vectors)]
    for index, total in enumerate(loop(turns, starts, lambda _, sums: [accumulate(x, factor, x) for x in sums])):
        store(memory + (1 + index) * LANES, total)
    return turns * vectors * LANES * (4 if paired else 2)
