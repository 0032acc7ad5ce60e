"""Tile sizes, for each architecture. `benchmarks/tune_tiles.py` measures an attention table and prints it.

They were chosen by what the compiler fits into registers and shared memory. Only a few of Hopper's were timed.
"""

from typing import NamedTuple

LEAST_BLOCK = 16  # on any side of a `tl.dot`
ROW_CLASSES = {"decode": 16, "short": 64, "prefill": float("inf")}
"""The classes of call, by the most rows that a sequence has for each KV head after GQA packing."""
WIDTHS = (64, 128, 256, 576, 1024)
"""The columns of an attention table, by the most channels of a key or a value."""


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    """The depth of the pipeline that loads key blocks."""
    fill: int = 2
    """Split-KV adds splits until each multiprocessor has this many programs."""
    tma: bool = False


class GemmTiles(NamedTuple):
    block_m: int
    block_n: int
    block_k_bytes: int
    warps: int
    stages: int


class TileTable(NamedTuple):
    attention: dict[str, tuple[Tiles, ...]]
    """The tiles for 16-bit inputs, by class of rows and then by width."""
    float32: Tiles = Tiles(32, 16, 8, 2)
    """The tiles for float32, whose GEMMs do not use tensor cores."""
    scores_per_warp: int = 1024
    """The most scores that a warp holds if options or small pages need registers too; half with a quantised cache."""
    gemms: tuple[GemmTiles, ...] = (
        GemmTiles(16, 16, 512, 2, 5),  # narrow, so that every multiprocessor has weights to read
        GemmTiles(64, 32, 256, 4, 4),
        GemmTiles(128, 128, 128, 8, 3),
    )
    """The GEMM kernel takes the first of these that holds all its tokens, or the last."""
    elements: int = 2048
    """The size of a tile in the kernels that only stream memory."""


# fmt: off
T = Tiles
HOPPER = TileTable({
    "decode": (T(16, 128, 4, 3, 3), T(16, 64, 4, 3, 3), T(16, 32, 4, 3, 3), T(16, 64, 8, 3, 1), T(16, 16, 8, 3, 1)),
    "short": (T(64, 128, 4, 3), T(64, 64, 4, 3), T(64, 32, 4, 3), T(32, 32, 8, 3, 1), T(16, 16, 8, 3, 1)),
    "prefill": (T(128, 128, 8, 3, 1, True), T(128, 128, 8, 3, 1, True), T(128, 64, 8, 2, 1, True), T(64, 32, 8, 3, 1),
                T(16, 16, 8, 3, 1)),
})
AMPERE = TileTable({
    "decode": (T(16, 128, 4, 3), T(16, 64, 4, 3), T(16, 32, 4, 3), T(16, 32, 8, 3, 1), T(16, 16, 8, 2, 1)),
    "short": (T(64, 64, 4, 3), T(64, 64, 4, 3), T(32, 32, 4, 3), T(32, 32, 8, 3, 1), T(16, 16, 8, 2, 1)),
    "prefill": (T(128, 64, 4, 3), T(128, 64, 8, 3, 1), T(32, 32, 4, 3), T(32, 32, 8, 3, 1), T(16, 16, 8, 2, 1)),
})
DEFAULT = TileTable({  # within the 99 KiB of shared memory that every supported GPU has
    "decode": (T(16, 64, 4, 3), T(16, 64, 4, 2), T(16, 32, 4, 2), T(16, 32, 8, 2, 1), T(16, 16, 8, 1, 1)),
    "short": (T(64, 64, 4, 3), T(64, 64, 4, 2), T(32, 32, 4, 2), T(16, 32, 8, 2, 1), T(16, 16, 8, 1, 1)),
    "prefill": (T(64, 64, 4, 3), T(64, 64, 4, 2), T(32, 32, 4, 2), T(16, 32, 8, 2, 1), T(16, 16, 8, 1, 1)),
})
# fmt: on
INTERPRETER = TileTable(  # it pays by the operation, not by the element
    {
        "decode": (T(16, 128, 4, 1),) * 5,
        "short": (T(64, 128, 4, 1),) * 5,
        "prefill": (T(128, 128, 4, 1, tma=True),) * 5,
    },
    float32=T(128, 128, 4, 1),
    scores_per_warp=1 << 13,
    gemms=(GemmTiles(32, 128, 512, 4, 1),),
    elements=1 << 15,
)


def table_for(capability: tuple[int, int]) -> TileTable:
    return {(8, 0): AMPERE, (9, 0): HOPPER}.get(capability, DEFAULT)
