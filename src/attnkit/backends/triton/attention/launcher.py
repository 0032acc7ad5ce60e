"""Running an `AttentionProblem`: choose the tiles and the KV splits, launch the kernel, and merge the splits.

Every choice follows from shapes and addresses, never from contents. So no call waits for the GPU, and a CUDA graph can
replay one with other lengths.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnkit.backends.triton.attention import paged_kv
from attnkit.backends.triton.attention.block_lists import MaskSummary, needs_summary
from attnkit.backends.triton.attention.dropout import dropout_params
from attnkit.backends.triton.attention.gemms import query_params
from attnkit.backends.triton.attention.kernel import OutputParams, attention_kernel
from attnkit.backends.triton.attention.mask import mask_params
from attnkit.backends.triton.attention.row_block import (
    QUERIES_BEFORE,
    batch_params,
    count_blocks,
    needs_queries_before,
    query_rows,
    typical_rows,
)
from attnkit.backends.triton.attention.scores import score_params
from attnkit.backends.triton.gpu import ALIGNMENT, FirstThatFits, Gpu, Launch, Placeholder, power_of_two, unsupported
from attnkit.backends.triton.merge import StateBuffers, merge_launch, state_params
from attnkit.backends.triton.strided import strided
from attnkit.backends.triton.tiles import LEAST_BLOCK, ROW_CLASSES, Tiles, shrinking, stages_with_lookups, width_class
from attnkit.problem.attention import LEAST_PROB_BLOCK, AttentionProblem, Scores, Storage
from attnkit.problem.lengths import check_lengths_in_shapes, checked_spans_by_head, spans_of
from attnkit.problem.view import Addressing, Operands, View

_FUSED_SCALES = (2.0**-60, 1.0)  # within these, neither the scale nor a scaled score leaves float32's range
_LEAST_SPLIT_KEYS = 256
_MOST_SPLITS = 128
_WORKSPACE_ELEMENTS = 1 << 24


class TritonAttention:
    """A prepared problem. Its kernel is chosen at the first call, which shows where the keys and values lie."""

    def __init__(self, problem: AttentionProblem, gpu: Gpu) -> None:
        if problem.may_round_to_int8:
            raise unsupported("int8 precision")
        check_lengths_in_shapes(problem)
        storage, prefixes = problem.storage, problem.storage.prefixes
        self._problem, self._gpu = problem, gpu
        self._launches = {
            (v_in_k, aligned): FirstThatFits(partial(_choices, problem, v_in_k, aligned, gpu))
            for v_in_k, aligned in product((False, True), repeat=2)
        }

        segments, (block_d, _, _, block_dv) = paged_kv.all_segments(storage), paged_kv.channel_blocks(storage)
        self._kv_names = [(k.name, v.name) for k, v in segments]
        self._v_may_be_in_k = block_dv == block_d and all(_may_be_inside(v, k) for k, v in segments)

        lengths = [storage.queries.starts, storage.queries.lengths, storage.keys.starts, storage.keys.lengths]
        lengths += [prefixes.lengths, prefixes.chosen] if prefixes else []
        self._length_names = [view.name for view in lengths if view]
        self._counts_queries, self._entries = needs_queries_before(problem), paged_kv.segment_entries(problem)

    def __call__(self, operands: Operands) -> None:
        if self._gpu.is_host:
            checked_spans_by_head(self._problem, operands)
        addresses = [(operands[k].data_ptr(), operands[v].data_ptr()) for k, v in self._kv_names]
        v_in_k = self._v_may_be_in_k and all(k == v for k, v in addresses)
        aligned = all((k | v) % ALIGNMENT == 0 for k, v in addresses)
        self._launches[v_in_k, aligned]({**operands, **self._upload(operands)})

    def _upload(self, operands: Operands) -> dict[str, Tensor]:
        """Send what the call holds on the host, in one copy: some operators' lengths, and the segment table."""
        held = {name: operands[name] for name in self._length_names if not self._gpu.holds(operands[name])}
        if self._counts_queries:
            spans = spans_of(self._problem.storage.queries, self._problem.batch, operands)
            held[QUERIES_BEFORE.name] = _words(list(accumulate((span.length for span in spans), initial=0)))
        if self._entries:
            held[paged_kv.SEGMENT_TABLE] = _words(
                [word for entry in self._entries for word in paged_kv.entry_words(*entry, operands)]
            )
        return self._gpu.upload(held) if held else held


