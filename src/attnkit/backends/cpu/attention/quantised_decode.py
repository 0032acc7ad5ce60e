"""The decode kernel for quantised caches, where arithmetic is the limit rather than memory.

    for each key block:
        S = (scale * Q K^T + k_offset * sum of Q) * k_scale, for each KV head      then the mask
        P, rescale, row_max, row_sum = the online softmax of S
        acc = rescale * acc + (P * v_scale) V, for each KV head

Unlike `decode`, it holds S and P as [row][key], with keys in the lanes. So scales multiply them as they lie in memory,
no lane idles however few the rows, and neighbouring probabilities make the pairs that integer GEMMs take. Score options
need [key][row], so calls that have them go to `decode`, as do the others that `microkernels_for` turns down.

Integer GEMMs round P * v_scale against its largest in the key block. That key normally sets the size of the result too,
but not if its value is 0. A row whose result turns out too small for that rounding is done again in float32.

The packed queries are in `work.k`, and `acc` is in `work.v` until the end, both as [chunk][row][channel]. Once the
queries are packed, `work.q` is room for the microkernels.
"""

from functools import reduce
from operator import add

from attnkit.backends.cpu.attention import operands
from attnkit.backends.cpu.attention.key_scales import read_scales
from attnkit.backends.cpu.attention.records import (
    MOST_HEAVY_KEYS,
    AttentionArgs,
    AttentionWorkspace,
)
from attnkit.backends.cpu.attention.softmax import HIDDEN, PartialResult, merge_statistics, reset
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.isa.micro_quantised import BLOCK_KEYS, TILE_KEYS, TILE_ROWS, QuantisedMicrokernels
from attnkit.backends.cpu.panels import pitch_of
from attnkit.backends.cpu.planner.blocks import even_share, row_count
from attnkit.backends.cpu.planner.records import RowBlock
from attnkit.backends.cpu.prefetch import forget
from attnkit.backends.cpu.simd.lanes import first_lanes, lane_maximum, lane_sum
from attnkit.backends.cpu.simd.memory import keep_lanes, load, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, isa, larger_size, maximum, splat
from attnkit.backends.cpu.streams import Streams, fetch_line, fetch_listed, interleave
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.view import GROUP_CHANNELS, Element, Varies
from attnkit.runtime.instructions import ceil_div, round_up
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import CACHE_LINE, Floats, Ints
from attnkit.runtime.strided import Strided, channel_offset

_STREAMS = 2
_MOST_SHRINKAGE = 16  # a result may be this much smaller than P's scale allows for, and still suit float16
_LISTED = Streams.size // Element.INT64.size - LANES  # microkernels look a few lines further


def microkernels_for(problem: AttentionProblem, args: AttentionArgs, target: Isa) -> QuantisedMicrokernels | None:
    """Return the microkernels with which this kernel runs the problem, or None if `decode` must."""
    storage, scales = problem.storage, problem.storage.k_scales
    if not scales or scales.tokens_per_scale > 1 or storage.k_rope or problem.integers:
        return None
    if storage.out.element is Element.FLOAT32:  # P's 15 bits would show
        return None
    if args.scores.apply or args.dropout.apply or storage.segments:
        return None
    if problem.visibility.key_indices and scales.varies is Varies.BY_GROUP:  # exponents are read in runs
        return None
    if any(x.strides.channel != 1 or x.channels < GROUP_CHANNELS for x in (storage.k, storage.v)):
        return None
    # A query in float16, or one that was scaled, would have a low term in most chunks.
    short = storage.q.element is Element.BFLOAT16 and scales.varies is not Varies.BY_CHANNEL
    return target.quantised_decode(storage.k.element, short)


@step
def quantised_decode(
    args: AttentionArgs,
    block: RowBlock,
    start: int,
    stop: int,
    work: AttentionWorkspace,
    state: PartialResult,
    micro: QuantisedMicrokernels,
) -> None:
    """Leave in `state` the attention of the block's rows over the keys from `start` to `stop`."""
    rows = row_count(block)
    for row in range(0, rows, LANES):
        store(work.quantised.heavy_shares + row, splat(1 / MOST_HEAVY_KEYS))
    again = 1
    while again:
        _attend(args, block, start, stop, work, state, micro)
        again = _stop_rounding_coarse_rows(args, work, rows, micro) if micro.integer_pv else 0
    _restore_acc(args, work, state.acc, rows, micro)


