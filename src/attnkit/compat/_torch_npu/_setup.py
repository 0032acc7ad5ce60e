"""What it takes, beyond importable modules, to stand in for torch_npu."""

import importlib.util
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from attnkit.compat._torch_npu._dtypes import NPU_CODES
from attnkit.compat._torch_npu._registry import define_operators


def set_up(modules: dict[str, ModuleType]) -> None:
    define_operators()
    vars(modules["torch_npu"]).update(NPU_CODES)
    # Programs take a successful import to mean that they may ask `torch.npu` about devices.
    no_devices = importlib.util.module_from_spec(ModuleSpec("torch.npu", None))
    vars(no_devices).update(is_available=lambda: False, device_count=lambda: 0)
    vars(modules["torch_npu"])["npu"] = vars(torch).setdefault("npu", no_devices)
