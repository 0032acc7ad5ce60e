"""Tile sizes, for each architecture. `benchmarks/tune_tiles.py` measures an attention table and prints it.

They were chosen by what the compiler fits into registers and shared memory. Only a few of Hopper's were timed.
"""

from typing import NamedTuple

ROW_CLASSES = {"decode": 16, "short": 64, "prefill": float("inf")}
"""The most rows that a sequence has for each KV head."""
WIDTHS = (64, 128, 256, 576, 1024)
"""The most channels of a key or a value."""


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    """Of the pipeline that loads keys."""
    fill: int = 2
    """Keys are split until each processor has this many programs."""
    tma: bool = False


class ProductTiles(NamedTuple):
    tokens: int
    width: int
    depth_bytes: int
    warps: int
    stages: int


class Table(NamedTuple):
    attention: dict[str, tuple[Tiles, ...]]
    """For 16-bit inputs, by class of rows and then by width."""
    float32: Tiles = Tiles(32, 16, 8, 2)
    """Its products do not use tensor cores."""
    scores_per_warp: int = 1024
    """At most, if options or small pages need registers too. Decoding keys halves it."""
    products: tuple[ProductTiles, ...] = (
        ProductTiles(16, 16, 512, 2, 5),  # narrow, so that every processor has weights to read
        ProductTiles(64, 32, 256, 4, 4),
        ProductTiles(128, 128, 128, 8, 3),
    )
    """Of MLA's weights: the first that holds all the tokens, or the last."""
    elements: int = 2048
    """In a tile of the kernels that only stream memory."""


# fmt: off
T = Tiles
HOPPER = Table({
    "decode": (T(16, 128, 4, 3, 3), T(16, 64, 4, 3, 3), T(16, 32, 4, 3, 3), T(16, 64, 8, 3, 1), T(16, 16, 8, 3, 1)),
    "short": (T(64, 128, 4, 3), T(64, 64, 4, 3), T(64, 32, 4, 3), T(32, 32, 8, 3, 1), T(16, 16, 8, 3, 1)),
    "prefill": (T(128, 128, 8, 3, 1, True), T(128, 128, 8, 3, 1, True), T(128, 64, 8, 2, 1, True), T(64, 32, 8, 3, 1),
                T(16, 16, 8, 3, 1)),
})
AMPERE = Table({
    "decode": (T(16, 128, 4, 3), T(16, 64, 4, 3), T(16, 32, 4, 3), T(16, 32, 8, 3, 1), T(16, 16, 8, 2, 1)),
    "short": (T(64, 64, 4, 3), T(64, 64, 4, 3), T(32, 32, 4, 3), T(32, 32, 8, 3, 1), T(16, 16, 8, 2, 1)),
    "prefill": (T(128, 64, 4, 3), T(128, 64, 8, 3, 1), T(32, 32, 4, 3), T(32, 32, 8, 3, 1), T(16, 16, 8, 2, 1)),
})
DEFAULT = Table({  # within the 99 KiB of shared memory that every supported GPU has
    "decode": (T(16, 64, 4, 3), T(16, 64, 4, 2), T(16, 32, 4, 2), T(16, 32, 8, 2, 1), T(16, 16, 8, 1, 1)),
    "short": (T(64, 64, 4, 3), T(64, 64, 4, 2), T(32, 32, 4, 2), T(16, 32, 8, 2, 1), T(16, 16, 8, 1, 1)),
    "prefill": (T(64, 64, 4, 3), T(64, 64, 4, 2), T(32, 32, 4, 2), T(16, 32, 8, 2, 1), T(16, 16, 8, 1, 1)),
})
# fmt: on
INTERPRETER = Table(  # it pays by the operation, not by the element
    {
        "decode": (T(16, 128, 4, 1),) * 5,
        "short": (T(64, 128, 4, 1),) * 5,
        "prefill": (T(128, 128, 4, 1, tma=True),) * 5,
    },
    float32=T(128, 128, 4, 1),
    scores_per_warp=1 << 13,
    products=(ProductTiles(32, 128, 512, 4, 1),),
    elements=1 << 15,
)


def table_for(capability: tuple[int, int]) -> Table:
    return {(8, 0): AMPERE, (9, 0): HOPPER}.get(capability, DEFAULT)
