"""A plan as a picture: a panel of rows by keys for each sequence and KV head, coloured by worker."""

from itertools import accumulate
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from attnkit import Plan
from attnkit.cli.plan import summary

_WIDTH, _MOST_HEIGHT, _MARGIN = 9.0, 14.0, 1.5  # inches
_STRIP = 0.25  # inches: the least height of a panel, which a decode's few rows get while there is room
_LABEL = 0.16  # inches that a line of labels needs
_SKIPPED = "#ececec"
_COLOURS = ("blue", "orange", "green", "red", "purple", "olive", "pink", "cyan", "brown")
_MOST_EDGED = 1500  # beyond so many pieces, their edges would hide their colours

Corners = list[tuple[float, float]]


class _Panels(NamedTuple):
    """Sequences go down the page, in inches, and KV heads across it, one unit each. All share one scale of keys."""

    rows: list[int]
    longest: int
    tops: list[float]
    heights: list[float]

    @staticmethod
    def of(plan: Plan) -> "_Panels":
        rows = [length * plan.num_heads // plan.num_kv_heads for length in plan.q_lens]
        tallest = min(max(_WIDTH / plan.num_kv_heads, 1.0), 2.6) if max(rows, default=0) > 128 else _STRIP
        spaces = [max(tallest * count / max(*rows, 1), _STRIP) for count in rows]
        shrink = min(_MOST_HEIGHT / max(sum(spaces), _STRIP), 1)
        gap = 0.2 * _STRIP * shrink
        tops = list(accumulate((space * shrink for space in spaces), initial=0.0))
        return _Panels(rows, max((*plan.kv_lens, 1)), tops, [space * shrink - gap for space in spaces])

    def corners(
        self, sequence: int, head: int, row_start: int, row_stop: int, key_start: int, key_stop: int
    ) -> Corners:
        left, right = (head + 0.96 * key / self.longest for key in (key_start, key_stop))
        row_height = self.heights[sequence] / max(self.rows[sequence], 1)
        top, bottom = (self.tops[sequence] + row * row_height for row in (row_start, row_stop))
        return [(left, top), (right, top), (right, bottom), (left, bottom)]


def draw(plan: Plan) -> Figure:
    grid, pieces = _Panels.of(plan), list(plan.pieces())
    height = max(grid.tops[-1], _STRIP)
    figure = Figure((_WIDTH, height + _MARGIN), layout="constrained")
    figure.suptitle(
        f"{summary(plan)}\nEach sequence (queries x keys) has keys across and rows down; grey is skipped.", fontsize=9
    )
    axes, key = figure.subplots(2, height_ratios=(height, 0.14))
    axes.set(xlim=(0, plan.num_kv_heads), ylim=(height, 0))

    panels = [
        grid.corners(sequence, head, 0, grid.rows[sequence], 0, keys)
        for sequence, keys in enumerate(plan.kv_lens)
        for head in range(plan.num_kv_heads)
    ]
    axes.add_collection(PolyCollection(panels, facecolors=_SKIPPED, linewidths=0))
    colours = _colours(plan.workers)
    blocks = PolyCollection(
        [grid.corners(*piece[1:]) for piece in pieces],
        facecolors=colours([piece.worker for piece in pieces]),
        edgecolors="white",
        linewidths=0.4 if len(pieces) <= _MOST_EDGED else 0,
        antialiaseds=len(pieces) <= _MOST_EDGED,
    )
    axes.add_collection(blocks)
    _label(axes, plan, grid)

    scale = ScalarMappable(Normalize(-0.5, plan.workers - 0.5), colours)
    figure.colorbar(scale, key, orientation="horizontal", ticks=MaxNLocator(20, integer=True, min_n_ticks=1))
    key.set_xlabel("worker", fontsize=8)
    key.tick_params(labelsize=8, length=0)
    return figure


def _colours(workers: int) -> ListedColormap:
    """Neighbours must differ, so many workers take turns at light and dark along a rainbow."""
    if workers <= len(_COLOURS):
        return ListedColormap([f"tab:{name}" for name in _COLOURS[:workers]])
    colours = colormaps["turbo"](np.linspace(0.08, 0.92, workers))
    colours[1::2, :3] = 0.45 + 0.55 * colours[1::2, :3]
    return ListedColormap(colours)


def _label(axes: Axes, plan: Plan, grid: _Panels) -> None:
    """As many sequences and heads as there is room to name."""
    names: dict[float, str] = {}
    for sequence, (queries, keys) in enumerate(zip(plan.q_lens, plan.kv_lens, strict=True)):
        middle = grid.tops[sequence] + grid.heights[sequence] / 2
        if not names or middle - max(names) >= _LABEL:
            names[middle] = f"seq {sequence}: {queries} x {keys}"
    axes.set_yticks(list(names), list(names.values()))
    heads = range(0, plan.num_kv_heads, ceil(plan.num_kv_heads / 8))
    axes.set_xticks(heads, [f"KV head {head}" for head in heads], ha="left")
    axes.tick_params(labelsize=8, length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
