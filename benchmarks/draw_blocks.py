"""Draw the tiles that three masks leave, for the manual.

python benchmarks/draw_blocks.py docs/sparse.png
"""

import sys

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from attnkit.bench.workloads.masks import visible
from attnkit.problem.attention import Tile

TOKENS, TILE = 768, 16
COLOURS = {Tile.HIDDEN: "#ececec", Tile.EDGE: "#ff9d3a", Tile.WHOLE: "#1f77b4"}


def masks() -> dict[str, Tensor]:
    documents, query, key = visible("documents", TOKENS), torch.arange(TOKENS)[:, None], torch.arange(TOKENS)
    return {
        "documents": documents,
        "causal documents after a shared prompt": (documents | (key < 90)) & (key <= query),
        "a window, and 20 global tokens": ((query - key).abs() < 70) | (query < 20) | (key < 20),
    }


def tiles_of(mask: Tensor) -> Tensor:
    share = avg_pool2d(mask[None].double(), TILE, ceil_mode=True)[0]
    return torch.where(share == 0, Tile.HIDDEN, torch.where(share == 1, Tile.WHOLE, Tile.EDGE))


def draw() -> Figure:
    figure = Figure((9.6, 4.4), layout="constrained")
    for axes, (name, mask) in zip(figure.subplots(1, 3, sharey=True), masks().items(), strict=True):
        tiles, edges = tiles_of(mask), range(0, TOKENS + 1, TILE)
        axes.pcolormesh(edges, edges, tiles, cmap=ListedColormap([*COLOURS.values()]), edgecolors="white", lw=0.2)
        axes.set_title(f"{name}\n{(tiles != Tile.HIDDEN).double().mean():.0%} of the tiles are left", fontsize=9)
        axes.set(aspect=1, xlabel="key", ylabel="query", ylim=(TOKENS, 0))
        axes.label_outer()
    legend = [Patch(color=colour, label=kind.name.lower()) for kind, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    return figure


if __name__ == "__main__":
    draw().savefig(sys.argv[1], dpi=100)
