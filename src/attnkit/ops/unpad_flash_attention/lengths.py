"""The lengths of `unpad_flash_attention`, which are lists on the host: their checks, and the operands made of them."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.ops.checks import as_python, integer, is_integer
from attnkit.ops.unpad_flash_attention.options import (
    DECODERS,
    ONE_QUERY,
    WINDOWS,
    CacheType,
    Type,
    UnpadOptions,
    setting,
)
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem, Scores, Storage
from attnkit.problem.view import Addressing

Integers = Sequence[int]
COMPRESSED_COLUMNS = 128
"""The width of upstream's compressed masks, which stand for a closed form once a sequence has more keys."""


class LengthCounts(NamedTuple):
    """All that lowering needs of the lengths. It changes far less often than they do."""

    queries: int | None
    keys: int | None
    long_keys: bool
    """Whether a sequence has more than `COMPRESSED_COLUMNS` keys."""


class HostLengths(NamedTuple):
    q_seq_len: Integers | None
    kv_seq_len: Integers | None
    batch_run_status: Integers | None
    kv_share_map: Integers | None
    kv_share_len: Integers | None

    @staticmethod
    def of(given: Sequence[Any]) -> "HostLengths":
        return HostLengths._make(map(integers, HostLengths._fields, given))

    @property
    def counts(self) -> LengthCounts:
        queries, keys = self.q_seq_len, self.kv_seq_len
        long_keys = bool(keys and max(keys) > COMPRESSED_COLUMNS)
        return LengthCounts(None if queries is None else len(queries), None if keys is None else len(keys), long_keys)


def integers(name: str, given: Any) -> Integers | None:
    """Read a list, a tuple, an array or a tensor of integers. One without entries counts as None."""
    if given is None or is_empty(given):
        return None
    listed = as_python(name, given)
    if not isinstance(listed, (list, tuple, range)):
        raise ValueError(f"{name} is {listed!r}, but must be a sequence of integers")
    try:
        return tuple(array("q", listed)) or None  # the array refuses what is not an integer
    except (TypeError, OverflowError):
        index = next(index for index, entry in enumerate(listed) if not is_integer(entry) or abs(entry) >= 2**63)
        raise ValueError(f"{name}[{index}] is {listed[index]!r}, but must be a 64-bit integer") from None


def is_empty(argument: Any) -> bool:
    """Whether this is a tensor without elements, which counts as None."""
    return isinstance(argument, Tensor) and argument.numel() == 0


def razor_lengths(options: UnpadOptions) -> tuple[int, int]:
    frame = options.razor_len
    return options.tile_q * frame + options.text_q_len, options.tile_kv * frame + options.text_kv_len


