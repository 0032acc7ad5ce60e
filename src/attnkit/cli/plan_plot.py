"""The picture of `attnkit plan --plot`, apart from the command because it imports matplotlib.

Each sequence and KV head has a panel of rows by keys, in which the work tiles are coloured by worker.
"""

from itertools import accumulate
from math import ceil

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from attnkit import Plan

_WIDTH, _MOST_HEIGHT, _MARGIN = 9.0, 14.0, 1.5  # inches
_LEAST_HEIGHT = 0.25  # inches that a decode's few rows get, while there is room
_LABEL = 0.16  # inches that a line of labels needs
_SKIPPED = "#ececec"
_COLOURS = ("blue", "orange", "green", "red", "purple", "olive", "pink", "cyan", "brown")
_MOST_EDGED = 1500  # beyond so many work tiles, their edges would hide their colours

_Corners = list[tuple[float, float]]


def draw(plan: Plan, title: str) -> Figure:
    layout, pieces = _PanelLayout(plan), list(plan.pieces())
    height = max(layout.tops[-1], _LEAST_HEIGHT)
    figure = Figure((_WIDTH, height + _MARGIN), layout="constrained")
    legend = "Each sequence (queries x keys) has keys across and rows down; grey is skipped."
    figure.suptitle(f"{title}\n{legend}", fontsize=9)
    axes, key = figure.subplots(2, height_ratios=(height, 0.14))
    axes.set(xlim=(0, plan.num_kv_heads), ylim=(height, 0))

    panels = [
        layout.corners(sequence, head, 0, layout.rows[sequence], 0, keys)
        for sequence, keys in enumerate(plan.kv_lens)
        for head in range(plan.num_kv_heads)
    ]
    axes.add_collection(PolyCollection(panels, facecolors=_SKIPPED, linewidths=0))
    colours = _colours(plan.workers)
    tiles = PolyCollection(
        [layout.corners(*piece[1:]) for piece in pieces],
        facecolors=colours([piece.worker for piece in pieces]),
        edgecolors="white",
        linewidths=0.4 if len(pieces) <= _MOST_EDGED else 0,
        antialiaseds=len(pieces) <= _MOST_EDGED,
    )
    axes.add_collection(tiles)
    _label(axes, plan, layout)

    scale = ScalarMappable(Normalize(-0.5, plan.workers - 0.5), colours)
    figure.colorbar(scale, key, orientation="horizontal", ticks=MaxNLocator(20, integer=True, min_n_ticks=1))
    key.set_xlabel("worker", fontsize=8)
    key.tick_params(labelsize=8, length=0)
    return figure


class _PanelLayout:
    """Where the panels lie: sequences go down the page, in inches, and KV heads across it, one unit each.

    All panels share one scale of keys.
    """

    def __init__(self, plan: Plan) -> None:
        rows = [length * plan.num_heads // plan.num_kv_heads for length in plan.q_lens]
        tallest = min(max(_WIDTH / plan.num_kv_heads, 1.0), 2.6) if max(rows, default=0) > 128 else _LEAST_HEIGHT
        spaces = [max(tallest * count / max(*rows, 1), _LEAST_HEIGHT) for count in rows]
        shrink = min(_MOST_HEIGHT / max(sum(spaces), _LEAST_HEIGHT), 1)
        gap = 0.2 * _LEAST_HEIGHT * shrink
        self.rows, self.longest = rows, max((*plan.kv_lens, 1))
        self.tops = list(accumulate((space * shrink for space in spaces), initial=0.0))
        self.heights = [space * shrink - gap for space in spaces]

    def corners(
        self, sequence: int, head: int, row_start: int, row_stop: int, key_start: int, key_stop: int
    ) -> _Corners:
        left, right = (head + 0.96 * key / self.longest for key in (key_start, key_stop))
        row_height = self.heights[sequence] / max(self.rows[sequence], 1)
        top, bottom = (self.tops[sequence] + row * row_height for row in (row_start, row_stop))
        return [(left, top), (right, top), (right, bottom), (left, bottom)]


def _colours(workers: int) -> ListedColormap:
    """Return a colour for each worker. Many workers alternate light and dark, so that neighbours differ."""
    if workers <= len(_COLOURS):
        return ListedColormap([f"tab:{name}" for name in _COLOURS[:workers]])
    colours = colormaps["turbo"](np.linspace(0.08, 0.92, workers))
    colours[1::2, :3] = 0.45 + 0.55 * colours[1::2, :3]
    return ListedColormap(colours)


def _label(axes: Axes, plan: Plan, layout: _PanelLayout) -> None:
    """Label as many sequences and heads as there is room for."""
    names: dict[float, str] = {}
    for sequence, (queries, keys) in enumerate(zip(plan.q_lens, plan.kv_lens, strict=True)):
        middle = layout.tops[sequence] + layout.heights[sequence] / 2
        if not names or middle - max(names) >= _LABEL:
            names[middle] = f"seq {sequence}: {queries} x {keys}"
    axes.set_yticks(list(names), list(names.values()))
    heads = range(0, plan.num_kv_heads, ceil(plan.num_kv_heads / 8))
    axes.set_xticks(heads, [f"KV head {head}" for head in heads], ha="left")
    axes.tick_params(labelsize=8, length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
