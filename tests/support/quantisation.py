"""The ways in which quantised tensors are stored."""

from typing import NamedTuple

import torch

FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FLOAT4 = torch.cat([FLOAT4, -FLOAT4])
INT4 = torch.tensor([*range(8), *range(-8, 0)]).float()
DTYPES = {"int8": torch.int8, "int4": torch.int32, "fp8": torch.float8_e4m3fn, "fp4": torch.uint8}


def packed(nibbles, dtype):
    """Along the last axis, lowest nibble first."""
    places = _nibble_places(dtype)
    return (nibbles.unflatten(-1, (nibbles.shape[-1] // len(places), len(places))) * places).sum(-1).to(dtype)


def _nibble_places(dtype):
    return 16 ** torch.arange(2 * dtype.itemsize)


def values(stored):
    """The numbers in a tensor, before any offset or scale."""
    if stored.dtype not in (torch.int32, torch.uint8):
        return stored.float()
    nibbles = (stored.long()[..., None] // _nibble_places(stored.dtype) % 16).flatten(-2)
    return (INT4 if stored.dtype == torch.int32 else FLOAT4)[nibbles]


class Scheme(NamedTuple):
    """How the tensors of a call are quantised."""

    stored: str
    k_mode: int
    v_mode: int
    offsets: bool = False
    per_tensor: bool = False
    """In mode 0, rather than per channel."""
    q_mode: int | None = None

    def __str__(self):
        modes = "".join(
            f" {side}{mode}" for side, mode in zip("qkv", (self.q_mode, *self[1:3]), strict=True) if mode is not None
        )
        return self.stored + modes + " per tensor" * self.per_tensor + " offsets" * self.offsets

    def allows(self, layout_q, layout_kv):
        if self.v_mode in (4, 5) and not layout_kv.startswith("PA_"):
            return False
        if (self.v_mode in (1, 3, 6, 7) and layout_kv == "TND") or (self.q_mode == 7 and layout_q == "TND"):
            return False
        return layout_kv != "PA_NZ" or self.stored in ("int8", "fp8")

    def channel_multiple(self, layout_kv):
        return 32 if layout_kv == "PA_NZ" or self.stored == "fp4" else 8 if self.stored == "int4" else 1


SCHEMES = [
    *(
        Scheme(stored, *modes, offsets, per_tensor)
        for stored in ("int8", "int4", "fp8")
        for modes in (*((mode, mode) for mode in range(6)), (0, 1))
        for offsets in ((False,) if stored == "fp8" else (False, True))
        for per_tensor in ((False, True) if modes[0] == 0 else (False,))
    ),
    Scheme("fp4", 6, 6),
    *(Scheme(stored, 0, 0, per_tensor=True, q_mode=q_mode) for stored in ("int8", "fp8") for q_mode in (0, 3)),
    Scheme("fp8", 7, 7, q_mode=7),
]
"""All that are defined."""

TYPICAL_SCHEMES = [
    Scheme("int8", 0, 0, offsets=True),
    Scheme("int8", 5, 5, offsets=True),
    Scheme("int4", 0, 1, offsets=True),
    Scheme("fp8", 3, 3),
    Scheme("fp4", 6, 6),
    Scheme("int8", 0, 0, per_tensor=True, q_mode=3),
    Scheme("fp8", 7, 7, q_mode=7),
]
"""Between them, every stored type and every way that a scale can vary."""
