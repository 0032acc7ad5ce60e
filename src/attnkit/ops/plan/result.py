"""The `Plan` that users see. It holds only a recipe, and runs the CPU's planner when asked for its work tiles."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attnkit.backends.cpu.planner import PlanTables, describe_sizes, plan_blocks, records, tune
from attnkit.backends.cpu.planner.blocks import BLOCK_ROWS
from attnkit.problem.attention import MAX_LENGTH
from attnkit.problem.recipe import HEADER, Sizes, Tuning, read_header
from attnkit.problem.view import Spec, View
from attnkit.runtime.kernel import load
from attnkit.runtime.language import Target
from attnkit.runtime.strided import Bindings
from attnkit.runtime.threads import Scratch

_PICOSECOND = 1e-12
_MAX_PRODUCTS = 2**53  # days of work; costs are picoseconds in 64 bits
_MAX_BLOCKS = 2**22  # their tables take about a gigabyte


class Piece(NamedTuple):
    """A work tile: some rows of one KV head by a run of keys. Ranges are half-open.

    Attributes:
        worker: The worker that computes it.
        sequence: Its sequence in the batch.
        kv_head: Its KV head.
        row_start: The first row. With GQA packing, a KV head has a row for each query of each of its query heads.
        row_stop: The end of the rows.
        key_start: The first key.
        key_stop: The end of the keys.
    """

    worker: int
    sequence: int
    kv_head: int
    row_start: int
    row_stop: int
    key_start: int
    key_stop: int


class _Planned(NamedTuple):
    blocks: ctypes.Array[records.RowBlock]
    pieces: ctypes.Array[records.WorkTile]
    loads: list[int]


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Says which worker does which rows and keys of an attention call.

    `plan` and `flash_attn_metadata` make one, and `flash_attn` takes it as its `metadata`. It can be pickled.

    Example:
        ```python
        plan = attnkit.plan(1, [4096, 300, 1000], num_heads=8, num_kv_heads=1, workers=4)
        print(plan.imbalance, plan.loads, list(plan.pieces()))
        ```
    """

    _recipe: torch.Tensor

    def pieces(self) -> Iterator[Piece]:
        """Iterate over the work tiles. Every visible pair of a query and a key is in exactly one.

        Yields:
            A named tuple of `worker`, `sequence`, `kv_head`, `row_start`, `row_stop`, `key_start` and `key_stop`.
        """
        blocks, pieces, _ = self._schedule
        for piece in pieces:
            block = blocks[piece.block]
            ranges = block.row_start, block.row_stop, piece.key_start, piece.key_stop
            for head in range(block.head, block.head + block.heads) if piece.key_start < piece.key_stop else ():
                yield Piece(piece.worker, block.sequence, head, *ranges)

    @property
    def loads(self) -> tuple[float, ...]:
        """The estimated seconds of each worker."""
        return tuple(cost * _PICOSECOND for cost in self._schedule.loads)

    @property
    def imbalance(self) -> float:
        """The busiest worker's load over the mean."""
        loads = self._schedule.loads
        return max(loads) * len(loads) / sum(loads) if any(loads) else 1.0

    @property
    def workers(self) -> int:
        """The number of workers that share the call."""
        return self._header[1].workers

    @property
    def num_heads(self) -> int:
        """The number of query heads."""
        return self._header[0].num_heads

    @property
    def num_kv_heads(self) -> int:
        """The number of KV heads."""
        return self._header[0].num_kv_heads

    @property
    def q_lens(self) -> tuple[int, ...]:
        """The number of queries in each sequence."""
        return tuple(self._recipe[HEADER::2].tolist())

    @property
    def kv_lens(self) -> tuple[int, ...]:
        """The number of keys in each sequence."""
        return tuple(self._recipe[HEADER + 1 :: 2].tolist())

    def __repr__(self) -> str:
        return f"Plan({len(self.q_lens)} sequences, {self.workers} workers, imbalance {self.imbalance:.3f})"

    def __reduce__(self) -> tuple[type["Plan"], tuple[torch.Tensor]]:
        return Plan, (self._recipe,)

    @property
    def _header(self) -> tuple[Sizes, Tuning]:
        return read_header(self._recipe[:HEADER].tolist())

    @property
    def _schedule(self) -> _Planned:
        """The planner's result, cached by hand: before Python 3.12 a fork could inherit `cached_property`'s lock."""
        if "_made" not in vars(self):
            vars(self)["_made"] = self._make_schedule()
        return vars(self)["_made"]

    def _make_schedule(self) -> _Planned:
        job, bindings, scratch, (sizes, tuning) = records.PlannerArgs(), Bindings(), Scratch(), self._header
        check_size(sizes, self.q_lens, self.kv_lens)
        recipe = self._recipe.cpu()
        lengths = {"queries": recipe[HEADER::2], "keys": recipe[HEADER + 1 :: 2]}
        describe_sizes(job, len(lengths["keys"]), sizes)
        tune(job, tuning)
        for name, tensor in lengths.items():
            extents = getattr(job, name)
            extents.capacity = extents.limit = MAX_LENGTH
            bindings.describe(extents.lengths, View.of(Spec.of(name, tensor), "B"))
        bindings.bind(lengths)
        PlanTables(job, int(lengths["queries"].sum())).attach(job, scratch)
        load(plan_blocks, Target()).run(ctypes.addressof(job))

        loads = list(_copied(ctypes.c_int64, job.workers, job.loads)) + [0] * (tuning.workers - job.workers)
        blocks = _copied(records.RowBlock, job.block_count, job.blocks)
        return _Planned(blocks, _copied(records.WorkTile, job.tile_count, job.tiles), loads)


def check_size(sizes: Sizes, q_lens: Sequence[int], kv_lens: Sequence[int]) -> None:
    """Refuse work whose work tiles would fill the memory, or whose cost would overflow."""
    reach = max(sizes.left_reach + sizes.right_reach, 0) + BLOCK_ROWS
    pairs = sum(queries * min(keys, reach) for queries, keys in zip(q_lens, kv_lens, strict=True))
    if pairs * sizes.num_heads * (sizes.head_dim + sizes.head_dim_v) > _MAX_PRODUCTS:
        raise ValueError(f"q_lens and kv_lens give {pairs:.1e} pairs for each head: too many to count their cost")
    job = records.PlannerArgs()
    describe_sizes(job, len(q_lens), sizes)
    if (blocks := PlanTables(job, sum(q_lens)).most_blocks) > _MAX_BLOCKS:
        raise ValueError(
            f"a batch_size of {len(q_lens)}, with {sum(q_lens)} queries in q_lens and num_heads {sizes.num_heads}, "
            f"gives up to {blocks} blocks of rows, but a plan may have {_MAX_BLOCKS}"
        )


def _copied(item: Any, count: int, address: Any) -> Any:
    """Copy an array out of the scratch memory."""
    array = item * count
    return array.from_buffer_copy(array.from_address(address))
