"""The attention kernel: FlashAttention's forward pass, for prefill and decode alike.

A program owns a block of BLOCK_M rows. By GQA packing, those are one sequence's queries in all the query heads that
share a KV head. It takes the keys that they see BLOCK_N at a time, with an online softmax:

    scores  = mask(options(q @ k.T))
    new_max = max(row_max, max(scores))
    p       = exp(scores - new_max)
    rescale = exp(row_max - new_max)
    row_sum = row_sum * rescale + sum(p)
    acc     = acc * rescale + p @ v

At the end, out = acc / row_sum and lse = row_max + log(row_sum). Dropout zeroes some of p once row_sum has it, and its
factor multiplies `out`.

Split-KV: the programs along the grid's second axis divide a row block's keys among them. Each then stores a partial
result, and the merge kernel joins those.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.dropout import DropoutParams, kept_keys
from attnkit.backends.triton.attention.gemms import QueryParams, dequantise_out, load_q, pv_gemm, qk_gemm
from attnkit.backends.triton.attention.mask import (
    KeyRange,
    MaskParams,
    apply_mask,
    in_frame,
    visible_keys,
    within,
)
from attnkit.backends.triton.attention.paged_kv import (
    KVParams,
    KVSource,
    gather_keys,
    load_block,
    locate_keys,
    own_source,
    segment_source,
    shared_prefix,
)
from attnkit.backends.triton.attention.row_block import BatchParams, ProgramRows, per_head, program_rows, token_address
from attnkit.backends.triton.attention.scores import ScoreParams, apply_options, load_row_options
from attnkit.backends.triton.attention.walk import block_at, listed_keys, plan_walk
from attnkit.backends.triton.merge import StateParams
from attnkit.backends.triton.numerics import INFINITY, divide, larger
from attnkit.backends.triton.strided import TensorRef, channel_offset

LOG2_E = tl.constexpr(math.log2(math.e))


class OutputParams(NamedTuple):
    state: StateParams
    """The call's `out` and `lse`; with split-KV, a workspace for the partial results."""
    split_size: int
    """The entries of the outer axis that each KV split takes in that workspace."""
    packed: tl.constexpr
    sinks: TensorRef | None


@triton.jit
def attention_kernel(
    batch: BatchParams,
    queries: QueryParams,
    kv: KVParams,
    mask: MaskParams,
    lists: TensorRef | None,  # the block lists of a dense mask or bias
    score_options: ScoreParams | None,
    fused_scale: float | None,  # in place of `score_options`, if a positive scale is the only one
    dropout: DropoutParams | None,
    output: OutputParams,
    only_if: TensorRef | None,  # a flag: where it is false, the launch writes nothing
    k_descriptor: tl.tensor_descriptor,  # None, unless whole key blocks can be loaded by TMA
    v_descriptor: tl.tensor_descriptor,
) -> None:
    rows, has_rows = program_rows(batch)
    if only_if is not None:
        has_rows &= tl.load(only_if.pointer) != 0
    if has_rows:
        q = load_q(queries, kv, rows)
        row_options = load_row_options(score_options, batch, rows)
        all_visible = visible_keys(mask, batch, rows)

        row_max = tl.full((batch.BLOCK_M, 1), -INFINITY, tl.float32)
        row_sum = tl.zeros((batch.BLOCK_M, 1), tl.float32)
        acc = tl.zeros((batch.BLOCK_M, kv.BLOCK_DV), tl.float32)

        own, prefix = own_source(kv, rows), shared_prefix(kv, rows)
        for run in range(_run_count(kv, mask)):  # nearly always one, and then the compiler removes this loop
            source, visible = _key_run(batch, kv, mask, rows, own, prefix, all_visible, run)
            walk, bounds = plan_walk(batch, mask, lists, rows, visible, kv.BLOCK_N)
            # Three loops are compiled: over the masked blocks at the left edge, if there is one; over the blocks that
            # every row sees whole; and over the other masked blocks. No other block is read.
            has_left_phase: tl.constexpr = mask.has_left_edge and lists is None
            for phase in tl.static_range(2 if mask.indices is not None else 0 if has_left_phase else 1, 3):
                # From 0, as Triton forgets the alignment of all addresses in a loop whose start an earlier loop gave.
                for i in range(bounds[phase + 1] - bounds[phase]):
                    masked: tl.constexpr = phase != 1
                    start = block_at(lists, walk.entries, bounds[phase] + i) * kv.BLOCK_N
                    if mask.indices is None:
                        keys, token = locate_keys(kv, rows, source, walk.needed, start, masked)
                    else:
                        position, exists = listed_keys(mask, walk, start, kv.BLOCK_N)
                        keys, token = gather_keys(kv, rows, source, walk.needed, position, exists), 0

                    k = load_block(kv.k, source.k, k_descriptor, rows, keys, token, kv.BLOCK_D, masked)
                    scores = qk_gemm(queries, q, kv, rows, source, keys, k)
                    if score_options is not None:
                        scores = apply_options(scores, score_options, row_options, rows, keys, masked or lists is None)
                    if masked:
                        scores = apply_mask(scores, mask, visible, keys)

                    row_max, row_sum, p, rescale = online_softmax(scores, row_max, row_sum, fused_scale)
                    if dropout is not None:
                        p = tl.where(kept_keys(dropout, rows, start, kv.BLOCK_N), p, 0.0)

                    if kv.v_in_k:
                        v = k
                    else:
                        v = load_block(kv.v, source.v, v_descriptor, rows, keys, token, kv.BLOCK_DV, masked)
                    acc = pv_gemm(kv, rows, keys, p, v, acc, rescale)

        if dropout is not None:
            acc *= dropout.factor
        _epilogue(output, kv, rows, row_max if fused_scale is None else row_max * fused_scale, row_sum, acc)


