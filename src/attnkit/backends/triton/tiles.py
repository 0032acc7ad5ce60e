"""Tile sizes, for each architecture. `benchmarks/tune_tiles.py` measures an attention table and prints it.

They were chosen by what the compiler fits into registers and shared memory. Only a few of Hopper's were timed.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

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


class GradientTiles(NamedTuple):
    """All the kernels of a backward pass take the same tiles, so that they compute the same scores."""

    block_m: int
    block_n: int
    warps: int
    stages: int
    depth: int = 256
    """The most channels that q @ k.T and dout @ v.T take at a time."""
    width: int = 256
    """The most channels of a gradient that one program sums."""
    pipelines_dkv: bool = True
    """Whether the kernel with two accumulators has the registers for `stages` too."""


class GemmTiles(NamedTuple):
    block_m: int
    block_n: int
    block_k_bytes: int
    warps: int
    stages: int


class TileTable(NamedTuple):
    attention: dict[str, tuple[Tiles, ...]]
    """The tiles for 16-bit inputs, by class of rows and then by width."""
    gradient: tuple[GradientTiles, ...]
    """The backward pass's tiles for 16-bit inputs, by width."""
    float32: Tiles = Tiles(32, 16, 8, 2)
    """The tiles for float32, whose GEMMs do not use tensor cores."""
    float32_gradient: GradientTiles = GradientTiles(16, 16, 8, 2, 16, 128)
    float32_indexer: Tiles = Tiles(16, 16, 8, 2)
    scores_per_warp: int = 1024
    """The most scores that a warp holds if options, dropout or small pages need registers too. Some get half."""
    gemms: tuple[GemmTiles, ...] = (
        GemmTiles(16, 16, 512, 2, 5),  # narrow, so that every multiprocessor has weights to read
        GemmTiles(64, 32, 256, 4, 4),
        GemmTiles(128, 128, 128, 8, 3),
    )
    """A GEMM kernel takes the first of these that holds all its tokens, or the last."""
    float32_linear: GemmTiles = GemmTiles(32, 32, 128, 4, 3)
    """The tiles for quantised weights beside float32 activations."""
    elements: int = 2048
    """The size of a tile in the kernels that only stream memory."""
    workspace: int = 1 << 26
    """The 4-byte words of scratch memory at which the sparse operators cut their queries into chunks."""


# fmt: off
T, G = Tiles, GradientTiles
_WIDE = (G(32, 32, 8, 2), G(32, 32, 8, 1, 64), G(32, 32, 8, 1, 64))
HOPPER = TileTable({
    "decode": (T(16, 128, 4, 3, 3), T(16, 64, 4, 3, 3), T(16, 32, 4, 3, 3), T(16, 64, 8, 3, 1), T(16, 16, 8, 3, 1)),
    "short": (T(64, 128, 4, 3), T(64, 64, 4, 3), T(64, 32, 4, 3), T(32, 32, 8, 3, 1), T(16, 16, 8, 3, 1)),
    "prefill": (T(128, 128, 8, 3, 1, True), T(128, 128, 8, 3, 1, True), T(128, 64, 8, 2, 1, True), T(64, 32, 8, 3, 1),
                T(16, 16, 8, 3, 1)),
}, (G(128, 64, 8, 2), G(128, 64, 8, 2, pipelines_dkv=False), *_WIDE), float32_gradient=G(16, 32, 8, 2, 16, 128))
AMPERE = TileTable({
    "decode": (T(16, 128, 4, 3), T(16, 64, 4, 3), T(16, 32, 4, 3), T(16, 32, 8, 3, 1), T(16, 16, 8, 2, 1)),
    "short": (T(64, 64, 4, 3), T(64, 64, 4, 3), T(32, 32, 4, 3), T(32, 32, 8, 3, 1), T(16, 16, 8, 2, 1)),
    "prefill": (T(128, 64, 4, 3), T(128, 64, 8, 3, 1), T(32, 32, 4, 3), T(32, 32, 8, 3, 1), T(16, 16, 8, 2, 1)),
}, (G(64, 32, 8, 2), G(32, 64, 8, 2), *_WIDE))
DEFAULT = TileTable({  # within the 99 KiB of shared memory that every supported GPU has
    "decode": (T(16, 64, 4, 3), T(16, 64, 4, 2), T(16, 32, 4, 2), T(16, 32, 8, 2, 1), T(16, 16, 8, 1, 1)),
    "short": (T(64, 64, 4, 3), T(64, 64, 4, 2), T(32, 32, 4, 2), T(16, 32, 8, 2, 1), T(16, 16, 8, 1, 1)),
    "prefill": (T(64, 64, 4, 3), T(64, 64, 4, 2), T(32, 32, 4, 2), T(16, 32, 8, 2, 1), T(16, 16, 8, 1, 1)),
}, (G(64, 32, 8, 2), G(32, 64, 8, 2), *_WIDE))
# fmt: on
INTERPRETER = TileTable(  # it pays by the operation, not by the element
    {
        "decode": (T(16, 128, 4, 1),) * 5,
        "short": (T(64, 128, 4, 1),) * 5,
        "prefill": (T(128, 128, 4, 1, tma=True),) * 5,
    },
    gradient=(G(128, 128, 4, 1),) * 5,
    float32=T(128, 128, 4, 1),
    float32_gradient=G(128, 128, 4, 1),
    float32_indexer=T(128, 128, 4, 1),
    scores_per_warp=1 << 13,
    gemms=(GemmTiles(32, 128, 512, 4, 1),),
    float32_linear=GemmTiles(32, 128, 512, 4, 1),
    elements=1 << 15,
)


def table_for(capability: tuple[int, int]) -> TileTable:
    return {(8, 0): AMPERE, (9, 0): HOPPER}.get(capability, DEFAULT)


def width_class(channels: int) -> int:
    """Return the column of a table for keys or values of this many channels."""
    return next(index for index, most in enumerate(WIDTHS) if channels <= most)


def stages_with_lookups(stages: int, lookups: int) -> int:
    """Return Triton's `num_stages`, which it divides among the keys and each table or list that leads to them."""
    return (stages - 1) * (lookups + 1) + 1


_Tiles = TypeVar("_Tiles", Tiles, GradientTiles)


def shrinking(tiles: _Tiles, least_n: int = LEAST_BLOCK) -> Iterator[_Tiles]:
    """Yield these tiles and then smaller ones, for options whose operands take more shared memory than is left."""
    while True:
        yield tiles
        if tiles.stages > 2:
            tiles = tiles._replace(stages=2)
        elif tiles.block_n > least_n:
            tiles = tiles._replace(block_n=tiles.block_n // 2)
        elif tiles.block_m > LEAST_BLOCK:
            tiles = tiles._replace(block_m=tiles.block_m // 2)
        elif tiles.stages > 1:
            tiles = tiles._replace(stages=1)
        else:
            return
