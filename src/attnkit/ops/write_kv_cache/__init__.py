"""New keys and values, into the slots of a paged cache."""

from torch import Tensor

from attnkit.ops.dispatch import present
from attnkit.ops.write_kv_cache.lower import SCALES
from attnkit.ops.write_kv_cache.operator import call

_OPTIONAL = ("v", "v_cache", "positions", *SCALES)


def write_kv_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    layout_kv: str = "PA_BBND",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_offset: Tensor | None = None,
    v_offset: Tensor | None = None,
    k_quant_mode: int = 0,
    v_quant_mode: int = 0,
    positions: Tensor | None = None,
) -> None:
    """Store tokens in place, so that `flash_attn` with the same layout and scale arguments reads them back.

    Args:
        k: Keys, (T, Nkv, D); float16, bfloat16 or float32, with any strides.
        v: Values, (T, Nkv, Dv), or None if the cache holds keys alone, as in MLA.
        k_cache: A paged cache with any strides: of any of those dtypes, or quantised as `flash_attn` takes it.
        v_cache: The same for v, or None with it.
        slots: (T,) int32 or int64: page * page size + offset. A token with a negative slot is skipped, and of
            several with one slot the last stays.
        layout_kv: "PA_BBND", "PA_BNBD" or "PA_NZ".
        k_scale: For a quantised cache. Read in modes 0, 2 and 7; computed and written in the others.
        v_scale: The same for v.
        k_offset: Likewise read or written. With it, computed scales are asymmetric.
        v_offset: The same for v.
        k_quant_mode: As in `flash_attn`.
        v_quant_mode: The same for v.
        positions: (T, 2) int32 or int64: each token's sequence, and its position in that. For modes 1, 3, 6 and 7.

    Example:
        k_cache, v_cache = torch.empty(2, 64, 16, 8, 128)  # 64 pages of 16 tokens
        attnkit.write_kv_cache(k, v, k_cache, v_cache, slots=torch.tensor([35, 36, 512]))
    """
    optional = present(_OPTIONAL, (v, v_cache, positions, k_scale, k_offset, v_scale, v_offset))
    tensors = {"k": k, "k_cache": k_cache, "slots": slots, **optional}
    call(tensors, (layout_kv, k_quant_mode, v_quant_mode))