def _may_be_inside(v: View, k: View) -> bool:
    return v.element is k.element and v.strides == k.strides and v.channels <= k.channels


def _words(words: list[int]) -> Tensor:
    return torch.tensor(words, dtype=torch.int64, device="cpu")


class _AttentionLaunch:
    """The kernel with one choice of tiles: after a summary of any dense mask, and before a merge of any KV splits."""

    def __init__(self, problem: AttentionProblem, tiles: Tiles, v_in_k: bool, aligned: bool, gpu: Gpu) -> None:
        storage, fused = problem.storage, _fuses_scale(problem)
        row_blocks, programs = count_blocks(problem, storage.queries, query_rows(problem, tiles.block_m), tiles.block_m)
        splits = _kv_splits(problem, tiles, programs, gpu)
        self._partials = StateBuffers("split", storage.out, splits, gpu) if splits > 1 else None
        if self._partials:
            self._merge = merge_launch([self._partials.state], splits, storage.out, storage.lse, gpu)
        state = state_params(*self._partials.state) if self._partials else state_params(storage.out, storage.lse)
        packed = tl.constexpr(storage.out.addressing is Addressing.PACKED)
        kv = paged_kv.kv_params(problem, tiles.block_n, v_in_k, aligned, gpu)
        summarises, is_listed = needs_summary(problem, tiles.block_n), bool(problem.visibility.key_indices)
        self._summary = MaskSummary(problem, tiles.block_m, tiles.block_n, gpu) if summarises else None
        by_tma = tiles.tma and gpu.has_tma and aligned and not is_listed
        self._attend = Launch(
            gpu,
            attention_kernel,
            (programs, splits),
            batch_params(problem, row_blocks, tiles.block_m),
            query_params(storage, kv, gpu),
            kv,
            mask_params(problem),
            self._summary and self._summary.key_blocks,
            None if fused else score_params(problem),
            problem.scores.scale if fused else None,
            dropout_params(problem.dropout),
            OutputParams(state, storage.out.shape.outer, packed, strided(problem.scores.sinks)),
            strided(problem.schedule.only_if),
            *(_tma_descriptors(storage, kv) if by_tma else (None, None)),
            warps=tiles.warps,
            stages=stages_with_lookups(tiles.stages, bool(storage.block_table) + (summarises or is_listed)),
            frugal=True,
        )

    def __call__(self, operands: Operands) -> None:
        if self._summary:
            operands = self._summary(operands)
        if self._partials:
            operands = {**operands, **self._partials.allocate()}
        self._attend(operands)
        if self._partials:
            self._merge(operands)


def _fuses_scale(problem: AttentionProblem) -> bool:
    """Tell whether the scores of 16-bit inputs need only a scale, which the softmax can then apply at no cost."""
    scores, (least, most) = problem.scores, _FUSED_SCALES
    is_16_bit = not paged_kv.is_quantised(problem) and problem.storage.q.element.size == 2
    return is_16_bit and least <= scores.scale <= most and scores == Scores(scores.scale, sinks=scores.sinks)


def _rounds_probs(problem: AttentionProblem) -> bool:
    return bool(problem.integers and problem.integers.prob_steps)


def _choices(problem: AttentionProblem, v_in_k: bool, aligned: bool, gpu: Gpu) -> Iterator[_AttentionLaunch]:
    least_n = LEAST_PROB_BLOCK if _rounds_probs(problem) else LEAST_BLOCK
    best = _best_tiles(problem, gpu)
    for tiles in shrinking(best._replace(block_n=max(best.block_n, least_n)), least_n):
        yield _AttentionLaunch(problem, tiles, v_in_k, aligned, gpu)


