"""The decode kernel's microkernels. Channels lie in the lanes, and keys and values are converted in registers.

    qk:  s[key, row] = scale * sum over lanes of (sum over chunks of k[key, chunk] * q[row, chunk])
    pv:  acc[row, chunk] = rescale[row] * acc[row, chunk] + sum over keys of p[key, row] * v[key, chunk]

`q` and `acc` are panels (see `cpu.panels`) whose lanes are in the order of `load_mixed`. Every loop prefetches,
from a list (see `cpu.streams`).
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.panels import Matrix
from attnkit.backends.cpu.prefetch import Ahead
from attnkit.backends.cpu.simd.lanes import lane_sums
from attnkit.backends.cpu.simd.memory import load, load_mixed, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa, read
from attnkit.backends.cpu.streams import prefetch_listed
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, floats_at, on_stack, opaque, pointer
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats, Ints
from attnkit.runtime.values import F32, counting, each_case, loop, when

Tokens = tuple[Ints, int, Ints]
"""(tokens, base, offsets): chunk c of key or value j is at the address `tokens[j] + base + offsets[c]`."""


@dataclass(frozen=True)
class DecodeMicrokernels:
    dot: Dot
    element: Element
    """What keys and values are read as."""
    tile_keys: ClassVar[int] = 8

    @property
    def tile_rows(self) -> int:
        """The most rows in a micro-tile. Each micro-tile converts its keys or values anew."""
        return 6 if _accumulators() >= 6 * _parts() else 4

    @property
    def heights(self) -> range:
        return range(self.tile_rows, 0, -1)

    @instruction
    def pack_query(self, chunk: Floats, pitch: int, row: int) -> None:
        """Rearrange one row of a chunk of `q` in place, if `qk` needs that. Rows come in order, and are at most 64."""

    @instruction
    def qk(self, s: Matrix, q: Matrix, row: int, rows: int, k: Tokens, chunks: int, scale: float, ahead: Ahead) -> None:
        """Compute the scores of `tile_keys` keys for `rows` rows from `row` on. `ahead` moves for each chunk read."""
        (scores, width), (tokens, base, offsets), (address, stride) = s, k, ahead
        q = q[0] + row * LANES, q[1]
        sums = on_stack(Element.FLOAT32, self.tile_keys * self.tile_rows * isa().register_lanes)
        for height in each_case(rows, self.heights):
            keys, lanes = keys_together(height), isa().register_lanes
            for first in (group * keys for group in counting(self.tile_keys // keys)):
                later = address + first * chunks * stride, keys * stride
                acc = self._over_channels(q, height, (tokens + first, base, offsets), chunks, later)
                for cell, x in enumerate(acc):
                    (sums + (first * height + cell) * lanes).write(x.ir)
            # Summed across lanes after each group of keys, they would hold up the next one.
            cells = [[sums + (key * height + row) * lanes for row in range(height)] for key in range(self.tile_keys)]
            _store_scores(scores, width, cells, scale)

    def _over_channels(self, q: Matrix, height: int, k: Tokens, chunks: int, ahead: Ahead) -> list[Vector]:
        """Return, for each key and row, one register whose lanes add up to their dot product."""
        tokens, base, offsets = k
        keys = [pointer(tokens[key] + base, self.element) for key in range(keys_together(height))]
        cells, next_chunk = len(keys) * height, _walk(*q)
        chains = _parts() if cells * _parts() <= _accumulators() else 1  # so that few sums still hide the latency

        def add_chunk(chunk: int, acc: list[Vector]) -> list[Vector]:
            prefetch_listed(ahead, chunk, range(len(keys)), self.element)
            offset, rows = offsets[chunk], next_chunk()
            for first, part in itertools.product(range(0, len(keys), 2), range(_parts())):
                if part and _is_crowded(cells + 2):
                    offset = opaque(offset)
                elif first and _is_crowded(cells + height * _parts()):
                    rows = _anew(rows)
                pair = {key: load_mixed(keys[key].plus_bytes(offset)).registers()[part] for key in (first, first + 1)}
                for row in range(height):
                    query = load(rows + row * LANES).registers()[part]
                    for key, x in pair.items():
                        at = part % chains * cells + key * height + row
                        acc[at] = fma(x, query, acc[at])
            return acc

        acc = loop(chunks, [filled(0.0, F32, isa().register_lanes)] * (chains * cells), add_chunk)
        return [sum(acc[cell + cells :: cells], acc[cell]) for cell in range(cells)]

    @instruction
    def pv_chunks(self, rows: int, chunks_left: int) -> int:
        """Return how many chunks the next call of `pv` should take."""
        chunks = on_stack(Element.INT64, 1)
        chunks[0] = 1
        for height in each_case(rows, self.heights):
            for breadth in _breadths(height)[1:]:
                with when(chunks_left, ">=", breadth):
                    chunks[0] = breadth
        return chunks[0]

    @instruction
    def pv(
        self, acc: Matrix, rescale: Floats, p: Matrix, rows: int, v: Tokens, chunks: int, steps: int, ahead: Ahead
    ) -> None:
        """Rescale `acc` and add P V, over `steps` times `dot.key_step` keys. `ahead` moves for each such step."""
        for height in each_case(rows, self.heights):
            for breadth in each_case(chunks, _breadths(height)):
                added = self._over_keys(p, height, v, breadth, steps, ahead)
                for (chunk, row), x in zip(itertools.product(range(breadth), range(height)), added, strict=True):
                    cell = acc[0] + (chunk * acc[1] + row * LANES)
                    store(cell, fma(load(cell), rescale[row], x))

    def _over_keys(self, p: Matrix, height: int, v: Tokens, breadth: int, steps: int, ahead: Ahead) -> list[Vector]:
        (tokens, base, offsets), next_line = v, _walk(*p)
        starts = [pointer(base + offsets[chunk], self.element) for chunk in range(breadth)]
        depth, unroll, load_rows = self.dot.depth, self.dot.key_step // self.dot.depth, self.dot.row_loader()

        def add_keys(iteration: int, acc: list[Vector]) -> list[Vector]:
            for index in range(unroll):
                line, read_now = iteration * unroll + index, depth * breadth
                prefetch_listed(ahead, iteration, range(index * read_now, (index + 1) * read_now), self.element)
                keys = [tokens[line * depth + key] for key in range(depth)]
                factors = next_line()
                for chunk, start in enumerate(starts):
                    if chunk and _is_crowded((breadth * _parts() + 1) * height):
                        factors = _anew(factors)
                    value = load_rows(*(start.plus_bytes(key) for key in keys))
                    for row, at in enumerate(range(chunk * height, (chunk + 1) * height)):
                        acc[at] = self.dot.multiply_add(value, self.dot.broadcast(factors + row), acc[at])
            return acc

        return loop(steps, [filled(0.0)] * (breadth * height), add_keys)


def _walk(start: Floats, step: int) -> Callable[[], Floats]:
    """Return a function that gives `start`, and then each `step` further. LLVM would multiply in every iteration."""
    cursor = on_stack(Element.INT64, 1)
    cursor[0] = address_of(start)

    def advance() -> Floats:
        at = cursor[0]
        cursor[0] = opaque(at + step * Element.FLOAT32.size)
        return floats_at(at)

    return advance


def _anew(source: Floats) -> Floats:
    """Return the same address, from which LLVM must load again rather than keep what it has in registers."""
    return floats_at(opaque(address_of(source)))


def _store_scores(scores: Floats, width: int, acc: list[list[Floats]], scale: float) -> None:
    """Sum the lanes of each key's registers. Rows go in runs of 4, 2 and 1, each of which is one store."""
    row = 0
    for run in (run for run in (4, 2, 1) if len(acc[0]) & run):
        together = isa().register_lanes // run
        for first in range(0, len(acc), together):
            keys = acc[first : first + together]
            sums = (
                lane_sums([read(cell, F32, isa().register_lanes) for key in keys for cell in key[row : row + run]])
                * scale
            )
            for key in range(len(keys)):
                (scores + ((first + key) * width + row)).write(sums.shuffled(range(key * run, (key + 1) * run)).ir)
        row += run


def _parts() -> int:
    """Return the registers that a chunk takes."""
    return LANES // isa().register_lanes


def _accumulators() -> int:
    return isa().registers * 3 // 4


def _is_crowded(kept: int) -> bool:
    """Return whether keeping so many sums and operands in registers would leave too few to convert the others."""
    return kept + 4 > isa().registers


def keys_together(height: int) -> int:
    """Return how many keys fit, with a register for each key and row. The result divides `tile_keys`."""
    if height <= 2 and isa().registers > 16:
        return 8
    return 4 if 4 * height <= _accumulators() else 2


def _breadths(height: int) -> list[int]:
    """Return the numbers of chunks that a micro-tile of P V may have."""
    return [chunks for chunks in (1, 2, 4) if chunks == 1 or chunks * _parts() * height <= _accumulators()]
