"""What a plan is made from, and the form in which it travels: one int64 tensor.

Work tiles follow from a recipe in microseconds, so a backend derives them again rather than trust ranges in a tensor.
The tensor holds a `Sizes`, a `Tuning`, and then (Lq, Lkv) for each sequence, so its size depends only on the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from attnkit.problem.attention import MAX_LENGTH, AttentionProblem, RowOrder

MAX_WORKERS = 4096
MAX_SEQUENCES = 2**20
_MASK_FIELDS = ("left_reach", "right_reach", "top_left")


class Sizes(NamedTuple):
    """What a call must share with its plan."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    head_dim_v: int
    left_reach: int
    right_reach: int
    top_left: int
    """Whether the reaches count from the diagonal through the top left, rather than the bottom right."""

    @staticmethod
    def of(problem: AttentionProblem) -> "Sizes":
        storage, visibility = problem.storage, problem.visibility
        heads = storage.q.shape.head, storage.k.shape.head
        return Sizes(*heads, storage.key_channels, storage.v.channels, visibility.left, visibility.right, top_left=0)

    def mask_in_words(self) -> str:
        left, right = ("all" if reach >= MAX_LENGTH else reach for reach in (self.left_reach, self.right_reach))
        if left == right == "all":
            return "no mask"
        band = "causal" if (left, right) == ("all", 0) else f"a band of {left} keys before and {right} after"
        return f"{band} from the {'top left' if self.top_left else 'bottom right'}"


class Tuning(NamedTuple):
    """What only changes how the work is cut."""

    workers: int
    row_order: int
    query_bits: int
    key_bits: int


HEADER = len(Sizes._fields) + len(Tuning._fields)


def write_recipe(sizes: Sizes, tuning: Tuning, q_lens: ArrayLike, kv_lens: ArrayLike) -> torch.Tensor:
    lengths = np.array([q_lens, kv_lens], dtype=np.int64)
    if sizes.top_left and np.array_equal(*lengths):  # the two diagonals are one, and calls know only the other
        sizes = sizes._replace(top_left=0)
    return torch.from_numpy(np.concatenate([np.array([*sizes, *tuning], dtype=np.int64), lengths.T.ravel()]))


def read_header(words: Sequence[int]) -> tuple[Sizes, Tuning]:
    return Sizes(*words[: len(Sizes._fields)]), Tuning(*words[len(Sizes._fields) : HEADER])


def checked_tuning(name: str, words: Sequence[int], call: Sizes) -> Tuning:
    """Return the tuning of a recipe. Raise unless the recipe is well formed, and was made for such a call."""
    sizes, tuning = read_header(words)
    for field, planned, given in zip(Sizes._fields, sizes, call, strict=True):
        if planned != given and field in _MASK_FIELDS:
            masks = f"{sizes.mask_in_words()}, but the call's is {call.mask_in_words()}"
            raise ValueError(f"{name} was planned for another mask: {masks}")
        if planned != given:
            raise ValueError(
                f"{name} was planned for another size: its {field} is {planned}, but the call's is {given}"
            )
    bits = tuning.query_bits, tuning.key_bits
    if not (
        0 < tuning.workers <= MAX_WORKERS and tuning.row_order in (*RowOrder,) and 0 < min(bits) <= max(bits) <= 32
    ):
        raise ValueError(f"{name} holds {tuning}, so it is not a plan")
    return tuning
