"""Conversion between padded and packed batches."""

from typing import Any

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input[indices], input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Return the kept rows, their indices, `cu_seqlens`, the longest length, and the tokens that each sequence uses.

    Tokens of `unused_mask` are kept, but not used.
    """
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, indices = kept.sum(-1, dtype=torch.int32), kept.flatten().nonzero().flatten()
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest: Any = lengths.max().item()
    return hidden_states.flatten(0, 1)[indices], indices, starts, longest, attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_before_2_7(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    return unpad_input(hidden_states, attention_mask)[:4]


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Return the first four results of `unpad_input`, where each row of the mask lists its sequences' lengths."""
    positions = torch.arange(attention_mask_in_length.shape[-1], device=attention_mask_in_length.device)
    rows, indices, *_ = unpad_input(hidden_states, positions < attention_mask_in_length.sum(-1, keepdim=True))
    lengths = attention_mask_in_length[attention_mask_in_length != 0]
    return rows, indices, torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)), int(lengths.max())
