"""Inputs and skips for tests written for torch_npu. They need the device `npu`."""

import unittest
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["SupportedDevices", "create_common_tensor", "get_npu_device"]


def get_npu_device() -> str:
    return "npu:0"


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return uniform values and a copy of them on the device. `item` is a NumPy dtype, a format and a shape."""
    dtype, _, shape = item[:3]
    values = torch.from_numpy(np.array(np.random.uniform(minValue, maxValue, shape), dtype))
    return values, values.to(device or get_npu_device(), copy=True)


def SupportedDevices(names: Collection[str]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Skip a test unless the first ten letters of the device's name are among these."""

    def decorate(test: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(test)
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            npu = vars(torch)["npu"]
            if not npu.is_available() or npu.get_device_name(0)[:10] not in names:
                raise unittest.SkipTest(f"it runs only on {names}")
            return test(*arguments, **keywords)

        return guarded

    return decorate
