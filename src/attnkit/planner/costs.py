"""The cost model's coefficients, as `benchmarks/fit_costs.py` prints them."""

from attnkit.planner.records import Costs, Engine

COSTS = {
    Engine.WIDE: Costs(call=500_000_000, row=400_000, product=24_000, score=400_000, fetch=150_000),
    Engine.NARROW: Costs(call=200_000_000, row=400_000, product=32_000, score=400_000, fetch=60_000),
}