def _best_tiles(problem: AttentionProblem, gpu: Gpu) -> Tiles:
    """Look the tiles up by a typical sequence's rows and the head size, and narrow them if registers will be short."""
    storage = problem.storage
    is_listed = bool(problem.visibility.key_indices)
    rows: float = typical_rows(problem)
    if is_listed:  # prefill's tiles leave no registers for the addresses of a gather
        rows = min(rows, ROW_CLASSES["short"])
    elif problem.schedule.batch_invariant:
        rows = ROW_CLASSES["short"]
    row_class = next(name for name, most in ROW_CLASSES.items() if rows <= most)
    width = max(storage.key_channels, storage.v.channels)
    tiles = gpu.tiles.attention[row_class][width_class(width)]
    if storage.q.element.dtype == torch.float32:
        return gpu.tiles.float32._replace(block_m=min(gpu.tiles.float32.block_m, tiles.block_m))
    small_pages = storage.block_table and storage.k.shape.token % tiles.block_n
    if _fuses_scale(problem) and not (small_pages or is_listed or problem.dropout):
        return tiles
    is_dense = problem.scores.hidden or problem.scores.bias
    is_heavy = paged_kv.is_quantised(problem) or (is_dense and not tiles.tma)  # TMA spares the registers of addresses
    scores = gpu.tiles.scores_per_warp * tiles.warps // (2 if is_heavy else 1)
    return tiles._replace(block_n=min(tiles.block_n, scores // tiles.block_m))


def _kv_splits(problem: AttentionProblem, tiles: Tiles, programs: int, gpu: Gpu) -> int:
    """Return how many programs share each row block's keys: enough to fill the GPU, if there are keys for them."""
    if problem.schedule.batch_invariant or problem.schedule.only_if or _rounds_probs(problem) or not programs:
        return 1
    storage = problem.storage
    keys = min(storage.keys.capacity, problem.visibility.left + problem.visibility.right + tiles.block_m)
    keys = indices.channels if (indices := problem.visibility.key_indices) else keys
    rows = storage.out.shape.outer * storage.k.shape.head * storage.queries.capacity * problem.group
    filling = gpu.processors * tiles.fill // programs
    affordable = _WORKSPACE_ELEMENTS // (rows * power_of_two(storage.out.channels))
    return max(min(filling, keys // _LEAST_SPLIT_KEYS, affordable, _MOST_SPLITS), 1)


@dataclass(frozen=True)
class _TmaPlaceholder(Placeholder):
    shape: list[int]
    strides: list[int]
    block: list[int]

    def __call__(self, operands: Operands) -> Any:
        if (tensor := operands[self.name]).is_cuda:
            torch.cuda.set_device(tensor.device)  # Triton encodes it before it gives a new thread a context
        return TensorDescriptor(tensor, self.shape, self.strides, self.block)


def _tma_descriptors(storage: Storage, kv: paged_kv.KVParams) -> tuple[_TmaPlaceholder | None, _TmaPlaceholder | None]:
    """Describe the keys and the values to the tensor memory accelerator, where it can load whole blocks of them."""
    block_n = kv.BLOCK_N.value
    if storage.segments or (storage.block_table and storage.k.shape.token % block_n):
        return None, None
    v = None if kv.v_in_k.value else _tma_descriptor(storage.v, block_n, kv.BLOCK_DV.value)
    return _tma_descriptor(storage.k, block_n, kv.BLOCK_D.value), v


def _tma_descriptor(view: View, block_n: int, width: int) -> _TmaPlaceholder | None:
    shape, step = [*view.shape[:3], view.channels], ALIGNMENT // view.element.size
    strides = [stride if size > 1 else step for size, stride in zip(shape[:3], view.strides, strict=False)]
    plain = view.element.size == 2 and view.shape.group == 1 and view.strides.channel == 1
    if not plain or not all(0 < size < 2**31 for size in shape) or not all(x > 0 and x % step == 0 for x in strides):
        return None
    return _TmaPlaceholder(view.name, shape, [*strides, 1], [1, 1, block_n, width])
