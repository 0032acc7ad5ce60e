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

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of a tensor that holds such numbers."""
        return getattr(torch, self.name.lower())

    @property
    def size(self) -> int:
        """Bytes in one item of that tensor."""
        return self.dtype.itemsize

    @staticmethod
    def of(dtype: torch.dtype) -> "Element":
        return _BY_DTYPE[dtype]


_BY_DTYPE = {element.dtype: element for element in Element} | {torch.bool: Element.UINT8}
