"""The arguments that are lists of integers on the host."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attnkit.ops.checks import as_python, is_integer
from attnkit.ops.unpad_flash_attention.masks import COMPRESSED_COLUMNS
from attnkit.ops.unpad_flash_attention.options import Options

Integers = Sequence[int]


class Counts(NamedTuple):
    """All that lowering needs of the lengths. It changes far less often than they do."""

    queries: int | None
    keys: int | None
    long_keys: bool


class Lengths(NamedTuple):
    q_seq_len: Integers | None
    kv_seq_len: Integers | None
    batch_run_status: Integers | None
    kv_share_map: Integers | None
    kv_share_len: Integers | None

    @staticmethod
    def of(given: Sequence[Any]) -> "Lengths":
        return Lengths._make(map(integers, Lengths._fields, given))

    @property
    def counts(self) -> Counts:
        queries, keys = self.q_seq_len, self.kv_seq_len
        long_keys = bool(keys and max(keys) > COMPRESSED_COLUMNS)
        return Counts(None if queries is None else len(queries), None if keys is None else len(keys), long_keys)


def integers(name: str, given: Any) -> Integers | None:
    """From a list, a tuple, an array or a tensor. One without entries counts as None."""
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
    """A tensor without elements counts as None."""
    return isinstance(argument, Tensor) and argument.numel() == 0


def razor_lengths(options: Options) -> tuple[int, int]:
    frame = options.razor_len
    return options.tile_q * frame + options.text_q_len, options.tile_kv * frame + options.text_kv_len
