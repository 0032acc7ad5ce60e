"""The decode kernel's microkernels. Channels lie in the lanes, and keys and values are converted in registers.

    qk:  s[key, row] = scale * sum over lanes of (sum over chunks of k[key, chunk] * q[row, chunk])
    pv:  acc[row, chunk] = rescale[row] * acc[row, chunk] + sum over keys of p[key, row] * v[key, chunk]

`q` and `acc` are panels (see `cpu.panels`) whose lanes are in the order of `load_mixed`. Every loop prefetches.
"""

import itertools
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.panels import Matrix
from attnkit.backends.cpu.prefetch import Ahead, prefetch_along
from attnkit.backends.cpu.simd.lanes import lane_sums
from attnkit.backends.cpu.simd.memory import load, load_mixed, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, fma, isa
from attnkit.problem.view import Element
from attnkit.runtime.instructions import on_stack, pointer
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
    tile_rows: ClassVar[int] = 4
    tile_keys: ClassVar[int] = 8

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
        for height in each_case(rows, self.heights):
            keys = _keys_together(height)
            for first in (group * keys for group in counting(self.tile_keys // keys)):
                later = address + first * chunks * stride, keys * stride
                acc = self._over_channels(q, height, (tokens + first, base, offsets), chunks, later)
                _store_scores(scores + first * width, width, acc, scale)

    def _over_channels(self, q: Matrix, height: int, k: Tokens, chunks: int, ahead: Ahead) -> list[list[Vector]]:
        """Return, for each key and row, one register whose lanes add up to their dot product."""
        (queries, pitch), (tokens, base, offsets) = q, k
        keys = [pointer(tokens[key] + base, self.element) for key in range(_keys_together(height))]
        order = list(itertools.product(range(LANES // isa().register_lanes), range(len(keys)), range(height)))
        if height <= len(keys):  # then the queries stay in registers while the keys go by
            order.sort(key=lambda term: term[1])

        def add_chunk(chunk: int, acc: list[Vector]) -> list[Vector]:
            prefetch_along(ahead, chunk, range(len(keys)), self.element)
            offset, rows = offsets[chunk], queries + chunk * pitch
            key_parts = cache(lambda key: load_mixed(keys[key].plus_bytes(offset)).registers())
            row_parts = cache(lambda row: load(rows + row * LANES).registers())
            for part, key, row in order:
                acc[key * height + row] = fma(key_parts(key)[part], row_parts(row)[part], acc[key * height + row])
            return acc

        acc = loop(chunks, [filled(0.0, F32, isa().register_lanes)] * (len(keys) * height), add_chunk)
        return [acc[first : first + height] for first in range(0, len(acc), height)]

    @instruction
    def pv_chunks(self, rows: int, chunks_left: int) -> int:
        """Return how many chunks the next call of `pv` should take."""
        chunks = on_stack(Element.INT64, 1)
        chunks[0] = 1
        for height in each_case(rows, self.heights):
            with when(chunks_left, ">=", _chunks_together(height)):
                chunks[0] = _chunks_together(height)
        return chunks[0]

    @instruction
    def pv(
        self, acc: Matrix, rescale: Floats, p: Matrix, rows: int, v: Tokens, chunks: int, steps: int, ahead: Ahead
    ) -> None:
        """Rescale `acc` and add P V, over `steps` times `dot.key_step` keys. `ahead` moves for each such step."""
        for height in each_case(rows, self.heights):
            for breadth in each_case(chunks, sorted({_chunks_together(height), 1})):
                added = self._over_keys(p, height, v, breadth, steps, ahead)
                for (chunk, row), x in zip(itertools.product(range(breadth), range(height)), added, strict=True):
                    cell = acc[0] + (chunk * acc[1] + row * LANES)
                    store(cell, fma(load(cell), rescale[row], x))

    def _over_keys(self, p: Matrix, height: int, v: Tokens, breadth: int, steps: int, ahead: Ahead) -> list[Vector]:
        (probs, width), (tokens, base, offsets) = p, v
        starts = [pointer(base + offsets[chunk], self.element) for chunk in range(breadth)]
        depth, unroll, load_rows = self.dot.depth, self.dot.key_step // self.dot.depth, self.dot.row_loader()

        def add_keys(iteration: int, acc: list[Vector]) -> list[Vector]:
            for index in range(unroll):
                line, read_now = iteration * unroll + index, depth * breadth
                prefetch_along(ahead, iteration, range(index * read_now, (index + 1) * read_now), self.element)
                keys = [tokens[line * depth + key] for key in range(depth)]
                values = [load_rows(*(start.plus_bytes(key) for key in keys)) for start in starts]
                factors = [filled((probs + line * width)[row]) for row in range(height)]
                terms = zip(itertools.product(values, factors), acc, strict=True)
                acc = [self.dot.multiply_add(a, b, cell) for (a, b), cell in terms]
            return acc

        return loop(steps, [filled(0.0)] * (breadth * height), add_keys)


def _store_scores(scores: Floats, width: int, acc: list[list[Vector]], scale: float) -> None:
    height = len(acc[0])
    lanes = _lanes_per_key(height)
    together = isa().register_lanes // lanes
    for first in range(0, len(acc), together):
        group = acc[first : first + together]
        sums = lane_sums([key[min(row, height - 1)] for key in group for row in range(lanes)]) * scale
        for key in range(len(group)):
            (scores + (first + key) * width).write(sums.shuffled(range(key * lanes, key * lanes + height)).ir)


def _lanes_per_key(height: int) -> int:
    return 1 << (height - 1).bit_length()


def _accumulators() -> int:
    """Return about half the registers. A micro-tile of one row takes fewer still, as its keys and values need more."""
    return 16 if isa().registers > 16 else 8


def _keys_together(height: int) -> int:
    """Return how many keys fit, with a register for each key and row. The result divides `tile_keys`."""
    return min(_accumulators() // _lanes_per_key(height), _accumulators() // 2)


def _chunks_together(height: int) -> int:
    return min(_accumulators() * isa().register_lanes // (LANES * height) or 1, _accumulators() // 4)
