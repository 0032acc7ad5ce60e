"""Corrections to Triton's interpreter, so that it runs the very text that is compiled. They last for one launch.

As it comes, it truncates to bfloat16, multiplies bfloat16's bits as integers, loses float8's NaN, and keeps the
program's index in a global. It also spends most of its time patching the language again at every call of a function.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle, interpreter_builder

_KEPT_AS_BITS = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
_lock = threading.Lock()


def _cast(source: TensorHandle, wanted: tl.dtype, rounding: Any = None) -> TensorHandle:
    if kept := _KEPT_AS_BITS.get(source.dtype.scalar.name):
        source = TensorHandle(torch.from_numpy(source.data.copy()).view(kept[0]).float().numpy(), tl.float32)
    if kept := _KEPT_AS_BITS.get(wanted.scalar.name):
        return TensorHandle(torch.from_numpy(source.data.copy()).to(kept[0]).view(kept[1]).numpy(), wanted.scalar)
    return InterpreterBuilder.cast_impl(interpreter_builder, source, wanted)


def _dot(a: TensorHandle, b: TensorHandle, acc: TensorHandle, *precision: Any) -> TensorHandle:
    """Multiply row by row. In NumPy's GEMM, unlike a GPU's, a row's bits depend on its place in the tile."""
    rows = _cast(a, acc.dtype).data[..., None, :] @ _cast(b, acc.dtype).data[..., None, :, :]
    return TensorHandle(rows[..., 0, :] + acc.data, acc.dtype.scalar)


def _call(function: InterpretedFunction, *arguments: Any, **keywords: Any) -> Any:
    return function.rewrite()(*arguments, **keywords)


@contextmanager
def corrected() -> Iterator[None]:
    options = replace(interpreter_builder.options, sanitize_overflow=False)  # it computes checks that it never makes
    with (
        _lock,
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
        patch.multiple(interpreter_builder, cast_impl=_cast, create_fp_to_fp=_cast, create_dot=_dot, options=options),
        patch.object(InterpretedFunction, "__call__", _call),
    ):
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        standard_library = interpreter._patch_lang(tl.sum.fn)
        try:
            yield
        finally:
            standard_library.restore()
