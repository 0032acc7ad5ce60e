"""The form in which key ranges travel from `build_mask` to `attend`.

transformers lets a prepared mask through only if it is one tensor of four dimensions, so it is one of

    (B, 1, 1, 0)                causal, aligned to the bottom right
    (B, 1, Sq or 1, 2)          first and end of the keys that each query sees
    (B, 1, Skv + Sq or 1, 3)    the same, under a row for each key whose last column says whether it is hidden

Its dtype tells it from a caller's mask, which for two or three keys has the same shape.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_DTYPE = torch.uint32


def is_compact(mask: Tensor) -> bool:
    return mask.dtype == _DTYPE


def causal(batch: int, device: torch.device | str) -> Tensor:
    return torch.empty(batch, 1, 1, 0, dtype=_DTYPE, device=device)


def is_causal(mask: Tensor) -> bool:
    return mask.dtype == _DTYPE and mask.shape[-1] == 0


def pack(ranges: Tensor, hidden: Tensor | None = None) -> Tensor:
    """`ranges` is (B, Sq or 1, 2), and `hidden` a boolean (B, Skv)."""
    table = ranges.int()
    if hidden is not None:
        table = torch.cat([pad(hidden.int()[..., None], (2, 0)), pad(table, (0, 1))], dim=1)
    return table[:, None].view(_DTYPE)


def unpack(mask: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor | None]:
    """The `key_ranges` and `attn_mask` of flash_attn."""
    table = mask.view(torch.int32).squeeze(1)
    rows, columns = table.shape[-2:]
    if columns == 2 and rows in (1, queries):
        return table, None
    if columns == 3 and rows - keys in (1, queries):
        return table[:, keys:, :2], table[:, None, :keys, 2].bool()
    raise NotImplementedError(
        f"attention_mask has shape {tuple(mask.shape)}, which is not attnkit's mask for {queries} queries and {keys} "
        "keys. If the model edits its mask, pass it a dense one of four dimensions"
    )
