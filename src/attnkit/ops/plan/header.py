"""The checks that both ways of planning share."""

from typing import Any

from attnkit.ops.checks import integer
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.problem.recipe import MAX_SEQUENCES


def checked_batch(batch_size: Any) -> int:
    return integer("batch_size", batch_size, 0, MAX_SEQUENCES)


def check_sequences(name: str, count: int) -> None:
    """`count` is how many sequences the argument has lengths for, at the least."""
    if count > MAX_SEQUENCES:
        raise ValueError(f"{name} has lengths for more than {MAX_SEQUENCES} sequences, the most that a plan may have")


def checked_heads(
    names: tuple[str, str], heads: Any, kv_heads: Any, size: Any, value_size: Any
) -> tuple[int, int, int, int]:
    """The first four fields of `Sizes`. `names` are the caller's for the two head counts."""
    heads, kv_heads = (
        integer(name, count, 1, most=2**16) for name, count in zip(names, (heads, kv_heads), strict=True)
    )
    if heads % kv_heads:
        raise ValueError(f"{names[0]} is {heads}, but must be a multiple of {names[1]}, {kv_heads}")
    size = integer("head_dim", size, 1, MAX_HEAD_SIZE)
    return heads, kv_heads, size, size if value_size is None else integer("head_dim_v", value_size, 1, MAX_HEAD_SIZE)
