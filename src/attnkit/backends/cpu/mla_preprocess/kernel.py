"""The MLA preprocessing kernel. A batch of tokens goes through four launches, whose tasks the threads share:

    INPUTS     for each token              h = input_norm(x), quantised and packed for the GEMM
    DOWN       for each block of w_down    latent, k_rope, a = h @ w_down.T
    LATENTS    for each token              cache kv_norm(latent) and the rotated k_rope; pack q_norm(a)
    HEADS      for each head               u, q_rope = q_norm(a) @ w_uq[head].T; q_nope = u @ w_uk[head]

`problem.mla_preprocess` has the exact formulas, and `cpu.gemm` does the multiplying. Between GEMMs a token is a row of
float32, with room to spare after it that steps may read and overwrite.
"""

import math
from enum import IntEnum

from attnkit.backends.cpu import gemm
from attnkit.backends.cpu.gemm import GemmArgs, GemmWorkspace
from attnkit.backends.cpu.panels import read_row
from attnkit.backends.cpu.simd.lanes import first_lane, first_lanes, lane_maximum, lane_sum, largest_lane
from attnkit.backends.cpu.simd.memory import load, load_integers, rounded_as, staging, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, fma, larger_size, maximum, select, splat, to_floats
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.problem.mla_preprocess import Activations
from attnkit.problem.view import Element
from attnkit.runtime.instructions import address_of, fetch_add, flush_denormals, invoke, local, set_float_mode
from attnkit.runtime.language import constant, instruction, step
from attnkit.runtime.record import Counter, Floats, Ints, Record
from attnkit.runtime.strided import Strided, channel_offset, integer_at, row_address
from attnkit.runtime.values import Pointer

_SHORT_SUM = 512  # a long sum loses less when it is taken in two levels
_INT64, _FLOAT32 = constant(Element.INT64), constant(Element.FLOAT32)


class Phase(IntEnum):
    INPUTS = 0
    DOWN = 1
    LATENTS = 2
    HEADS = 3


class NormWeightsRecord(Record):
    weight: Strided
    bias: Strided


class ProjectionRecord(Record):
    gemm: GemmArgs
    descale: Strided
    bias: Strided
    scale: Strided
    offset: Strided
    token_scales: Floats
    token_offsets: Floats


class MlaPreprocessWorkspace(Record):
    row: Floats
    weights: Floats
    biases: Floats
    """A row on its way somewhere, and the parameters of its channels."""
    acc: Floats
    """A GEMM's results for each token: for a block of w_down, or a head of w_uq. Those of int8 are int32 at first."""
    q_nope: Floats
    """The results of w_uk for one micro-tile of tokens."""
    gemm: Pointer[GemmWorkspace]


class MlaPreprocessArgs(Record):
    """The problem, then the buffers, whose pitches count floats, and then the launch in hand."""

    x: Strided
    input_norm: NormWeightsRecord
    down: ProjectionRecord
    q_norm: NormWeightsRecord
    up: ProjectionRecord
    absorbed: GemmArgs
    kv_norm: NormWeightsRecord
    cos: Strided
    sin: Strided
    activations: int
    eps: float
    slots: Strided
    capacity: int
    latent_cache: Strided
    rope_cache: Strided
    latent_scale: Strided
    q_nope: Strided
    q_rope: Strided
    q_latent: Strided
    q_nope_scale: Strided

    projected: Floats
    projected_pitch: int
    angles: Floats
    angle_pitch: int
    """Each token has a row of cosines and a row of sines."""
    acc_pitch: int
    packed_at: int
    """Where in a token's row of `acc` u is kept again, packed; or 0 if the GEMM by w_uk reads float32."""
    q_nope_pitch: int
    workspaces: Pointer[MlaPreprocessWorkspace]

    first_token: int
    tokens: int
    phase: int
    tasks: int
    claims: Ints
    workers: int
    workers_arrived: Counter