@step
def _attend(
    args: AttentionArgs,
    block: RowBlock,
    start: int,
    stop: int,
    work: AttentionWorkspace,
    state: PartialResult,
    micro: QuantisedMicrokernels,
) -> None:
    rows, k, v = row_count(block), operands.keys_of(args, block), operands.values_of(args, block)
    operands.pack_queries(args, block, work, rows, pitch_of(rows))
    _arrange_queries(args, work, rows, micro)
    _find_chunks(k, work.key_chunks, micro)
    _find_chunks(v, work.value_chunks, micro)
    reset(state, rows, v.channels)
    for at in range(0, rows * round_up(v.channels, micro.chunk), LANES):
        store(work.v + at, splat(0.0))
    for row in range(0, rows, LANES):
        store(work.quantised.coarseness + row, splat(0.0))

    forget(work.ahead)
    operands.expect_keys(args, block, start, min(start + BLOCK_KEYS, stop), work.ahead)
    position, due = interleave(work.ahead, work.streams, _STREAMS)
    fetch_listed(position, due)
    while start < stop:
        end = min(start + BLOCK_KEYS, stop)
        operands.expect_values(args, block, start, end, work.ahead)
        _qk(args, k, block, start, end, work, micro)
        _online_softmax(work, state, rows, start, end)
        operands.expect_keys(args, block, end, min(end + BLOCK_KEYS, stop), work.ahead)
        _pv(args, v, block, start, end, work, state, micro)
        start = end


