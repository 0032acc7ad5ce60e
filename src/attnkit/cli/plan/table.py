"""A plan as text."""

from rich import box
from rich.table import Column, Table

from attnkit import Plan
from attnkit.cli.bench.tables import duration

_BAR_WIDTH = 16


def loads_table(plan: Plan) -> Table:
    pieces, pairs, loads = [0] * plan.workers, [0] * plan.workers, plan.loads
    for piece in plan.pieces():
        pieces[piece.worker] += 1
        pairs[piece.worker] += (piece.row_stop - piece.row_start) * (piece.key_stop - piece.key_start)
    columns = (Column(name, justify="right") for name in ("Worker", "Pieces", "Pairs", "Estimate", "Of the mean"))
    table = Table(*columns, "", box=box.SIMPLE_HEAD)
    mean, most = sum(loads) / plan.workers or 1, max(loads) or 1
    for worker, load in enumerate(loads):
        counts = str(worker), f"{pieces[worker]:,}", f"{pairs[worker]:,}"
        table.add_row(*counts, duration(load), f"{load / mean:.3f}", "#" * round(_BAR_WIDTH * load / most))
    return table


def summary(plan: Plan) -> str:
    return f"The busiest of {plan.workers} workers has {plan.imbalance:.3f} times the mean load."
