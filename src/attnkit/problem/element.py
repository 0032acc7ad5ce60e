"""How one number is stored."""

from enum import IntEnum

import torch


class Element(IntEnum):
    FLOAT16 = 1
    BFLOAT16 = 2
    FLOAT32 = 3
    FLOAT64 = 4
    UINT8 = 5
    INT8 = 6
    INT16 = 7
    INT32 = 8
    INT64 = 9
    FLOAT8_E4M3FN = 10
    INT4 = 11  # eight in an int32, lowest nibble first
    FLOAT4 = 12  # E2M1, two in a uint8, low nibble first
    E8M0 = 13  # a byte e that means 2**(e - 127)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of a tensor that holds such numbers."""
        return _DTYPES[self]

    @property
    def size(self) -> int:
        """Bytes in one item of that tensor."""
        return _DTYPES[self].itemsize

    @property
    def per_item(self) -> int:
        return _PER_ITEM.get(self, 1)

    @staticmethod
    def of(dtype: torch.dtype) -> "Element":
        return _BY_DTYPE[dtype]


_PER_ITEM = {Element.INT4: 8, Element.FLOAT4: 2}
_BORROWED = {Element.INT4: torch.int32, Element.FLOAT4: torch.uint8, Element.E8M0: torch.uint8}
_OWN: dict[Element, torch.dtype] = {e: getattr(torch, e.name.lower()) for e in Element if e not in _BORROWED}
_DTYPES = _OWN | _BORROWED
_BY_DTYPE = {dtype: element for element, dtype in _OWN.items()} | {torch.bool: Element.UINT8}
