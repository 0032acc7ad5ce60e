"""Reads the lengths of a call and checks them, and its block table, at native speed.

`problem.lengths` states the same rules, and words the error when one is broken.
"""

from attnkit.backends.cpu.planner.records import Extents, Job, Sequence, Span
from attnkit.problem.recipe import HEADER
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, pointer
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Int32s
from attnkit.runtime.strided import Strided, integer_at, row_address


@step
def read_sequences(job: Job) -> bool:
    if not (_starts_cover(job.queries, job.batch) and _starts_cover(job.keys, job.batch)):
        return False
    for head in range(job.kv_heads if job.head_step else 1):
        queries_before = 0
        for index in range(job.batch):
            sequence = job.sequences[index + head * job.head_step]
            sequence.index, sequence.queries_before = index, queries_before
            if not _read_sequence(job, sequence, head):
                return False
            queries_before += sequence.queries.length
    return True


@step
def _read_sequence(job: Job, sequence: Sequence, head: int) -> bool:
    index, queries, keys = sequence.index, sequence.queries, sequence.keys
    if not (_read_span(job.queries, index, 0, queries) and _read_span(job.keys, index, head, keys)):
        return False
    if job.recipe.address and not (
        entry(job.recipe, HEADER + 2 * index, 0) == queries.length
        and entry(job.recipe, HEADER + 2 * index + 1, 0) == keys.length
    ):
        return False
    prefix = entry(job.chosen_prefix, index, 0) if job.prefixes else -1
    sequence.shared_keys = entry(job.prefix_lengths, prefix, 0) if prefix >= 0 else 0
    sequence.segment = index if job.listed else -1
    keys.start -= sequence.shared_keys
    return not job.page_size or _pages_exist(job, index, ceil_div(keys.length, job.page_size))


@step
def entry(table: Strided, sequence: int, column: int) -> int:
    return integer_at(table, row_address(table, sequence, 0, column))


@step
def _pages_exist(job: Job, sequence: int, columns: int) -> bool:
    """A stray page sets the sign bit. Small pages make long tables, so the usual kind has a loop of its own."""
    table, last, signs = job.block_table, job.pages - 1, 0
    if table.element == Element.INT32 and table.token_stride == table.item_size:
        row = _int32s_at(row_address(table, sequence, 0, 0))
        for column in range(columns):
            signs |= row[column] | (last - row[column])
    else:
        for column in range(columns):
            page = entry(table, sequence, column)
            signs |= page | (last - page)
    return signs >= 0


@instruction
def _int32s_at(address: int) -> Int32s:
    return pointer(address, Element.INT32)


@step
def _starts_cover(extents: Extents, batch: int) -> bool:
    starts = extents.starts
    return not starts.address or (entry(starts, 0, 0) == 0 and entry(starts, batch, 0) == extents.capacity)


@step
def _read_span(extents: Extents, index: int, head: int, span: Span) -> bool:
    start, stop, lengths = 0, extents.capacity, extents.lengths
    if extents.starts.address:
        start, stop = entry(extents.starts, index, 0), entry(extents.starts, index + 1, 0)
    span.start, span.capacity = start, stop - start
    span.length = integer_at(lengths, row_address(lengths, index, head, 0)) if lengths.address else span.capacity
    return start <= stop <= extents.capacity and 0 <= span.length <= min(span.capacity, extents.limit)
