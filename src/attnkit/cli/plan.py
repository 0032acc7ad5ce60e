"""`attnkit plan`: show how the CPU backend would spread the work tiles of an attention call over its workers."""

from pathlib import Path
from typing import Annotated

import rich
import typer
from rich import box
from rich.table import Column, Table

import attnkit
from attnkit.bench.report import duration
from attnkit.cli.options import PICTURES, check_picture
from attnkit.problem.recipe import MAX_SEQUENCES

_LENGTHS = "N,..."
_BAR_WIDTH = 16


def plan(
    context: typer.Context,
    kv_lens: Annotated[str, typer.Option(metavar=_LENGTHS, help="Keys of each sequence; 8x4096 is eight of 4096.")],
    q_lens: Annotated[
        str | None, typer.Option(metavar=_LENGTHS, help="Queries; one number serves all.", show_default="the keys")
    ] = None,
    num_heads: Annotated[int, typer.Option(help="Query heads.")] = 1,
    num_kv_heads: Annotated[int | None, typer.Option(help="KV heads.", show_default="the query heads")] = None,
    head_dim: Annotated[int, typer.Option(help="Head size of q and k.")] = 64,
    head_dim_v: Annotated[int | None, typer.Option(help="Head size of v.", show_default="that of k")] = None,
    sparse_mode: Annotated[
        int | None,
        typer.Option(help="3 is causal and 4 a band; 2 and 0 are the same from the top left.", show_default="no mask"),
    ] = None,
    pre_tokens: Annotated[int | None, typer.Option(help="A band's reach to the left.", show_default="all")] = None,
    next_tokens: Annotated[int | None, typer.Option(help="Its reach to the right.", show_default="all")] = None,
    layout_q: Annotated[str, typer.Option(help="GQA packing is by position in BSND, and by head in BNSD.")] = "BSND",
    q_dtype: Annotated[str, typer.Option(help="Its size sets the sections.")] = "float16",
    kv_dtype: Annotated[str, typer.Option(help="Likewise.")] = "float16",
    workers: Annotated[int | None, typer.Option(help="How many share the work.", show_default="the threads")] = None,
    plot_file: Annotated[
        Path | None, typer.Option("--plot", dir_okay=False, help=f"Also draw who does what ({', '.join(PICTURES)}).")
    ] = None,
) -> None:
    """Show how an attention call is spread over workers. The options are the arguments of attnkit.plan."""
    if plot_file:
        check_picture(plot_file, "--plot")
    keys = _lengths(kv_lens, "--kv-lens")
    options = {name: x for name, x in context.params.items() if name not in ("kv_lens", "q_lens", "plot_file")}
    try:
        made = attnkit.plan(keys if q_lens is None else _lengths(q_lens, "--q-lens"), keys, **options)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    rich.print(_loads_table(made))
    summary = f"The busiest of {made.workers} workers has {made.imbalance:.3f} times the mean load."
    rich.print(summary)
    if plot_file:
        from attnkit.cli import plan_plot

        plan_plot.draw(made, summary).savefig(plot_file, dpi=110)


def _lengths(given: str, given_as: str) -> list[int]:
    """Parse a list of lengths such as "300,8x4096"."""
    lengths: list[int] = []
    for entry in given.split(","):
        count, times, length = entry.strip().rpartition("x")
        if not length.isdecimal() or (times and not count.isdecimal()):
            raise typer.BadParameter(f"{entry!r} is not a length, as in 300 or 8x4096", param_hint=given_as)
        if len(lengths) + int(count or 1) > MAX_SEQUENCES:
            raise typer.BadParameter(f"a plan may have at most {MAX_SEQUENCES} sequences", param_hint=given_as)
        lengths += [int(length)] * int(count or 1)
    return lengths


def _loads_table(plan: attnkit.Plan) -> Table:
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
