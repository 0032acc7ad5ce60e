"""The rules for the contents of lengths, block tables and key indices, with the error for each.

The first three functions are the rules, and the CPU's planner compiles them for its own fast check, so they keep to the
subset of Python that kernels use. It takes its limits from `query_limits` and `key_limits` too. The rest applies the
rules in Python: for the other backends and the operators, and to word the error when the planner's check fails.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from attnkit.problem.attention import END_OF_LIST, MAX_LENGTH, AttentionProblem, Extents, Scores, Storage
from attnkit.problem.recipe import HEADER, Sizes, checked_tuning
from attnkit.problem.view import Addressing, Operands, Varies, View


def start_is_valid(start: int, before: int, index: int, batch: int, tokens: int) -> bool:
    """The starts of packed sequences begin at 0, never fall, and end at the token count."""
    return before <= start and (index > 0 or start == 0) and (index < batch or start == tokens)


def length_is_valid(length: int, room: int) -> bool:
    return 0 <= length <= room


def page_margin(page: int, pages: int) -> int:
    """Return a number that is negative unless the page exists. A whole row of them can be joined with `|`."""
    return page | (pages - 1 - page)


class Span(NamedTuple):
    """The tokens of one sequence."""

    start: int
    length: int
    capacity: int


def checked_spans(problem: AttentionProblem, operands: Operands, head: int = 0) -> list[tuple[Span, Span]]:
    """Return the queries and the keys of each sequence; if KV heads have lengths of their own, for that `head`."""
    storage = problem.storage
    queries = spans_of(storage.queries, problem.batch, operands)
    keys = spans_of(storage.keys, problem.batch, operands, head)
    if storage.block_table is not None:
        _check_pages(storage.block_table, storage.k, keys, operands)
    _check_limits(query_limits(problem), queries, "queries")
    _check_limits(key_limits(problem), keys, "keys")
    spans = list(zip(queries, keys, strict=True))
    if key_indices := problem.visibility.key_indices:
        _check_key_indices(key_indices, spans, operands)
    if recipe := problem.schedule.recipe:
        _check_plan(recipe, recipe.on(operands).flatten().tolist(), problem, spans)
    return spans


def checked_spans_by_head(problem: AttentionProblem, operands: Operands) -> list[list[tuple[Span, Span]]]:
    """Return `checked_spans` for each KV head if they have lengths of their own, and otherwise once."""
    lengths = problem.storage.keys.lengths
    return [checked_spans(problem, operands, head) for head in range(lengths.shape.head if lengths else 1)]


def spans_of(extents: Extents, batch: int, operands: Operands, head: int = 0) -> list[Span]:
    if extents.starts is None:
        spans = [Span(0, extents.capacity, extents.capacity)] * batch
    else:
        starts = _checked_starts(extents.starts, extents.capacity, operands)
        spans = [Span(start, stop - start, stop - start) for start, stop in pairwise(starts)]
    if extents.lengths is not None:
        for b, length in enumerate(extents.lengths.on(operands)[:, head].flatten().tolist()):
            if not length_is_valid(length, spans[b].capacity):
                room = f"the {spans[b].capacity} tokens that the sequence has room for"
                raise ValueError(f"{extents.lengths.name}[{b}] is {length}, but must be from 0 to {room}")
            spans[b] = spans[b]._replace(length=length)
    for b, span in enumerate(spans):
        if span.length > MAX_LENGTH:
            given = next((view.name for view in (extents.lengths, extents.starts) if view), "the shape of q or k")
            raise ValueError(f"by {given}, sequence {b} has {span.length} tokens, but the limit is {MAX_LENGTH}")
    return spans


def checked_lengths(extents: Extents, batch: int, operands: Operands) -> ArrayLike:
    """Return the lengths of one side, checked all at once. `spans_of` is many times slower, but words the error."""
    starts, used = (view and operands[view.name].numpy(force=True) for view in (extents.starts, extents.lengths))
    room = np.full(batch, extents.capacity) if starts is None else np.diff(starts)
    lengths = room if used is None else used
    from_zero = starts is None or starts[0] == starts.min() == 0
    if from_zero and ((lengths >= 0) & (lengths <= np.minimum(room, MAX_LENGTH))).all():
        return lengths
    return [span.length for span in spans_of(extents, batch, operands)]


def _checked_starts(view: View, tokens: int, operands: Operands) -> list[int]:
    starts = view.on(operands).flatten().tolist()
    for b, (before, start) in enumerate(pairwise([0, *starts])):
        if not start_is_valid(start, before, b, len(starts) - 1, tokens):
            rule = f"not be below the {before} before it" if start < before else f"end at the token count, {tokens}"
            raise ValueError(f"{view.name}[{b}] is {start}, but must {'be 0' if b == 0 and start else rule}")
    return starts


def _check_pages(table: View, cache: View, keys: list[Span], operands: Operands) -> None:
    pages, page_size = cache.shape.outer, cache.shape.token
    for b, (row, span) in enumerate(zip(table.on(operands), keys, strict=True)):
        for column, page in enumerate(row.flatten()[: -(-span.length // page_size)].tolist()):
            if page_margin(page, pages) < 0:
                raise ValueError(f"{table.name}[{b}, {column}] is {page}, but the cache has {pages} pages")


def _check_key_indices(view: View, spans: list[tuple[Span, Span]], operands: Operands) -> None:
    for b, (queries, keys) in enumerate(spans):
        lists = view.on(operands)[b if view.shape.outer > 1 else 0].narrow(1, queries.start, queries.length)[:, :, 0]
        is_bad = ((lists < 0) | (lists >= keys.length)) & ((lists == END_OF_LIST).cumsum(-1) == 0)
        if is_bad.any():
            head, query, entry = is_bad.nonzero()[0].tolist()
            raise ValueError(
                f"{view.name} holds {int(lists[head, query, entry])} in entry {entry} for query {query} of sequence "
                f"{b}, but must hold -1 or the position of one of that sequence's {keys.length} keys"
            )


class Limit(NamedTuple):
    """A tensor that has entries for only so many queries, or keys, of a sequence."""

    name: str
    tokens: int


def query_limits(problem: AttentionProblem) -> list[Limit]:
    per_row = problem.scores.hidden, problem.scores.bias, problem.visibility.key_ranges
    by_position = (view for view in per_row if view and view.addressing is Addressing.PADDED)
    limits = [Limit(view.name, view.shape.token) for view in by_position if view.shape.token != 1]
    if (blocks := problem.visibility.block_map) and blocks.tiles.shape.token != 1:
        limits.append(Limit(blocks.tiles.name, blocks.tiles.shape.token * blocks.queries))
    return limits


def key_limits(problem: AttentionProblem) -> list[Limit]:
    limits = [Limit(view.name, view.channels) for view in (problem.scores.hidden, problem.scores.bias) if view]
    if blocks := problem.visibility.block_map:
        limits.append(Limit(blocks.tiles.name, blocks.tiles.channels * blocks.keys))
    for scales in (problem.storage.k_scales, problem.storage.v_scales):
        if scales and scales.varies is not Varies.BY_CHANNEL and scales.scale.addressing is not Addressing.PAGED:
            limits.append(Limit(scales.scale.name, scales.scale.shape.token * scales.tokens_per_scale))
    return limits


def check_lengths_in_shapes(problem: AttentionProblem) -> None:
    """Check what can be checked without reading a tensor: the sides whose sequences all fill their capacity."""
    storage = problem.storage
    for extents, limits, tokens in ((storage.queries, query_limits, "queries"), (storage.keys, key_limits, "keys")):
        if extents.starts is None and extents.lengths is None:
            _check_limits(limits(problem), spans_of(extents, min(problem.batch, 1), {}), tokens)


def _check_limits(limits: list[Limit], spans: list[Span], tokens: str) -> None:
    longest = max((span.length for span in spans), default=0)
    for limit in limits:
        if limit.tokens < longest:
            raise ValueError(f"{limit.name} covers {limit.tokens} {tokens}, but a sequence has {longest}")


def _check_plan(recipe: View, words: list[int], problem: AttentionProblem, spans: list[tuple[Span, Span]]) -> None:
    checked_tuning(recipe.name, words, Sizes.of(problem))
    for b, (queries, keys) in enumerate(spans):
        planned = tuple(words[HEADER + 2 * b : HEADER + 2 * b + 2])
        if planned != (queries.length, keys.length):
            raise ValueError(
                f"{recipe.name} was planned for {planned[0]} queries and {planned[1]} keys in sequence {b}, "
                f"but the call has {queries.length} and {keys.length}"
            )


# Lengths that an operator gets as lists on the host, in the argument `name`. It checks them on every device.


def starts_of_listed(name: str, lengths: Sequence[int], packed: View) -> list[int]:
    """Return where each sequence starts in a packed tensor, and then the total, which must be its token count."""
    starts, tokens = list(accumulate(lengths, initial=0)), packed.shape.token
    if starts[-1] != tokens:
        raise ValueError(f"{name}, given or by default, adds up to {starts[-1]} tokens, but {packed.name} has {tokens}")
    return starts


def check_listed_queries(name: str, queries: Sequence[int], q: View) -> None:
    """Check that a padded q has room for the queries."""
    if (longest := max(queries, default=0)) > q.shape.token:
        raise ValueError(f"{name}[{queries.index(longest)}] is {longest}, but q has room for {q.shape.token} tokens")


def check_listed_keys(
    name: str, keys: Sequence[int], heads: int, shared: Sequence[int] | None, storage: Storage
) -> None:
    """Check that each sequence, which has `heads` lengths, has room for its keys after the `shared` ones."""
    if not (storage.listed or shared) and max(keys, default=0) <= storage.keys.capacity:
        return
    for index, length in enumerate(keys):
        k = storage.listed[index // heads].k if storage.listed else storage.k
        least = shared[index // heads] if shared else 0
        room = storage.keys.capacity if storage.block_table else k.shape.token
        if length < least:
            raise ValueError(f"{name}[{index}] is {length}, but must count the {least} shared keys")
        if length > least + room:
            held = f"{(storage.block_table or k).name} has room for {room}{f' after {least} shared' if least else ''}"
            raise ValueError(f"{name}[{index}] needs {length} keys, but {held}")


def check_listed_coverage(scores: Scores, queries: Sequence[int], keys: Sequence[int], factor_per_row: bool) -> None:
    """Check that the tensors of the score options have an entry for every query and key."""
    dense, table, factors = scores.bias or scores.hidden, scores.distance_bias, scores.factors
    if not (dense or table or factors):
        return
    longest = max(keys, default=0)
    rows = {Addressing.PADDED: max(queries, default=0), Addressing.PACKED: sum(queries), Addressing.DIAGONAL: longest}
    if dense and (dense.shape.token < rows[dense.addressing] or dense.channels < longest):
        held = f"{dense.shape.token} rows of {dense.channels} keys"
        raise ValueError(f"{dense.name} has {held}, but the lengths need {rows[dense.addressing]} of {longest}")
    if table and table.shape.token < longest:
        raise ValueError(f"{table.name} has {table.shape.token} rows, but a sequence has {longest} keys")
    if factors and factor_per_row and factors.shape.token < (needed := rows[factors.addressing]):
        raise ValueError(f"{factors.name} has {factors.shape.token} factors, but the lengths need {needed}")
