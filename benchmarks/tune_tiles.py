"""Tunes attention's tile table on this GPU, and prints it in the form of `attnkit/backends/triton/tiles.py`.

    python benchmarks/tune_tiles.py                       # every entry
    python benchmarks/tune_tiles.py prefill:128 decode:576

From the present entry, it changes one field at a time and keeps what is faster and gives the same result.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch

import attnkit
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.tiles import ROW_CLASSES, WIDTHS, Tiles
from attnkit.bench.gpu import seconds
from attnkit.ops.flash_attn import _prepare
from attnkit.samples import ShuffledPages, int32

CHOICES = {
    "block_n": (32, 64, 128),
    "block_m": (16, 32, 64, 128),
    "warps": (4, 8),
    "stages": (2, 3, 4),
    "tma": (False, True),
    "fill": (1, 2, 3, 4, 6),
}
LEAST_GAIN = 0.99
SIZES = {"decode": (32, 1, 4096), "short": (32, 4, 4096), "prefill": (2, 4096, 4096)}  # sequences, queries, keys


def workload(row_class: str, width: int, device: torch.device) -> Callable[[], torch.Tensor]:
    """Causal, in bfloat16. A width of 576 is MLA, and all but prefill is paged."""
    (batch, queries, keys), latent = SIZES[row_class], width == 576
    heads, kv_heads = (16, 1) if latent else (64, 8)
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    shape, options = (batch, keys), {}
    if row_class != "prefill":
        pages = ShuffledPages.allocate([keys] * batch, 128)
        shape = pages.total, pages.size
        options = {"block_table": pages.table.to(device), "seqused_kv": int32([keys] * batch).to(device)}
    q, k = normal(batch, queries, heads, width), normal(*shape, kv_heads, width)
    return partial(attnkit.flash_attn, q, k, k[..., :512] if latent else normal(k.shape), mask_mode="causal", **options)


def neighbours(tiles: Tiles, field: str, most_rows: float) -> Iterator[Tiles]:
    changed = (tiles._replace(**{field: value}) for value in CHOICES[field])
    return (other for other in changed if other != tiles and other.block_m <= most_rows)


def tune(row_class: str, width: int, device: torch.device) -> None:
    """Leaves the best tiles in the table."""
    table, index, run = Gpu.of(device).tiles.attention, WIDTHS.index(width), workload(row_class, width, device)

    def use(tiles: Tiles) -> None:
        table[row_class] = (*table[row_class][:index], tiles, *table[row_class][index + 1 :])
        _prepare.cache_clear()

    best, expected, least = table[row_class][index], run(), seconds(run)
    for field in CHOICES:
        for tiles in neighbours(best, field, ROW_CLASSES[row_class]):
            use(tiles)
            torch.testing.assert_close(run(), expected, atol=2e-2, rtol=2e-2, msg=f"{tiles} gives another result")
            if (taken := seconds(run)) < least * LEAST_GAIN:
                best, least = tiles, taken
            print(f"{row_class}:{width} {tiles} {taken * 1e6:.1f} µs", file=sys.stderr)
    use(best)


def main(entries: list[str], device: torch.device) -> None:
    for row_class, width in [entry.split(":") for entry in entries] or [(c, w) for c in ROW_CLASSES for w in WIDTHS]:
        tune(row_class, int(width), device)
    for row_class, row in Gpu.of(device).tiles.attention.items():
        print(f'"{row_class}": ({", ".join(f"T{tuple(tiles)}" for tiles in row)}),')


if __name__ == "__main__":
    main(sys.argv[1:], torch.device("cuda"))