@step
def run_phase(args: MlaPreprocessArgs) -> None:
    """Do this thread's own run of tasks, and then any that others have not begun."""
    mode, worker, tasks = flush_denormals(), fetch_add(args.workers_arrived, 1), args.tasks
    first, stop = worker * tasks // args.workers, (worker + 1) * tasks // args.workers
    work = args.workspaces[worker]
    for visit in range(first, stop + tasks):
        task = visit if visit < stop else stop + tasks - 1 - visit  # backwards, away from where the owners are
        if args.claims[task] != 0 or fetch_add(args.claims + task, 1) != 0:
            continue
        if args.phase == Phase.INPUTS:
            _take_input(args, work, task)
        elif args.phase == Phase.DOWN:
            _project_down(args, work, task)
        elif args.phase == Phase.LATENTS:
            _split_latents(args, work, task)
        else:
            _make_queries(args, work, task)
    set_float_mode(mode)


@step
def _take_input(args: MlaPreprocessArgs, work: MlaPreprocessWorkspace, token: int) -> None:
    if token == 0:
        gemm.pack_ones(args.down.gemm, args.tokens)
        gemm.pack_ones(args.up.gemm, args.tokens)
    read_row(args.x, row_address(args.x, 0, 0, args.first_token + token), args.x.channels, work.row)
    if args.input_norm.weight.address:
        _normalise(args, work, args.input_norm, work.row)
    _pack_token(args, args.down, token, work.row)
    if not args.q_norm.weight.address:
        _take_q_latent(args, work, token)


@step
def _take_q_latent(args: MlaPreprocessArgs, work: MlaPreprocessWorkspace, token: int) -> None:
    _pack_token(args, args.up, token, work.row)
    if args.q_latent.address:
        _write_row(args.q_latent, row_address(args.q_latent, 0, 0, args.first_token + token), work.row)


@step
def _project_down(args: MlaPreprocessArgs, work: MlaPreprocessWorkspace, block: int) -> None:
    down, first = args.down.gemm, block * args.down.gemm.block_rows
    stop = min(first + down.block_rows, down.rows)
    gemm.begin_gemm(down, work.gemm[0], first, stop)
    gemm.gemm(down, work.gemm[0], 0, args.tokens, first, stop, work.acc, args.acc_pitch)
    _descale(args, work, args.down, first, stop - first, args.projected + first, args.projected_pitch)


@step
def _split_latents(args: MlaPreprocessArgs, work: MlaPreprocessWorkspace, token: int) -> None:
    latents, keys, position = args.latent_cache, args.rope_cache, args.first_token + token
    latent = args.projected + token * args.projected_pitch
    if args.cos.address:
        cos = args.angles + 2 * token * args.angle_pitch
        read_row(args.cos, row_address(args.cos, 0, 0, position), keys.channels, cos)
        read_row(args.sin, row_address(args.sin, 0, 0, position), keys.channels, cos + args.angle_pitch)
    if args.q_norm.weight.address:
        _normalise(args, work, args.q_norm, latent + (latents.channels + keys.channels))
        _take_q_latent(args, work, token)
    slot = integer_at(args.slots, row_address(args.slots, 0, 0, position))
    if not 0 <= slot < args.capacity:
        return
    page, offset = slot // latents.page_size, slot % latents.page_size
    _write_row(keys, row_address(keys, page, 0, offset), _rotated(args, work, token, latent + latents.channels))
    _normalise(args, work, args.kv_norm, latent)
    if args.latent_scale.address:
        scale = _read_number(args.latent_scale, args.latent_scale.address)
        for channel in range(0, latents.channels, LANES):
            store(work.row + channel, load(work.row + channel) / scale)
    _write_row(latents, row_address(latents, page, 0, offset), work.row)


