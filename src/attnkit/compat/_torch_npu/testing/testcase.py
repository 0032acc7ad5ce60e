"""torch_npu's base class for tests, whose comparison lets a small share of the elements be off."""

# ruff: noqa: PT009

import random
import unittest
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["TestCase", "run_tests"]

_SEED = 666
_HALVES = (torch.float16, torch.bfloat16)


def run_tests() -> None:
    unittest.main()


class TestCase(unittest.TestCase):
    def setUp(self) -> None:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(_SEED)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fail if a share above p of the elements is off by more than p, both absolutely and relatively.

        p is `prec16` for 16-bit floats, and otherwise `prec`. bfloat16 allows no such element.
        """
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            self.assertEqual(len(x), len(y), message)
            for first, second in zip(x, y, strict=True):
                self.assertRtolEqual(first, second, prec, prec16, auto_trans_dtype, message)
            return
        x, y = _on_the_cpu(x), _on_the_cpu(y)
        x = x.to(y.dtype) if auto_trans_dtype else x
        self.assertEqual((x.shape, x.dtype), (y.shape, y.dtype), message)
        self.assertTrue(torch.equal(x.isnan(), y.isnan()), message or "the NaNs differ")
        p = prec16 if x.dtype in _HALVES else prec
        if x.dtype == torch.bfloat16:
            self.assertTrue(torch.allclose(x, y, p, p, equal_nan=True), message or f"not all are within {p}")
            return
        wide = torch.promote_types(x.dtype, torch.float64)
        x, y = x.to(wide), y.to(wide)
        errors = (x - y).abs()
        relative = (errors / torch.maximum(x.abs(), y.abs())).masked_fill(errors.isinf(), torch.inf)
        off = min(int((error > p).sum()) for error in (errors, relative))
        self.assertLessEqual(off, p * x.numel(), message or f"{off} of {x.numel()} are off by more than {p}")


def _on_the_cpu(x: Any) -> Tensor:
    return x.detach().cpu() if isinstance(x, Tensor) else torch.from_numpy(np.array(x))