@step
def _qk(
    args: AttentionArgs,
    view: Strided,
    block: RowBlock,
    start: int,
    end: int,
    work: AttentionWorkspace,
    micro: QuantisedMicrokernels,
) -> None:
    """Compute the scores of a key block, and prefetch what is queued meanwhile."""
    own, per_head, count = work.quantised, block.row_stop - block.row_start, end - start
    pitch, chunks = row_count(block) * micro.chunk, ceil_div(view.channels, micro.chunk)
    tile_rows, tile_lines = even_share(per_head, TILE_ROWS), chunks * micro.chunk_bytes * TILE_KEYS // CACHE_LINE
    share = _locate(args, view, block, start, end, work)
    for head in range(block.heads):
        read_scales(args, args.k_scales, block, head, start, end, micro.group_unit, work)
        base = head * view.head_stride
        due = _prefetch_surplus(work.streams.lines, head, share, tile_lines * ceil_div(count, TILE_KEYS))
        for key in range(0, count, TILE_KEYS):
            scales = work.scales + key
            k = (work.addresses + key, base, work.key_chunks), scales, work.q
            first, ahead = head * per_head, due + key // TILE_KEYS * tile_lines
            while first < (head + 1) * per_head:
                height, q = min(tile_rows, (head + 1) * per_head - first), work.k + first * micro.chunk
                micro.qk(own.sums, (q, pitch), height, k, chunks, ahead)
                for row in range(first, first + height):
                    sums = own.sums + (row - first) * (TILE_KEYS // 2) * isa().register_lanes
                    for at in range(own.low_starts[row], own.low_starts[row + 1] if micro.integer_qk else 0):
                        chunk = own.low_chunks[at]
                        query = work.k + (chunk * pitch + row * micro.chunk)
                        micro.add_low_term(sums, query, k, chunk)
                    s = micro.scores(sums) * own.row_scales[row]
                    if args.k_scales.offset.address:
                        s = fma(load(work.offsets + key), work.offset_terms[row], s)
                    store(work.s + (row * BLOCK_KEYS + key), s if micro.grouped else s * load(scales))
                first += height


@step
def _online_softmax(work: AttentionWorkspace, state: PartialResult, rows: int, start: int, end: int) -> None:
    """Mask S and turn it into P. Update `row_max` and `row_sum`, and leave the factors for `acc` in `work.rescale`."""
    for row in range(rows):
        s = work.s + row * BLOCK_KEYS
        first, last = max(work.rows.first_key[row] - start, 0), min(work.rows.end_key[row], end) - start
        for key in range(0, BLOCK_KEYS if first > 0 or last < BLOCK_KEYS else 0, LANES):
            keep_lanes(s + key, _between(first - key, last - key), HIDDEN)
        work.factors[row] = _largest(s)
    for row in range(0, rows, LANES):
        rescale, peaks = merge_statistics(state, row, load(work.factors + row), splat(0.0))
        store(work.rescale + row, rescale)
        store(work.quantised.peaks + row, peaks)
        store(work.quantised.coarseness + row, load(work.quantised.coarseness + row) * rescale * rescale)
    for row in range(rows):
        state.row_sum[row] += _exponentiate(work.s + row * BLOCK_KEYS, state.row_max[row])


@instruction
def _between(first: int, end: int) -> Vector:
    return first_lanes(end) & (first_lanes(first) ^ 1)


@instruction
def _largest(s: Floats) -> float:
    return lane_maximum(reduce(maximum, (load(s + key) for key in range(0, BLOCK_KEYS, LANES))))


@instruction
def _exponentiate(s: Floats, row_max: float) -> float:
    """Replace a row of S by exp(S - row_max), and return its sum."""
    exponential, probs = isa().softmax_exp(False), []
    for key in range(0, BLOCK_KEYS, LANES):
        probs.append(exponential(load(s + key) - row_max))
        store(s + key, probs[-1])
    return lane_sum(reduce(add, probs))


@step
def _pv(
    args: AttentionArgs,
    view: Strided,
    block: RowBlock,
    start: int,
    end: int,
    work: AttentionWorkspace,
    state: PartialResult,
    micro: QuantisedMicrokernels,
) -> None:
    """Compute acc = rescale * acc + P V, and prefetch what is queued meanwhile."""
    own, per_head, count = work.quantised, block.row_stop - block.row_start, end - start
    pitch, chunks = row_count(block) * micro.chunk, ceil_div(view.channels, micro.chunk)
    tile_rows, chunk_lines = even_share(per_head, TILE_ROWS), micro.chunk_bytes * count // CACHE_LINE
    per_group = GROUP_CHANNELS // micro.chunk if micro.grouped else chunks
    share = _locate(args, view, block, start, end, work)
    for head in range(block.heads):
        read_scales(args, args.v_scales, block, head, start, end, 1.0, work)
        due, first = _prefetch_surplus(work.streams.lines, head, share, chunks * chunk_lines), head * per_head
        if _has_offsets_by_token(args):
            _gather_offsets(work, first, first + per_head)
        while first < (head + 1) * per_head:
            height, chunk, group = min(tile_rows, (head + 1) * per_head - first), 0, 0
            heavy = _take_heavy_keys(work, state, first, first + height) if micro.integer_pv else 0
            while chunk < chunks:
                if chunk == group * per_group:
                    for row in range(height):
                        probs, scales = work.s + (first + row) * BLOCK_KEYS, work.scales + group * BLOCK_KEYS
                        work.factors[row] = micro.pack_probs(own.probs + row * BLOCK_KEYS, probs, scales)
                        own.coarseness[first + row] += work.factors[row] * work.factors[row]
                    group += 1
                breadth = micro.pv_chunks(height, chunks - chunk)
                acc, p = (work.v + (chunk * pitch + first * micro.chunk), pitch), (own.probs, work.factors)
                v = work.addresses, head * view.head_stride, work.value_chunks + chunk
                micro.pv(acc, work.rescale + first, p, height, v, breadth, count, due + chunk * chunk_lines)
                chunk += breadth
            _add_heavy_keys(work, heavy, head * view.head_stride, chunks, pitch, micro)
            first += height


@step
def _take_heavy_keys(work: AttentionWorkspace, state: PartialResult, first: int, stop: int) -> int:
    """Move the probabilities that are a large share of their rows from P to a list, and return how many.

    P is rounded against its largest, so they would leave too few bits for the others.
    """
    own, count = work.quantised, 0
    for row in range(first, stop):
        limit = state.row_sum[row] * own.heavy_shares[row]
        for at in range(row * BLOCK_KEYS, (row + 1) * BLOCK_KEYS if own.peaks[row] > limit else 0):
            if work.s[at] > limit:
                own.heavy_places[count], own.heavy_probs[count] = at, work.s[at]
                work.s[at] = 0.0
                count += 1
    return count


@step
def _add_heavy_keys(
    work: AttentionWorkspace, count: int, base: int, chunks: int, pitch: int, micro: QuantisedMicrokernels
) -> None:
    own = work.quantised
    for index in range(count):
        row, key = own.heavy_places[index] // BLOCK_KEYS, own.heavy_places[index] % BLOCK_KEYS
        for chunk in range(chunks):
            group = chunk * micro.chunk // GROUP_CHANNELS if micro.grouped else 0
            acc, value = work.v + (chunk * pitch + row * micro.chunk), work.addresses[key] + work.value_chunks[chunk]
            micro.add_value(acc, base + value, own.heavy_probs[index] * work.scales[group * BLOCK_KEYS + key])


@step
def _stop_rounding_coarse_rows(
    args: AttentionArgs, work: AttentionWorkspace, rows: int, micro: QuantisedMicrokernels
) -> int:
    """Make every key heavy in the rows whose result is too small for P's rounding. Return how many there are."""
    own, found, has_offsets = work.quantised, 0, _has_offsets_by_token(args)
    for row in range(rows):
        sizes, offset = splat(0.0), splat(work.offset_sums[row] if has_offsets else 0.0)
        for chunk in range(ceil_div(args.v.channels, micro.chunk)):
            for lane in range(0, micro.chunk, LANES):
                sizes = larger_size(sizes, load(work.v + ((chunk * rows + row) * micro.chunk + lane)) + offset)
        allowed = lane_maximum(sizes) * _MOST_SHRINKAGE / micro.largest_value
        if own.coarseness[row] > allowed * allowed and own.heavy_shares[row] > 0:
            own.heavy_shares[row], found = 0.0, found + 1
    return found


@step
def _has_offsets_by_token(args: AttentionArgs) -> bool:
    return args.v_scales.offset.address != 0 and args.v_scales.varies == Varies.BY_TOKEN


@step
def _gather_offsets(work: AttentionWorkspace, first: int, stop: int) -> None:
    """Add to `work.offset_sums` what V's offsets add to every channel of these rows."""
    for row in range(first, stop):
        added = splat(0.0)
        for key in range(0, BLOCK_KEYS, LANES):
            added = fma(
                load(work.s + (row * BLOCK_KEYS + key)) * load(work.scales + key), load(work.offsets + key), added
            )
        work.offset_sums[row] = work.offset_sums[row] * work.rescale[row] + lane_sum(added)


# Finding K and V, and pacing their prefetching.


@step
def _find_chunks(view: Strided, offsets: Ints, micro: QuantisedMicrokernels) -> None:
    """A last chunk that is not full starts early, so that nothing is read past a row's end."""
    for chunk in range(ceil_div(view.channels, micro.chunk)):
        offsets[chunk] = channel_offset(view, min(chunk * micro.chunk, view.channels - micro.chunk))


@step
def _locate(args: AttentionArgs, view: Strided, block: RowBlock, start: int, end: int, work: AttentionWorkspace) -> int:
    """Find the tokens, repeating the last for micro-tiles to overrun. Return each head's share of the queued lines."""
    operands.locate_tokens(args, view, block, start, end, work.addresses)
    for key in range(end - start, round_up(end - start, TILE_KEYS)):
        work.addresses[key] = work.addresses[key - 1]
    _, due = interleave(work.ahead, work.streams, _STREAMS)
    return ceil_div(due // CACHE_LINE, block.heads)


@step
def _prefetch_surplus(lines: Ints, head: int, share: int, paced: int) -> Ints:
    """Prefetch a head's share of the lines but for the last `paced`, and return those for its microkernels."""
    stop = min(head * share + max(share - paced, 0), _LISTED - paced)
    for line in range(head * share, stop):
        fetch_line(lines[line])
    return lines + stop


# The order of the channels.


@step
def _arrange_queries(args: AttentionArgs, work: AttentionWorkspace, rows: int, micro: QuantisedMicrokernels) -> None:
    """Pack the panel `work.q` for the microkernels, and list for each row the chunks that have a low term."""
    own, channels, listed = work.quantised, args.k.channels, 0
    for row in range(rows):
        largest = splat(0.0)
        for first in range(0, channels, LANES):
            x = load(work.q + (first // LANES * pitch_of(rows) + row * LANES))
            largest = larger_size(largest, x)
            store(own.channels + first, x)
        unit = micro.query_unit(largest)
        own.row_scales[row], own.low_starts[row] = unit * micro.key_unit * args.scale, listed
        for chunk in range(ceil_div(channels, micro.chunk)):
            first, target = (
                min(chunk * micro.chunk, channels - micro.chunk),
                work.k + (chunk * rows + row) * micro.chunk,
            )
            own.low_chunks[listed] = chunk
            listed += micro.pack_query(target, own.channels + first, chunk * micro.chunk - first, unit) != 0
    own.low_starts[rows] = listed


@step
def _restore_acc(
    args: AttentionArgs, work: AttentionWorkspace, acc: Floats, rows: int, micro: QuantisedMicrokernels
) -> None:
    line, channels = work.quantised.channels, args.v.channels
    store(line + channels, splat(0.0))
    for row in range(rows):
        for chunk in range(ceil_div(channels, micro.chunk)):
            first = min(chunk * micro.chunk, channels - micro.chunk)
            micro.unpack_acc(line + first, work.v + (chunk * rows + row) * micro.chunk)
        for first in range(0, channels, LANES):
            store(acc + (first // LANES * pitch_of(rows) + row * LANES), load(line + first))
