"""torch_npu's dtype arguments, which take a `torch.dtype`, PyTorch's number for one, or `torch_npu.<name>`."""

from typing import Any

import torch

from attnkit.compat._errors import unimplemented

Dtype = torch.dtype | int | None

NPU_CODES = {"float32": 256, "float16": 257, "int8": 258, "int32": 259, "uint8": 260, "int16": 262, "int64": 265}
NPU_CODES |= {"float64": 267, "bool": 268, "bfloat16": 283, "int4": 285, "hifloat8": 290, "float8_e5m2": 291}
NPU_CODES |= {"float8_e4m3fn": 292, "float8_e8m0fnu": 293, "float4_e2m1fn_x2": 296}
_TORCH_CODES = {"uint8": 0, "int8": 1, "int16": 2, "int32": 3, "int64": 4, "float16": 5, "float32": 6, "float64": 7}
_TORCH_CODES |= {"bool": 11, "qint8": 12, "quint8": 13, "qint32": 14, "bfloat16": 15, "quint4x2": 16}
_TORCH_CODES |= {"float8_e5m2": 23, "float8_e4m3fn": 24}
_DTYPES = {code: vars(torch).get(name) for codes in (_TORCH_CODES, NPU_CODES) for name, code in codes.items()}
_DTYPES[NPU_CODES["int4"]] = torch.quint4x2


def decoded(name: str, given: Any) -> torch.dtype | None:
    if given is None or isinstance(given, torch.dtype):
        return given
    if type(given) is not int or given not in _DTYPES:
        raise ValueError(f"{name} is {given!r}, but must be a torch.dtype, or its number in PyTorch or in torch_npu")
    if _DTYPES[given] is None:
        raise unimplemented(name, given)
    return _DTYPES[given]
