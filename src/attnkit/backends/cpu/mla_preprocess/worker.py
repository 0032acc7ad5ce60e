"""What each thread does in a phase: its own run of tickets, and then any that others have not begun."""

from attnkit.backends.cpu.mla_preprocess.activations import descale, make_inputs, make_ones
from attnkit.backends.cpu.mla_preprocess.records import Call, Phase, Workspace
from attnkit.backends.cpu.mla_preprocess.rows import normalise, read_number, read_row, rotated, write_row
from attnkit.backends.cpu.prefetch import Prefetcher
from attnkit.backends.cpu.simd.memory import load, rounded_as, store
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.backends.cpu.simd.weight_tiling import store_inputs
from attnkit.runtime.instructions import address_of, fetch_add, flush_denormals, invoke, local, set_float_mode
from attnkit.runtime.language import step
from attnkit.runtime.strided import integer_at, row_address


@step
def run_phase(call: Call) -> None:
    mode, worker, tickets = flush_denormals(), fetch_add(call.workers_arrived, 1), call.tickets
    work, first, stop = (
        call.workspaces[worker],
        worker * tickets // call.workers,
        (worker + 1) * tickets // call.workers,
    )
    for turn in range(first, stop + tickets):
        ticket = turn if turn < stop else stop + tickets - 1 - turn  # backwards, away from where the owners are
        if call.claims[ticket] != 0 or fetch_add(call.claims + ticket, 1) != 0:
            continue
        if call.phase == Phase.INPUTS:
            _take_input(call, work, ticket)
        elif call.phase == Phase.DOWN:
            _project_down(call, work, ticket)
        elif call.phase == Phase.LATENTS:
            _split_latents(call, work, ticket)
        else:
            _make_queries(call, work, ticket)
    set_float_mode(mode)


@step
def _take_input(call: Call, work: Workspace, token: int) -> None:
    if token == 0 and call.counts_weights:
        make_ones(call, call.down)
        make_ones(call, call.up)
    read_row(call.x, row_address(call.x, 0, 0, call.first_token + token), call.x.channels, work.row)
    if call.input_norm.weight.address:
        normalise(call, work, call.input_norm, work.row)
    make_inputs(call, call.down, token, work.row)
    if not call.q_norm.weight.address:
        _take_q_latent(call, work, token)


@step
def _take_q_latent(call: Call, work: Workspace, token: int) -> None:
    make_inputs(call, call.up, token, work.row)
    if call.q_latent.address:
        write_row(call.q_latent, row_address(call.q_latent, 0, 0, call.first_token + token), work.row)


@step
def _project_down(call: Call, work: Workspace, block: int) -> None:
    first = block * call.down.block_rows
    rows = min(call.down.block_rows, call.down.weight.rows - first)
    invoke(call.project, call, work, call.down, first, rows, local(Prefetcher))
    descale(call, work, call.down, first, rows, call.projected + first, call.projected_pitch)


@step
def _split_latents(call: Call, work: Workspace, token: int) -> None:
    latents, keys, position = call.latent_cache, call.rope_cache, call.first_token + token
    latent = call.projected + token * call.projected_pitch
    if call.cos.address:
        cos = call.angles + 2 * token * call.angle_pitch
        read_row(call.cos, row_address(call.cos, 0, 0, position), keys.channels, cos)
        read_row(call.sin, row_address(call.sin, 0, 0, position), keys.channels, cos + call.angle_pitch)
    if call.q_norm.weight.address:
        normalise(call, work, call.q_norm, latent + (latents.channels + keys.channels))
        _take_q_latent(call, work, token)
    slot = integer_at(call.slots, row_address(call.slots, 0, 0, position))
    if not 0 <= slot < call.capacity:
        return
    page, offset = slot // latents.page_size, slot % latents.page_size
    write_row(keys, row_address(keys, page, 0, offset), rotated(call, work, token, latent + latents.channels))
    normalise(call, work, call.kv_norm, latent)
    if call.latent_scale.address:
        scale = read_number(call.latent_scale, call.latent_scale.address)
        for channel in range(0, latents.channels, LANES):
            store(work.row + channel, load(work.row + channel) / scale)
    write_row(latents, row_address(latents, page, 0, offset), work.row)


@step
def _make_queries(call: Call, work: Workspace, head: int) -> None:
    nope, scales, ahead = call.absorbed.rows, call.q_nope_scale, local(Prefetcher)
    rows = nope + call.q_rope.channels
    invoke(call.project, call, work, call.up, head * rows, rows, ahead)
    descale(call, work, call.up, head * rows, rows, work.sums, call.sum_pitch)
    for token in range(call.tokens if call.pairs_at else 0):
        u = work.sums + token * call.sum_pitch
        for channel in range(0, nope, LANES):
            store_inputs(address_of(u + call.pairs_at), channel, load(u + channel), call.x.element)
    scale = read_number(scales, row_address(scales, 0, head, 0)) if scales.address else 1.0
    for token in range(call.tokens):
        position, member = call.first_token + token, token % call.tile_tokens
        if member == 0:
            invoke(call.absorb, call, work, head, token, ahead)
        q_nope = work.q_nope + member * call.q_nope_pitch
        for channel in range(0, call.q_nope.channels if scales.address else 0, LANES):
            store(q_nope + channel, rounded_as(load(q_nope + channel), call.x.element) * scale)
        write_row(call.q_nope, row_address(call.q_nope, 0, head, position), q_nope)
        q_rope = rotated(call, work, token, work.sums + (token * call.sum_pitch + nope))
        write_row(call.q_rope, row_address(call.q_rope, 0, head, position), q_rope)
