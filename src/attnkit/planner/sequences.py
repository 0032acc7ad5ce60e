"""Reads the lengths of a call and checks them, and its block table, at native speed.

`problem.lengths` states the same rules, and words the error when one is broken.
"""

from attnkit.planner.records import Extents, Job, Span
from attnkit.problem.element import Element
from attnkit.problem.recipe import HEADER
from attnkit.runtime.instructions import ceil_div, pointer
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Int32s
from attnkit.runtime.strided import Strided, integer_at, row_address


@step
def read_sequences(job: Job) -> bool:
    if not (_starts_cover(job.queries, job.batch) and _starts_cover(job.keys, job.batch)):
        return False
    for index in range(job.batch):
        sequence = job.sequences[index]
        if not (_read_span(job.queries, index, sequence.queries) and _read_span(job.keys, index, sequence.keys)):
            return False
        if job.recipe.address and not (
            entry(job.recipe, HEADER + 2 * index, 0) == sequence.queries.length
            and entry(job.recipe, HEADER + 2 * index + 1, 0) == sequence.keys.length
        ):
            return False
        if job.page_size and not _pages_exist(job, index, ceil_div(sequence.keys.length, job.page_size)):
            return False
    return True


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
def _read_span(extents: Extents, index: int, span: Span) -> bool:
    start, stop = 0, extents.capacity
    if extents.starts.address:
        start, stop = entry(extents.starts, index, 0), entry(extents.starts, index + 1, 0)
    span.start, span.capacity = start, stop - start
    span.length = entry(extents.lengths, index, 0) if extents.lengths.address else span.capacity
    return start <= stop <= extents.capacity and 0 <= span.length <= min(span.capacity, extents.limit)
