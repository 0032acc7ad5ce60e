"""The microkernels of `attention.quantised_decode`, for x86. Channels lie in the lanes, two registers to a *chunk*.

    qk:  sums[row, key // 2] = a register whose even or odd lanes add up to q[row] . k[key]
    pv:  acc[chunk, row] = rescale[row] * acc[chunk, row] + sum over keys of p[row, key] * v[key, chunk]

Either GEMM multiplies float32 or, at twice the rate, pairs of int16:

q    is two terms under one exponent, unit * (high + low / 2**15). `high` alone is exact for all but the smallest
     channels of a bfloat16 query, so only the few chunks whose `low` is not 0 are multiplied a second time.
P    is rounded to 15 bits of its largest magnitude in the key block.

`TransposingMicrokernels` has another Q K^T, with keys in the lanes, which `Float8PairMicrokernels` adapts to fp8.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product
from typing import Any

from llvmlite import ir

from attnkit.backends.cpu.isa.dot import Dot, in_register
from attnkit.backends.cpu.isa.micro_decode import Tokens
from attnkit.backends.cpu.panels import Matrix
from attnkit.backends.cpu.simd.convert import ROUNDER, from_float8_over_256, to_integers, truncated
from attnkit.backends.cpu.simd.lanes import first_lane, largest_lane, over_lanes, transposed
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import (
    LANES,
    Vector,
    filled,
    fma,
    isa,
    joined,
    larger_size,
    maximum,
    read,
    select,
    to_floats,
)
from attnkit.backends.cpu.streams import fetch_line
from attnkit.problem.view import GROUP_CHANNELS, Element
from attnkit.runtime.instructions import address_of, ceil_div, floor_div, on_stack, opaque, pointer
from attnkit.runtime.language import instruction
from attnkit.runtime.record import CACHE_LINE, Floats, Ints
from attnkit.runtime.values import F32, I8, I16, I32, I64, Int, call, counting, each_case, emit, loop, when

BLOCK_KEYS = 64
"""The keys in a key block, and so the floats from one row of S or P to the next."""
TILE_ROWS, TILE_KEYS = 5, 16
"""The most rows in a micro-tile, and the keys in one of Q K^T."""
_LARGEST_WORD, _LOW_UNIT = 2**15 - 1, 2.0**-15
_EXPONENT, _LEAST_NORMAL = 0x7F800000, 2.0**-126
_TWICE_FLOAT4 = [sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]
_SPECIAL_FLOAT8 = [0, 0x3B00, 0x3B80, 0x3BC0, 0x3C00, 0x3C20, 0x3C40, 0x3C60] + [0x7FC0] * 8
"""As bfloat16: the subnormals, which are multiples of 2**-9, and NaN."""
_HEIGHTS = range(1, TILE_ROWS + 1)
Keys = tuple[Tokens, Floats, Floats]
"""The keys of a micro-tile, their scales as [group][key], and room in which `qk` may keep a copy of them."""
_Ahead = tuple[Ints, int]
"""A list of cache lines, and how many of their bytes have been prefetched."""


@dataclass(frozen=True)
class QuantisedMicrokernels:
    element: Element
    words: Dot
    """The instruction that multiplies pairs of 16 bits."""
    integer_qk: bool

    @property
    def integer_pv(self) -> bool:
        return self.element is not Element.FLOAT8_E4M3FN  # which spans 18 bits

    @property
    def chunk(self) -> int:
        return 2 * isa().register_lanes

    @property
    def chunk_bytes(self) -> int:
        return self.chunk * self.element.size // self.element.per_item

    @property
    def grouped(self) -> bool:
        """Whether each `GROUP_CHANNELS` channels have a scale."""
        return self.element is Element.FLOAT4

    @property
    def key_unit(self) -> float:
        """What 1 stands for in the results of `qk`. Keys in groups are scaled there."""
        if self.grouped:  # `group_unit` is too small for int16, whose products would otherwise overflow
            return _scalar(2.0**16 if self.integer_qk else 1.0)
        return _scalar(self._unit(self.integer_qk))

    # Q K^T. A chunk of a query takes `chunk` floats: those themselves, or `high` and then `low`.

    @instruction
    def query_unit(self, largest: Vector) -> float:
        """Return the unit for a query with these magnitudes, or NaN if one is not finite."""
        if not self.integer_qk:
            return _scalar(1.0)
        largest = largest_lane(largest)
        power = (largest.bits_as(I32) & _EXPONENT).bits_as(F32)
        return first_lane(fma(largest, 0.0, maximum(power * 2.0**-14, filled(_LEAST_NORMAL))))

    @instruction
    def pack_query(self, target: Floats, channels: Floats, repeated: int, unit: float) -> Any:
        """Pack a chunk, with zeros for its first `repeated` channels. Return whether it has a low term."""
        x = read(channels, F32, self.chunk)
        x = select(_constant(I32, range(self.chunk)) < repeated, 0.0, x).shuffled(self._query_order())
        if not self.integer_qk:
            self._store_query(target, x)
            return 0
        x = x * (filled(1.0) / unit)
        high = x + ROUNDER - ROUNDER
        low = to_integers((x - high) * (1 / _LOW_UNIT), I16)
        target.write(joined([to_integers(high, I16), low]).ir)
        mask = emit().bitcast((low.equals(0) ^ 1).ir, ir.IntType(self.chunk))
        return Int(emit().zext(mask, I64))

    def _query_order(self) -> list[int]:
        return self._order(self.integer_qk)

    def _store_query(self, target: Floats, x: Vector) -> None:
        """Store a chunk of a query that is not multiplied as integers."""
        target.write(x.ir)

    @instruction
    def qk(self, sums: Floats, q: Matrix, rows: int, k: Keys, chunks: int, lines: Ints) -> None:
        """Fill `sums` for `TILE_KEYS` keys, and prefetch as many bytes from `lines`."""
        ((tokens, base, offsets), scales, _), lanes = k, isa().register_lanes
        for height in each_case(rows, _HEIGHTS):
            most = _accumulators() // (2 if self.grouped else 1)  # decoding and scaling groups takes many registers
            together = max(keys for keys in (2, 4, 8) if keys == 2 or keys * height <= most)
            for first in (tile * together for tile in counting(TILE_KEYS // together)):
                keys = [tokens[first + key] + base for key in range(together)]
                ahead = lines, first * chunks * self.chunk_bytes
                over = self._over_groups if self.integer_qk and self.grouped else self._over_channels
                acc = over(q, height, keys, offsets, chunks, scales + first, ahead)
                for key, row in product(range(0, together, 2), range(height)):
                    both = _fold(acc[key * height + row], acc[(key + 1) * height + row], 1)
                    cell = sums + (first + (row * TILE_KEYS + key)) * (lanes // 2)
                    cell.write((both if both.is_float else to_floats(both)).ir)

    def _over_channels(
        self, q: Matrix, height: int, keys: list[int], offsets: Ints, chunks: int, scales: Floats, ahead: _Ahead
    ) -> list[Vector]:
        """Return a register of sums for each key and row."""
        lanes, dot = isa().register_lanes, self.words if self.integer_qk else Dot()
        order = list(product(range(2 // dot.depth), range(height), range(len(keys))))
        if height <= 2:  # then the queries stay in registers while the keys go by
            order.sort(key=lambda term: term[2])

        def add_chunk(chunk: int, acc: list[Vector]) -> list[Vector]:
            _prefetch_along(ahead, chunk, len(keys) * self.chunk_bytes)
            offset, rows, group = offsets[chunk], q[0] + chunk * q[1], self._scales_of(scales, chunk)
            key_parts = cache(lambda key: self._key(keys[key] + offset, group + key))
            row_part = cache(lambda row, part: read(rows + (row * self.chunk + part * lanes), F32, lanes))
            for part, row, key in order:
                cell = key * height + row
                acc[cell] = dot.multiply_add(key_parts(key)[part], row_part(row, part), acc[cell])
            return acc

        return loop(chunks, [filled(0, I32 if self.integer_qk else F32, lanes)] * (len(keys) * height), add_chunk)

    def _over_groups(
        self, q: Matrix, height: int, keys: list[int], offsets: Ints, chunks: int, scales: Floats, ahead: _Ahead
    ) -> list[Vector]:
        """Sum each group's products as integers, and then scale them."""
        lanes, span = isa().register_lanes, GROUP_CHANNELS // self.chunk

        def add_group(group: int, acc: list[Vector]) -> list[Vector]:
            _prefetch_along(ahead, group, len(keys) * span * self.chunk_bytes)
            rows, starts = q[0] + group * span * q[1], [offsets[group * span + at] for at in range(span)]
            for key, address in enumerate(keys):
                words = [self._words(address + start) for start in starts]
                scale = filled(scales[group * BLOCK_KEYS + key], F32, lanes)
                for row in range(height):
                    queries = [read(rows + (at * q[1] + row * self.chunk), I32, lanes) for at in range(span)]
                    cell, products = key * height + row, to_floats(self._products(words, queries))
                    acc[cell] = in_register(fma(products, scale, acc[cell]))
            return acc

        return loop(floor_div(chunks, span), [filled(0.0, F32, lanes)] * (len(keys) * height), add_group)

    def _scales_of(self, scales: Floats, chunk: int) -> Floats:
        return scales + floor_div(chunk * self.chunk, GROUP_CHANNELS) * BLOCK_KEYS

    def _key(self, address: int, scale: Floats) -> list[Vector]:
        if self.integer_qk:
            return [self._words(address)]
        return [part * scale[0] if self.grouped else part for part in self._floats(address)]

    def _products(self, a: list[Vector], b: list[Vector]) -> Vector:
        total = a[0].like(0)
        for pair in zip(a, b, strict=True):
            total = self.words.multiply_add(*pair, total)
        return total

    @instruction
    def add_low_term(self, sums: Floats, query: Floats, k: Keys, chunk: int) -> None:
        """Add to a row of `sums` the products of one chunk's low term."""
        ((tokens, base, offsets), scales, _), lanes = k, isa().register_lanes
        low, offset, group = read(query + lanes, I32, lanes), base + offsets[chunk], self._scales_of(scales, chunk)
        for key in range(0, TILE_KEYS if self.integer_qk else 0, 2):
            even, odd = (self._products([self._words(tokens[at] + offset)], [low]) for at in (key, key + 1))
            both, cell = to_floats(_fold(even, odd, 1)), sums + key * lanes // 2
            if self.grouped:
                both = both * both.like(read(group + key, F32, 2))
            cell.write(fma(both, _LOW_UNIT, read(cell, F32, lanes)).ir)

    @instruction
    def scores(self, sums: Floats) -> Vector:
        """Add up a row of `sums`, into a lane for each key."""
        lanes = isa().register_lanes
        parts, run = [read(sums + key * lanes, F32, lanes) for key in range(TILE_KEYS // 2)], 2
        while run < lanes:
            parts, run = [_fold(*pair, run) for pair in zip(parts[::2], parts[1::2], strict=True)], 2 * run
        return joined(parts)

    @property
    def group_unit(self) -> float:
        """What the scales that `qk` takes must be multiplied by."""
        return _scalar(self._unit(False))

    # P V

    @property
    def largest_value(self) -> float:
        return _scalar({Element.INT4: 8.0, Element.FLOAT4: 6.0}.get(self.element, 128.0))

    @instruction
    def pack_probs(self, target: Floats, probs: Floats, scales: Floats) -> float:
        """Pack a row of P times the values' scales, and return its factor for `pv`."""
        scaled = [load(probs + key) * load(scales + key) for key in range(0, BLOCK_KEYS, LANES)]
        if not self.integer_pv:
            target.write(joined(scaled).ir)
            return _scalar(1.0)
        largest = largest_lane(reduce(larger_size, scaled, filled(_LEAST_NORMAL)))
        # The largest becomes 2**15 - 1 in two steps, as any normal number divides the first without overflow.
        fractions = joined(scaled) * (filled(_LARGEST_WORD * 2.0**-13) / largest)
        target.write(fma(fractions, 2.0**13, ROUNDER).bits_as(I32).converted("trunc", I16).ir)
        return first_lane(largest)

    @instruction
    def add_value(self, acc: Floats, address: int, weight: float) -> None:
        """Add a chunk of one value to a row of `acc`, with a weight that is not rounded."""
        lanes = isa().register_lanes
        for part, pairs in enumerate(self._word_pairs(address, address) if self.integer_pv else ()):
            value = to_floats(self._products([pairs], [pairs.like(1)])) * self._unit(True)
            (acc + part * lanes).write(fma(value, weight, read(acc + part * lanes, F32, lanes)).ir)

    @instruction
    def pv_chunks(self, rows: int, chunks_left: int) -> int:
        """Return how many chunks the next call of `pv` should take."""
        chunks = on_stack(Element.INT64, 1)
        chunks[0] = 1
        for height in each_case(rows, _HEIGHTS):
            with when(chunks_left, ">=", self._chunks_together(height)):
                chunks[0] = self._chunks_together(height)
        return chunks[0]

    def _chunks_together(self, height: int) -> int:
        return min(_accumulators() // (2 * height), GROUP_CHANNELS // self.chunk if self.grouped else 2)

    @instruction
    def pv(
        self,
        acc: Matrix,
        rescale: Floats,
        p: tuple[Floats, Floats],
        rows: int,
        v: Tokens,
        chunks: int,
        keys: int,
        lines: Ints,
    ) -> None:
        """Rescale `acc` and add P V, and prefetch as many bytes from `lines`. `p` has the rows and their factors."""
        (probs, factors), lanes = p, isa().register_lanes
        unit = self._unit(self.integer_pv) / (_LARGEST_WORD if self.integer_pv else 1)
        for height in each_case(rows, _HEIGHTS):
            for breadth in each_case(chunks, sorted({self._chunks_together(height), 1})):
                added = self._over_keys(probs, height, v, breadth, keys, lines)
                for (chunk, row, part), x in zip(product(range(breadth), range(height), range(2)), added, strict=True):
                    cell = acc[0] + (chunk * acc[1] + (row * self.chunk + part * lanes))
                    kept = read(cell, F32, lanes) * rescale[row]
                    cell.write(
                        (fma(to_floats(x) * unit, factors[row], kept) if self.integer_pv else fma(x, unit, kept)).ir
                    )

    def _over_keys(self, probs: Floats, height: int, v: Tokens, breadth: int, keys: int, lines: Ints) -> list[Vector]:
        (tokens, base, offsets), lanes = v, isa().register_lanes
        tokens, probs = (pointer(opaque(address_of(x)), x.item) for x in (tokens, probs))  # so each has a register
        starts = [base + offsets[chunk] for chunk in range(breadth)]
        dot, decoder = (self.words, self._word_pairs) if self.integer_pv else (Dot(), self._floats)
        unroll = max(CACHE_LINE // (breadth * self.chunk_bytes), 4)
        columns, line_count = unroll // dot.depth, unroll * breadth * self.chunk_bytes // CACHE_LINE

        def add_keys(iteration: int, acc: list[Vector]) -> list[Vector]:
            for line in range(line_count):
                fetch_line(lines[iteration * line_count + line])
            for column in (iteration * columns + index for index in range(columns)):
                addresses = [tokens[column * dot.depth + key] for key in range(dot.depth)]
                for chunk, start in enumerate(starts):
                    values = decoder(*(address + start for address in addresses))
                    for row in range(height):
                        p = filled((probs + column)[row * BLOCK_KEYS], F32, lanes)
                        for cell, part in enumerate(values, 2 * (chunk * height + row)):
                            acc[cell] = dot.multiply_add(part, p, acc[cell])
            return acc

        zero = filled(0, I32 if self.integer_pv else F32, lanes)
        return loop(ceil_div(keys, unroll), [zero] * (breadth * height * 2), add_keys)

    @instruction
    def unpack_acc(self, channels: Floats, chunk: Floats) -> None:
        """Store a chunk of `acc` with its channels in their own order."""
        order = self._order(self.integer_pv)
        if self.integer_pv and self.element is Element.INT8:
            order = [*_interleaved(self.chunk, 8, 0)[::2], *_interleaved(self.chunk, 8, 1)[::2]]
        channels.write(read(chunk, F32, self.chunk).shuffled(map(order.index, range(self.chunk))).ir)

    # Decoding a chunk. Four-bit values are broadcast, and each copy shifts another of its nibbles to the top.

    def _order(self, integer: bool) -> list[int]:
        """Return the channel in each lane."""
        if self.element.per_item == 1:
            return list(range(self.chunk))
        per_word, width = (4, self.chunk) if integer else (8, self.chunk // 2)
        words = width // per_word
        return [
            first + lane % words * per_word + lane // words
            for first in range(0, self.chunk, width)
            for lane in range(width)
        ]

    def _unit(self, integer: bool) -> float:
        """Return what 1 stands for in decoded values."""
        return {Element.FLOAT8_E4M3FN: 256.0, Element.FLOAT4: 0.5 if integer else 2.0**-25}.get(self.element, 1.0)

    def _floats(self, address: int) -> list[Vector]:
        source, lanes = pointer(address, Element.INT8), isa().register_lanes
        if self.element is Element.FLOAT8_E4M3FN:
            return from_float8_over_256(read(source, I8, self.chunk)).registers()
        if self.element is Element.INT8:
            return [to_floats(read(source + first, I8, lanes).converted("sext", I32)) for first in (0, lanes)]
        words = lanes // 8
        shifts = _constant(I32, [28 - lane // words * 4 for lane in range(lanes)])
        on_top = [shifts.like(read(source + first, I32, words)) << shifts for first in (0, lanes // 2)]
        if self.element is Element.INT4:
            return [to_floats(_shifted_down(x, 28)) for x in on_top]
        return [to_floats(_look_up(_TWICE_FLOAT4, (x >> 4) & 0x0F000000)) for x in on_top]

    def _words(self, address: int) -> Vector:
        source, lanes = pointer(address, Element.INT8), isa().register_lanes
        if self.element is Element.INT8:
            return read(source, I8, self.chunk).converted("sext", I16).bits_as(I32, lanes)
        on_top = _nibbles_on_top(read(source, I32, lanes // 4), range(4))
        if self.element is Element.INT4:
            return _shifted_down(on_top, 12).bits_as(I32, lanes)
        return _look_up(_TWICE_FLOAT4, ((on_top >> 4) & 0x0F00).bits_as(I32, lanes))

    def _word_pairs(self, first: int, second: int) -> list[Vector]:
        """Return two registers, in which a lane holds one channel of both keys."""
        lanes, count = isa().register_lanes, self.chunk // 4
        if self.element is Element.INT8:
            a, b = (self._words(address).bits_as(I16, self.chunk) for address in (first, second))
            return [a.shuffled(_interleaved(self.chunk, 8, half), b).bits_as(I32, lanes) for half in range(2)]
        a, b = (read(pointer(address, Element.INT8), I16, count) for address in (first, second))
        pairs = a.shuffled((lane // 2 + lane % 2 * count for lane in range(2 * count)), b).bits_as(I32, count)
        if self.element is Element.INT4:
            upper = _nibbles_on_top(pairs, range(2, 4))
            halves = [_shifted_down(upper << 8, 12), _shifted_down(upper, 12)]
        else:
            places = _constant(I32, [0] * count + [4] * count)
            both = _look_up(_TWICE_FLOAT4, (places.like(pairs) >> places) & 0x0F0F0F0F).bits_as(I16, self.chunk)
            halves = [_shifted_down(both << 8, 8), _shifted_down(both, 8)]
        return [half.bits_as(I32, lanes) for half in halves]


class TransposingMicrokernels(QuantisedMicrokernels):
    """A Q K^T of pairs, with a key in each lane, for registers of 16 lanes, whose sums across lanes cost the most.

    Keys are transposed before they are decoded, while they are small, and all the rows share that work. A chunk is a
    group, and its scales lie in the lanes too. A row of `sums` is one vector, which is complete.
    """

    @property
    def key_unit(self) -> float:
        return _scalar(self._unit(True) / self._unit(False))

    @property
    def _bits(self) -> int:
        return 8 * self.element.size // self.element.per_item

    def _query_order(self) -> list[int]:
        per_half = 16 // self._bits
        firsts = range(0, self.chunk, 2 * per_half)
        return [first + place + half for first in firsts for place in range(per_half) for half in (0, per_half)]

    @instruction
    def qk(self, sums: Floats, q: Matrix, rows: int, k: Keys, chunks: int, lines: Ints) -> None:
        for height in each_case(rows, _HEIGHTS):
            for row, x in enumerate(self._over_chunks(q, height, k, chunks, lines)):
                store(sums + row * TILE_KEYS * LANES // 2, x)

    def _over_chunks(self, q: Matrix, height: int, k: Keys, chunks: int, lines: Ints) -> list[Vector]:
        ((tokens, base, offsets), scales, kept), width = k, self.chunk_bytes // 4

        def add_chunk(chunk: int, acc: list[Vector]) -> list[Vector]:
            _prefetch_along((lines, 0), chunk, TILE_KEYS * self.chunk_bytes)
            start, addresses = (
                pointer(base + offsets[chunk], Element.INT8),
                pointer(opaque(address_of(tokens)), tokens.item),
            )
            keys = [read(start + addresses[key], I32, width) for key in range(TILE_KEYS)]
            columns = transposed([joined(keys[first::width]) for first in range(width)])
            for index, column in enumerate(columns if self.integer_qk else ()):
                (kept + (chunk * width + index) * LANES).write(column.ir)
            rows = [q[0] + (chunk * q[1] + row * self.chunk) for row in range(height)]
            return [
                self._scaled(*terms, scales, chunk) for terms in zip(self._chunk_sums(columns, rows), acc, strict=True)
            ]

        return loop(chunks, [filled(0.0)] * height, add_chunk)

    @instruction
    def add_low_term(self, sums: Floats, query: Floats, k: Keys, chunk: int) -> None:
        """Multiply only the pairs of channels that have a low term: most often, one."""
        if not self.integer_qk:
            return
        (_, scales, kept), places = k, 16 // self._bits
        low, columns = query + LANES, kept + chunk * self.chunk_bytes // 4 * LANES

        def add_pair(pair: int, acc: list[Vector]) -> list[Vector]:
            column = pair // places
            values = self._decoded(read(columns + column * LANES, I32), pair - column * places)
            return [self.words.multiply_add(values, filled(low[pair]), acc[0])]

        (products,) = over_lanes(read(low, I32).equals(0) ^ 1, [filled(0, I32)], add_pair)
        store(sums, self._scaled(to_floats(products) * _LOW_UNIT, load(sums), scales, chunk))

    @instruction
    def scores(self, sums: Floats) -> Vector:
        return load(sums)

    def _chunk_sums(self, columns: list[Vector], rows: list[Floats]) -> list[Vector]:
        """Return each row's products with a chunk. The sum of more chunks could overflow."""
        acc = [[filled(0, I32 if self.integer_qk else F32)] * 2 for _ in rows]  # two chains, to hide the latency
        for pair, (column, place) in enumerate(product(columns, range(16 // self._bits))):
            values = self._decoded(column, place)
            for own, row in zip(acc, rows, strict=True):
                own[pair % 2] = self.words.multiply_add(values, filled(row[pair]), own[pair % 2])
        return [to_floats(even + odd) if self.integer_qk else even + odd for even, odd in acc]

    def _scaled(self, products: Vector, acc: Vector, scales: Floats, chunk: int) -> Vector:
        return fma(products, load(self._scales_of(scales, chunk)), acc) if self.grouped else acc + products

    def _decoded(self, column: Vector, place: int) -> Vector:
        """Return as int16 the value in this place of each 16 bits."""
        words, bits = column.bits_as(I16, 2 * LANES), self._bits
        if self.element is Element.FLOAT4:
            return _look_up_words(_TWICE_FLOAT4, words >> place * bits).bits_as(I32, LANES)
        return _shifted_down(words << place * -bits + (16 - bits), 16 - bits).bits_as(I32, LANES)


class Float8PairMicrokernels(TransposingMicrokernels):
    """Q K^T multiplies fp8 as pairs of bfloat16, which hold both exactly. P V stays in float32, as P would not fit."""

    def _store_query(self, target: Floats, x: Vector) -> None:
        target.write(joined([truncated(part) for part in x.registers()]).ir)

    def _decoded(self, column: Vector, place: int) -> Vector:
        """Return it as bfloat16. Plus 1, NaN wraps round to lie beside the subnormals, and those are looked up."""
        words = column.bits_as(I16, 2 * LANES)
        in_low_byte, in_high_byte = (words >> 8, words) if place else (words, words << 8)
        following = (in_low_byte + 1) & 0x7F
        normal = (following << 4) + (((127 - 7) << 7) - (1 << 4))
        size = select(following < 9, _look_up_words(_SPECIAL_FLOAT8, in_low_byte), normal)
        return (size | (in_high_byte & -0x8000)).bits_as(I32, LANES)


def _nibbles_on_top(words: Vector, nibbles: range) -> Vector:
    """Return a register of int16 that has copies of `words`, each with another of these nibbles in its top bits."""
    shifts = _constant(I32, [12 - 4 * nibble for nibble in nibbles for _ in range(words.lanes)])
    return (shifts.like(words) << shifts).bits_as(I16, 2 * shifts.lanes)


def _prefetch_along(ahead: _Ahead, iteration: int, size: int) -> None:
    """Prefetch `size` bytes in each iteration of a loop. Bursts between the loops would stall."""
    lines, position = ahead
    due = lines + floor_div(position + iteration * size, CACHE_LINE)
    for line in range(-(-size // CACHE_LINE)):
        fetch_line(due[line])


def _accumulators() -> int:
    return isa().registers * 5 // 8


def _scalar(number: float) -> float:
    return first_lane(filled(number))


def _constant(lane: ir.Type, numbers: Sequence[int]) -> Vector:
    return Vector(ir.VectorType(lane, len(numbers))(list(numbers)))


def _shifted_down(x: Vector, bits: int) -> Vector:
    return Vector(emit().ashr(x.ir, x.like(bits).ir))


def _interleaved(lanes: int, span: int, half: int, run: int = 1) -> list[int]:
    """Return the shuffle that takes one half of each `span` lanes, in runs from two vectors by turns."""
    starts = (first + half * span // 2 + at for first in range(0, lanes, span) for at in range(0, span // 2, run))
    return [start + other + lane for start in starts for other in (0, lanes) for lane in range(run)]


def _fold(a: Vector, b: Vector, run: int) -> Vector:
    """Merge the partial sums of `run` keys with those of the next. Up to four, no lane leaves its 128 bits."""
    low, high = (a.shuffled(_interleaved(a.lanes, max(2 * run, 4), half, run), b) for half in range(2))
    return low + high


def _selected(table: list[int], picks: Vector) -> Vector:
    return reduce(lambda x, at: select(picks.equals(at), table[at], x), range(len(table)), picks)


def _look_up(table: list[int], indices: Vector) -> Vector:
    """Replace each byte, from 0 to 15, by its entry in the table."""
    count = 4 * indices.lanes
    picks = indices.bits_as(I8, count)
    if isa().emulated:
        found = _selected(table, picks)
    else:
        name = {32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}[count]
        found = Vector(call(name, picks.ir.type, picks.like(_constant(I8, table)).ir, picks.ir))
    return found.bits_as(I32, indices.lanes)


def _look_up_words(table: list[int], words: Vector) -> Vector:
    """Replace each int16 by the table's entry for its lowest nibble."""
    if isa().emulated:
        return _selected(table, words & 15)
    return Vector(call("llvm.x86.avx512.permvar.hi.512", words.ir.type, words.like(_constant(I16, table)).ir, words.ir))