@step
def _make_queries(args: MlaPreprocessArgs, work: MlaPreprocessWorkspace, head: int) -> None:
    nope, scales, gemm_work = args.absorbed.rows, args.q_nope_scale, work.gemm[0]
    rows = nope + args.q_rope.channels
    gemm.begin_gemm(args.up.gemm, gemm_work, head * rows, (head + 1) * rows)
    gemm.expect_weights(args.absorbed, gemm_work, head, 0, nope)
    gemm.gemm(args.up.gemm, gemm_work, 0, args.tokens, head * rows, (head + 1) * rows, work.acc, args.acc_pitch)
    _descale(args, work, args.up, head * rows, rows, work.acc, args.acc_pitch)
    for token in range(args.tokens if args.packed_at else 0):
        u = work.acc + token * args.acc_pitch
        for channel in range(0, nope, LANES):
            gemm.pack_activations(address_of(u + args.packed_at), channel, load(u + channel), args.x.element)
    scale = _read_number(scales, row_address(scales, 0, head, 0)) if scales.address else 1.0
    for token in range(args.tokens):
        position, member = args.first_token + token, token % args.absorbed.tile_tokens
        if member == 0:
            a, c = (work.acc + args.packed_at, args.acc_pitch), (work.q_nope, args.q_nope_pitch)
            gemm.gemm_nn(args.absorbed, gemm_work, head, a, token, args.tokens, c)
        q_nope = work.q_nope + member * args.q_nope_pitch
        for channel in range(0, args.q_nope.channels if scales.address else 0, LANES):
            store(q_nope + channel, rounded_as(load(q_nope + channel), args.x.element) * scale)
        _write_row(args.q_nope, row_address(args.q_nope, 0, head, position), q_nope)
        q_rope = _rotated(args, work, token, work.acc + (token * args.acc_pitch + nope))
        _write_row(args.q_rope, row_address(args.q_rope, 0, head, position), q_rope)


# Before and after a GEMM.


@step
def _pack_token(args: MlaPreprocessArgs, linear: ProjectionRecord, token: int, row: Floats) -> None:
    """Pack a row for a projection's GEMM. For int8, it is quantised to (row - origin) / scale + shift."""
    view, quantised = linear.gemm.w, args.activations != Activations.NONE
    count, element, target = view.channels, view.element, gemm.activations_of(linear.gemm, token)
    origin, scale, shift = 0.0, 1.0, 0.0
    if quantised and not linear.scale.address:
        origin, scale, shift = _span(row, count, args.activations == Activations.PER_TOKEN_SYMM)
    linear.token_scales[token], linear.token_offsets[token] = scale, shift - origin / scale
    if linear.scale.address:  # which the caller's descales and biases undo
        scale = _read_number(linear.scale, linear.scale.address)
        shift = _read_number(linear.offset, linear.offset.address) if linear.offset.address else 0.0
    for channel in range(0, linear.gemm.padded_channels, LANES):
        value = _load_within(row, channel, count, 0.0)
        value = (value - origin) / scale + shift if quantised else rounded_as(value, element)
        gemm.pack_activations(target, channel, value, element)


@step
def _span(row: Floats, count: int, symmetric: bool) -> tuple[float, float, float]:
    """Return the origin, the scale and the shift that quantise a row. The scale is finite only if the row is."""
    sizes, highs, lows = splat(0.0), splat(row[0]), splat(-row[0])
    for channel in range(0, count, LANES):
        value = _load_within(row, channel, count, row[0])
        sizes, highs, lows = larger_size(sizes, value), maximum(highs, value), maximum(lows, value * -1.0)
    size, high, low = first_lane(largest_lane(sizes)), lane_maximum(highs), -lane_maximum(lows)
    scale = first_lane(splat(size / 127 if symmetric else high / 255 - low / 255 + 0 * size))
    # The least number falls on a tie. Counting from it keeps that exact.
    return 0.0 if symmetric else low, 1.0 if scale == 0 else scale, 0.0 if symmetric or scale == 0 else -127.5


