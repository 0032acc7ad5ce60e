"""FlashAttention's arguments as those of `attnkit.flash_attn`."""

from typing import Any

from torch import Tensor

from attnkit.compat._errors import renamed
from attnkit.ops.flash_attn import flash_attn

Window = tuple[int, int] | Tensor


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
) -> dict[str, Any]:
    reaches = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not isinstance(reaches, (tuple, list)) or len(reaches) != 2:
        raise ValueError(f"window_size is {window_size!r}, but must be a pair: keys to the left, and to the right")
    return {
        "softmax_scale": softmax_scale,
        "mask_mode": "band",
        "win_left": max(reaches[0], -1),
        "win_right": 0 if causal else max(reaches[1], -1),
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": None if s_aux is None else s_aux.float(),
    }


def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], names: dict[str, str]) -> Any:
    """`names` says what errors should call our arguments."""
    try:
        return flash_attn(q, k, v, **options)
    except ValueError as error:
        raise renamed(error, names) from None


def unpacked(name: str, packed: Tensor, parts: int, rank: int) -> tuple[Tensor, ...]:
    if packed.dim() != rank or packed.shape[-3] != parts:
        wanted = f"({'batch, ' * (rank - 4)}tokens, {parts}, heads, head size)"
        raise ValueError(f"{name} has shape {tuple(packed.shape)}, but must be {wanted}")
    return packed.unbind(-3)
