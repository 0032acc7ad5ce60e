"""The forms in which `attnkit.plan` takes lengths."""

import math
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

from attnkit.ops.checks import as_python, flag, integer
from attnkit.ops.plan.header import check_sequences, checked_batch
from attnkit.problem.attention import MAX_LENGTH
from attnkit.problem.recipe import MAX_SEQUENCES


def checked_lengths(
    q_lens: Any, kv_lens: Any, cumulative_q: Any, cumulative_kv: Any, batch_size: Any
) -> tuple[list[int], list[int]]:
    """Lq of each sequence, and Lkv."""
    cumulative = {"q_lens": flag("cumulative_q", cumulative_q), "kv_lens": flag("cumulative_kv", cumulative_kv)}
    entries = {"q_lens": _entries("q_lens", q_lens), "kv_lens": _entries("kv_lens", kv_lens)}
    # Totals that start at 0 have either a leading 0 or an empty first sequence, so they do not tell the batch size.
    unclear = [name for name, listed in entries.items() if cumulative[name] and len(listed) > 1 and listed[0] == 0]
    counts = [len(listed) for name, listed in entries.items() if len(listed) != 1 and name not in unclear]
    if batch_size is None and unclear and not counts:
        raise ValueError(f"{unclear[0]} starts with 0: give batch_size, to tell a leading 0 from an empty sequence")
    batch = (counts or [1])[0] if batch_size is None else checked_batch(batch_size)
    queries, keys = (_per_sequence(name, listed, cumulative[name], batch) for name, listed in entries.items())
    return queries, keys


def _entries(name: str, given: Any) -> list[int]:
    """Counted before they are listed: a range or an expanded tensor may have any number. One may be a leading 0."""
    check_sequences(name, math.prod(size or 1 for size in getattr(given, "shape", ())) - 1)
    listed = as_python(name, given)
    listed = list(islice(listed, MAX_SEQUENCES + 2)) if isinstance(listed, Sequence) else [listed]
    check_sequences(name, len(listed) - 1)
    return [n if type(n) is int and n >= 0 else integer(f"{name}[{index}]", n, 0) for index, n in enumerate(listed)]


def _per_sequence(name: str, entries: list[int], cumulative: bool, batch: int) -> list[int]:
    if len(entries) == 1:
        lengths = entries * batch
    elif cumulative:
        leading_zero = len(entries) == batch + 1 and entries[0] == 0
        lengths = [stop - start for start, stop in pairwise(entries if leading_zero else [0, *entries])]
    else:
        lengths = entries
    if len(lengths) != batch:
        raise ValueError(f"{name} has {len(entries)} entries, but there are {batch} sequences")
    check_sequences(name, batch)
    for index, length in enumerate(lengths):
        if not 0 <= length <= MAX_LENGTH:
            raise ValueError(
                f"{name} gives sequence {index} a length of {length}, but it must be from 0 to {MAX_LENGTH}"
            )
    return lengths