@step
def _descale(
    args: MlaPreprocessArgs,
    work: MlaPreprocessWorkspace,
    linear: ProjectionRecord,
    first: int,
    count: int,
    target: Floats,
    pitch: int,
) -> None:
    """Turn `work.acc`, the results for `count` rows of weights from `first` on, into `target`, rounded like x."""
    descales, biases, element = work.weights, work.biases, args.x.element
    quantised, biased, counted = linear.descale.address, linear.bias.address, linear.gemm.sums_weights
    if quantised:
        read_row(linear.descale, quantised + first * linear.descale.channel_stride, count, descales)
    if biased:
        read_row(linear.bias, biased + first * linear.bias.channel_stride, count, biases)
    weight_sums = work.acc + args.tokens * args.acc_pitch
    for token in range(args.tokens):
        acc, row = work.acc + token * args.acc_pitch, target + token * pitch
        scale, offset = linear.token_scales[token], linear.token_offsets[token]
        for channel in range(0, count, LANES):
            value = load(acc + channel)
            if quantised:
                exact = load_integers(acc + channel)
                total = load_integers(weight_sums + channel) if counted else exact
                if counted:
                    exact = gemm.exact_products(exact, total)
                value = _wide_sum(exact, load_integers(biases + channel)) if biased else to_floats(exact)
                if counted:
                    value = fma(to_floats(total), -offset, value)
                value = value * load(descales + channel) * scale
            store(row + channel, rounded_as(value, element))


@instruction
def _wide_sum(a: Vector, b: Vector) -> Vector:
    """Add int32 with one rounding. The sum may not fit int32, but those of the upper and lower halves fit float32."""
    upper = to_floats(a & -0x10000) + to_floats(b & -0x10000)
    return upper + to_floats((a & 0xFFFF) + (b & 0xFFFF))


# One token's row.


@step
def _read_number(view: Strided, address: int) -> float:
    room = staging(_FLOAT32)
    read_row(view, address, 1, room)
    return room[0]


@step
def _write_row(view: Strided, address: int, row: Floats) -> None:
    target, part = staging(_INT64), local(Strided)
    part.group_bits, part.group_stride = view.group_bits, view.group_stride
    part.pack_bits, part.channel_stride = view.pack_bits, view.channel_stride
    for first in range(0, view.channels, MAX_HEAD_SIZE):
        target[0], part.channels = address + channel_offset(view, first), min(view.channels - first, MAX_HEAD_SIZE)
        invoke(view.stage, part, target, 1, row + first, LANES)


@instruction
def _load_within(row: Floats, channel: int, count: int, beyond: float) -> Vector:
    return select(first_lanes(count - channel), load(row + channel), splat(beyond))


@step
def _normalise(args: MlaPreprocessArgs, work: MlaPreprocessWorkspace, norm: NormWeightsRecord, source: Floats) -> None:
    """Apply an RMS norm into `work.row`, which may be the source."""
    count, squares = norm.weight.channels, splat(0.0)
    for start in range(0, count, _SHORT_SUM):
        part = splat(0.0)
        for channel in range(start, min(start + _SHORT_SUM, count), LANES):
            value = _load_within(source, channel, count, 0.0)
            part = fma(value, value, part)
        squares += part
    rstd = splat(1 / math.sqrt(lane_sum(squares) / count + args.eps))
    row, weights, biases, biased = work.row, work.weights, work.biases, norm.bias.address
    read_row(norm.weight, norm.weight.address, count, weights)
    if biased:
        read_row(norm.bias, biased, count, biases)
    for channel in range(0, count, LANES):
        value = load(source + channel) * rstd * load(weights + channel)
        store(row + channel, value + load(biases + channel) if biased else value)


@step
def _rotated(args: MlaPreprocessArgs, work: MlaPreprocessWorkspace, token: int, source: Floats) -> Floats:
    """Return the row after its rotary embedding, if there is one."""
    if not args.cos.address:
        return source
    half, row, cos = args.cos.channels // 2, work.row, args.angles + 2 * token * args.angle_pitch
    sin = cos + args.angle_pitch
    for first in range(0, 2 * half, half):  # the second half overwrites what the first spills
        partner, sign = (-half, 1.0) if first else (half, -1.0)
        for channel in range(first, first + half, LANES):
            turned = load(source + (channel + partner)) * load(sin + channel) * sign
            store(row + channel, fma(load(source + channel), load(cos + channel), turned))
    return row
