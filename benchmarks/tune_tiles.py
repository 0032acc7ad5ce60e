"""Tunes attention's tile table on this GPU, and prints it in the form of `attnkit/backends/triton/tiles.py`.

    python benchmarks/tune_tiles.py                       # every entry
    python benchmarks/tune_tiles.py prefill:128 decode:576
    python benchmarks/tune_tiles.py --trials trials.json  # saves each trial, and repeats none that is saved

From the present entry, it changes one field at a time and keeps what is faster and gives the same result.
A trial that hangs ends the process. With `--trials`, the next run goes on without those tiles.
"""

import argparse
import faulthandler
import json
import math
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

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
TRIAL_SECONDS = 90  # with the compiling
FIRST = ("prefill:576", "prefill:128", "decode:128", "decode:576")  # the entries of the workloads with targets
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


class Trials:
    """The seconds that each trial took, or None if it gave another result or never came back."""

    def __init__(self, file: Path | None) -> None:
        self._file, self._seconds = file, json.loads(file.read_text()) if file and file.exists() else {}

    def seconds(self, name: str, trial: Callable[[], float | None]) -> float:
        if name not in self._seconds:
            self._save(self._seconds | {name: None})  # which stays if the process dies
            # Python cannot interrupt a wait for the GPU.
            faulthandler.dump_traceback_later(TRIAL_SECONDS, exit=True, file=sys.__stderr__)
            try:
                self._seconds[name] = taken = trial()
            except KeyboardInterrupt:
                self._save(self._seconds)
                raise
            finally:
                faulthandler.cancel_dump_traceback_later()
            self._save(self._seconds)
            print(name, f"{taken * 1e6:.1f} µs" if taken else "GIVES ANOTHER RESULT", file=sys.stderr)
        return self._seconds[name] or math.inf

    def failed(self) -> list[str]:
        return [name for name, taken in self._seconds.items() if taken is None]

    def _save(self, seconds: dict[str, float | None]) -> None:
        if self._file:
            self._file.write_text(json.dumps(seconds, indent=2) + "\n")


def tune(row_class: str, width: int, trials: Trials, device: torch.device) -> None:
    """Leaves the best tiles in the table."""
    table, index = Gpu.of(device).tiles.attention, WIDTHS.index(width)
    best = present = table[row_class][index]

    def use(tiles: Tiles) -> None:
        table[row_class] = (*table[row_class][:index], tiles, *table[row_class][index + 1 :])
        _prepare.cache_clear()

    @cache  # only if a trial has to run
    def baseline() -> tuple[Callable[[], torch.Tensor], torch.Tensor]:
        use(present)
        run = workload(row_class, width, device)
        return run, run()

    def trial(tiles: Tiles) -> float | None:
        run, expected = baseline()
        use(tiles)
        return seconds(run) if torch.allclose(run(), expected, atol=2e-2, rtol=2e-2) else None

    def taken(tiles: Tiles) -> float:
        return trials.seconds(f"{row_class}:{width} T{tuple(tiles)}", partial(trial, tiles))

    try:
        if taken(present) == math.inf:  # there is nothing to compare with
            return
        for field in CHOICES:
            for tiles in neighbours(best, field, ROW_CLASSES[row_class]):
                best = tiles if taken(tiles) < taken(best) * LEAST_GAIN else best
    finally:
        use(best)


def main(entries: list[str], trials: Trials, device: torch.device) -> None:
    """Prints the table even if it is interrupted."""
    try:
        for entry in entries or dict.fromkeys([*FIRST, *(f"{c}:{w}" for c in ROW_CLASSES for w in WIDTHS)]):
            row_class, width = entry.split(":")
            tune(row_class, int(width), trials, device)
    finally:
        for row_class, row in Gpu.of(device).tiles.attention.items():
            print(f'"{row_class}": ({", ".join(f"T{tuple(tiles)}" for tiles in row)}),')
        for name in trials.failed():
            print(f"# left out, as it hung, failed or gave another result: {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("entries", nargs="*", metavar="CLASS:WIDTH")
    parser.add_argument("--trials", type=Path, metavar="FILE")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU")
    main(given.entries, Trials(given.trials), torch.device("cuda"))