@triton.jit
def online_softmax(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, fused_scale: tl.tensor) -> tl.tuple:
    """Return the new `row_max` and `row_sum`, the probabilities, and the factor that rescales what came before.

    A positive scale costs nothing here, as it joins log2(e). That would not do with a bias, which it could overflow.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))  # skips NaN, which reaches row_sum instead
    base = tl.where(new_max == -INFINITY, 0.0, new_max)
    factor = LOG2_E if fused_scale is None else fused_scale * LOG2_E
    # Not scores * factor - base * factor: as an FMA, that leaves a large maximum's rounding error in the exponent.
    p, rescale = tl.exp2((scores - base) * factor), tl.exp2((row_max - base) * factor)
    return new_max, row_sum * rescale + tl.sum(p, 1, keep_dims=True), p, rescale


@triton.jit
def _epilogue(
    output: OutputParams, kv: KVParams, rows: ProgramRows, row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor
) -> None:
    """Normalise `acc`, and store it with the lse. A row that saw no key gets zeros, and an lse of +inf."""
    row_sum = tl.where(rows.used[:, None], row_sum, 0.0)
    has_keys = row_sum != 0
    out = dequantise_out(kv, rows, acc * divide(1.0, row_sum))
    if output.sinks is not None:
        sink = load_sinks(output.sinks, rows)
        row_max, row_sum, kept = add_sink(tl.where(has_keys, row_max, -INFINITY), row_sum, sink)
        out *= kept

    outer = tl.program_id(1) * output.split_size + (0 if output.packed else rows.sequence)
    channel, stored = tl.arange(0, kv.BLOCK_DV), rows.stored[:, None]
    pointers = token_address(output.state.out, rows, outer)[:, None] + channel_offset(output.state.out, channel)
    tl.store(pointers, tl.where(has_keys, out, 0.0), stored & (channel < kv.v.channels))
    if output.state.lse is not None:
        pointers = token_address(output.state.lse, rows, outer)[:, None]
        if output.state.max_and_sum:
            tl.store(
                pointers, tl.where(row_sum == 0, -INFINITY, tl.where(row_sum == row_sum, row_max, row_sum)), stored
            )
            tl.store(pointers + 1, row_sum, stored)
        else:
            tl.store(pointers, tl.where(row_sum == 0, INFINITY, row_max + tl.log(row_sum)), stored)


@triton.jit
def load_sinks(sinks: TensorRef, rows: ProgramRows) -> tl.tensor:
    """Return each row's sink. It counts in the first KV split only, and not in a sequence without keys."""
    counts = rows.used & (rows.kv_span.length > 0) & (tl.program_id(1) == 0)
    return tl.where(counts, per_head(sinks, rows), -INFINITY)[:, None]


@triton.jit
def add_sink(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """Add a score that has no value. Return the new `row_max` and `row_sum`, and the fraction that the keys keep."""
    new_max = larger(row_max, sink)
    base = tl.where(new_max == -INFINITY, 0.0, new_max)
    keys_sum = row_sum * tl.exp(row_max - base)
    row_sum = keys_sum + tl.exp(sink - base)
    return new_max, row_sum, divide(keys_sum, row_sum)


@triton.jit
def _run_count(kv: KVParams, mask: MaskParams) -> tl.tensor:
    """Count the runs of consecutive keys: a shared prefix and the rest; one for each frame and the rest; or one."""
    if kv.prefix_lengths is not None:
        runs = 2
    elif mask.frames is not None:
        runs = mask.frames.key_frames + 1
    else:
        runs = 1
    return runs


@triton.jit
def _key_run(
    batch: BatchParams,
    kv: KVParams,
    mask: MaskParams,
    rows: ProgramRows,
    source: KVSource,
    prefix: tl.tuple,
    visible: KeyRange,
    run: tl.tensor,
) -> tl.tuple:
    """Return where one run of keys is stored, and which of its keys each row sees."""
    if kv.prefix_lengths is not None:
        chosen, shared = prefix
        first, end = run * shared, tl.where(run == 1, rows.kv_span.length, shared)
        source = segment_source(kv, rows, tl.where(run == 1, rows.sequence, batch.size + chosen), -first)
        visible = within(visible, first, end)
    elif mask.frames is not None:
        visible = in_frame(visible, mask.frames, rows, run)
    return source, visible