def length_operands(problem: AttentionProblem, options: UnpadOptions, given: HostLengths) -> dict[str, Tensor]:
    batch, storage = problem.batch, problem.storage
    queries, keys = _with_defaults(given, batch, options)
    heads = len(keys) // batch if batch else 1
    operands = {"q_starts" if storage.queries.starts else "q_seq_len": _checked_queries(queries, storage)}
    shared = _shared_keys(given, storage, batch, options)
    if _is_ring(options):
        keys = [min(length, options.window_size) for length in keys]
    if storage.keys.starts:
        operands["kv_starts"] = _starts("kv_seq_len", keys, "k", storage.keys.capacity)
    else:
        _check_room(keys, heads, shared, storage)
    if options.type == Type.PREFIX_CACHE:
        _check_new_tokens(queries, keys, heads)
    _check_coverage(problem.scores, queries, keys, options)

    chosen = given.kv_share_map
    if (status := given.batch_run_status) is not None:
        _check_count("batch_run_status", status, batch, "sequences")
        keys = [length if status[index // heads] else 0 for index, length in enumerate(keys)]
        chosen = chosen and [prefix if runs else -1 for prefix, runs in zip(chosen, status, strict=True)]
    operands["kv_seq_len"] = keys
    if storage.prefixes:
        operands |= {"kv_share_map": chosen or (), "kv_share_len": given.kv_share_len or ()}
    # A spare entry, because a buffer must not be empty.
    return {name: torch.frombuffer(array("q", [*entries, 0]), dtype=torch.int64) for name, entries in operands.items()}


def _with_defaults(given: HostLengths, batch: int, options: UnpadOptions) -> tuple[Integers, Integers]:
    fixed: tuple[int | None, int | None] = (1 if options.type in ONE_QUERY else None, None)
    if options.type == Type.RAZOR_FUSION:
        fixed = razor_lengths(options)
    sides = []
    for name, lengths, only in zip(HostLengths._fields, (given.q_seq_len, given.kv_seq_len), fixed, strict=False):
        if lengths is None and only is not None:
            lengths = [only] * batch
        least, most = (0, MAX_LENGTH) if only is None else (only, min(only, MAX_LENGTH))
        if lengths and not least <= min(lengths) <= max(lengths) <= most:
            index = next(index for index, length in enumerate(lengths) if not least <= length <= most)
            wanted = f"{only} when {setting('type', options.type)}" if least == most else f"from 0 to {MAX_LENGTH}"
            raise ValueError(f"{name}[{index}] is {lengths[index]}, but must be {wanted}")
        sides.append(lengths)
    queries, keys = sides
    return (keys if queries is None else queries) or (), keys or ()


def _checked_queries(queries: Integers, storage: Storage) -> Integers:
    """Return the query lengths, or their starts if the queries are packed."""
    capacity = storage.queries.capacity
    if storage.queries.starts:
        return _starts("q_seq_len", queries, "q", capacity)
    if (longest := max(queries, default=0)) > capacity:
        raise ValueError(f"q_seq_len[{queries.index(longest)}] is {longest}, but q has room for {capacity} tokens")
    return queries


def _starts(name: str, lengths: Integers, tensor: str, tokens: int) -> Integers:
    starts = list(accumulate(lengths, initial=0))
    if starts[-1] != tokens:
        raise ValueError(f"{name}, given or by default, adds up to {starts[-1]} tokens, but {tensor} has {tokens}")
    return starts


def _check_count(name: str, entries: Integers | None, count: int, of: str) -> Integers:
    if len(entries or ()) != count:
        raise ValueError(f"{name} has {len(entries or ())} entries, but must have one for each of the {count} {of}")
    return entries or ()


def _shared_keys(given: HostLengths, storage: Storage, batch: int, options: UnpadOptions) -> Integers | None:
    """Return how many keys of each sequence are in a shared prefix."""
    if not (storage.prefixes or given.kv_share_map or given.kv_share_len):
        return None
    if options.type != Type.RELAY:
        name = "kv_share_map" if given.kv_share_map else "kv_share_len"
        raise ValueError(f"{name} is given, but must be None when {setting('type', options.type)}")
    segments = storage.prefixes.segments if storage.prefixes else ()
    lengths = _check_count("kv_share_len", given.kv_share_len, len(segments), "tensors in k_share_tensor_list")
    for index, (length, segment) in enumerate(zip(lengths, segments, strict=True)):
        integer(f"kv_share_len[{index}]", length, 0, segment.k.shape.token)
    chosen = _check_count("kv_share_map", given.kv_share_map, batch, "sequences")
    for index, prefix in enumerate(chosen):
        if not -1 <= prefix < len(segments):
            raise ValueError(f"kv_share_map[{index}] is {prefix}, but must be -1 or below {len(segments)}")
    return [lengths[prefix] if prefix >= 0 else 0 for prefix in chosen]


def _check_room(keys: Integers, heads: int, shared: Integers | None, storage: Storage) -> None:
    if not (storage.listed or shared) and max(keys, default=0) <= storage.keys.capacity:
        return
    for index, length in enumerate(keys):
        k = storage.listed[index // heads].k if storage.listed else storage.k
        least = shared[index // heads] if shared else 0
        room = storage.keys.capacity if storage.block_table else k.shape.token
        if length < least:
            raise ValueError(f"kv_seq_len[{index}] is {length}, but must count the {least} shared keys")
        if length > least + room:
            held = f"{(storage.block_table or k).name} has room for {room}{f' after {least} shared' if least else ''}"
            raise ValueError(f"kv_seq_len[{index}] needs {length} keys, but {held}")


def _check_new_tokens(queries: Integers, keys: Integers, heads: int) -> None:
    for index, length in enumerate(keys):
        if (new := queries[index // heads]) > length:
            raise ValueError(f"q_seq_len[{index // heads}] is {new}, but must not pass kv_seq_len[{index}], {length}")


def _check_coverage(scores: Scores, queries: Integers, keys: Integers, options: UnpadOptions) -> None:
    dense = scores.bias or scores.hidden
    if not (dense or scores.distance_bias or scores.factors):
        return
    longest = max(keys, default=0)
    rows = {Addressing.PADDED: max(queries, default=0), Addressing.PACKED: sum(queries), Addressing.DIAGONAL: longest}
    if dense and (dense.shape.token < rows[dense.addressing] or dense.channels < longest):
        held = f"{dense.shape.token} rows of {dense.channels} keys"
        raise ValueError(f"mask has {held}, but the lengths need {rows[dense.addressing]} of {longest}")
    if scores.distance_bias and scores.distance_bias.shape.token < longest:
        raise ValueError(f"mask has {scores.distance_bias.shape.token} rows, but a sequence has {longest} keys")
    if (logn := scores.factors) and options.type not in ONE_QUERY and logn.shape.token < rows[logn.addressing]:
        raise ValueError(f"logn has {logn.shape.token} factors, but the lengths need {rows[logn.addressing]}")


def _is_ring(options: UnpadOptions) -> bool:
    """Whether the cache is a ring. All its slots are in the window, in any order, so it is just a short sequence."""
    return options.cache_type == CacheType.CYCLE and options.type in DECODERS and options.mask_type in WINDOWS
