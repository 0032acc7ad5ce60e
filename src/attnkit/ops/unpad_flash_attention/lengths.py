"""The lengths of `unpad_flash_attention`, which are lists on the host, and the operands that are made of them.

The rules of the attention types are here. Whether the lengths fit the tensors is for `problem.lengths` to say.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.ops.checks import as_python, integer, is_integer
from attnkit.ops.unpad_flash_attention.options import CacheType, Type, UnpadOptions, setting
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem, Storage
from attnkit.problem.lengths import check_listed_coverage, check_listed_keys, check_listed_queries, starts_of_listed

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
    """Check the lengths of a call against its problem, and return the operands that hold them."""
    batch, storage = problem.batch, problem.storage
    queries, keys = _with_defaults(given, batch, options)
    heads = len(keys) // batch if batch else 1
    operands: dict[str, Integers] = {}
    if storage.queries.starts:
        operands["q_starts"] = starts_of_listed("q_seq_len", queries, storage.q)
    else:
        check_listed_queries("q_seq_len", queries, storage.q)
        operands["q_seq_len"] = queries
    shared = _shared_keys(given, storage, batch, options)
    if _is_ring(options):
        keys = [min(length, options.window_size) for length in keys]
    if storage.keys.starts:
        operands["kv_starts"] = starts_of_listed("kv_seq_len", keys, storage.k)
    else:
        check_listed_keys("kv_seq_len", keys, heads, shared, storage)
    if options.type == Type.PREFIX_CACHE:
        _check_new_tokens(queries, keys, heads)
    check_listed_coverage(problem.scores, queries, keys, factor_per_row=not options.has_one_query)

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
    fixed: tuple[int | None, int | None] = (1 if options.has_one_query else None, None)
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


def _check_new_tokens(queries: Integers, keys: Integers, heads: int) -> None:
    for index, length in enumerate(keys):
        if (new := queries[index // heads]) > length:
            raise ValueError(f"q_seq_len[{index // heads}] is {new}, but must not pass kv_seq_len[{index}], {length}")


def _is_ring(options: UnpadOptions) -> bool:
    """Whether the cache is a ring. All its slots are in the window, in any order, so it is just a short sequence."""
    return options.cache_type == CacheType.CYCLE and options.is_decoder and options.has_window
