"""The cost model's coefficients, as `benchmarks/fit_costs.py` printed them on Zen 3 with AVX2."""

from attnkit.backends.cpu.planner.records import Costs, Engine

COSTS = {
    Engine.WIDE: Costs(call=1_050_000_000, row=701_000, product=24_700, score=552_000, fetch=295_000),
    Engine.NARROW: Costs(call=1_010_000_000, row=991_000, product=32_500, score=2_960_000, fetch=201_000),
}
