"""Making the CPU answer to the name of an accelerator, for programs that were written for one.

The functions that take a device are replaced by ones that translate it. A `TorchFunctionMode` would reach only one
thread, slow every operator down, and push attnkit's own calls off their fast path.
"""

import sys
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import FunctionType, ModuleType
from typing import Any, Literal, NoReturn, get_args

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from attnkit.compat._device import arguments, graphs, residence, runtime
from attnkit.compat._device.arguments import ALIASES
from attnkit.compat._flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from attnkit.compat._imports import after_import
from attnkit.compat._shared import warn_once
from attnkit.runtime.torch_internals import (
    DYNAMO_TENSORS,
    answer_is_cuda_in_graphs,
    name_plugin_device,
    plugin_device_name,
)

Device = Literal["npu", "cuda"]
DEVICES: tuple[Device, ...] = get_args(Device)
ANSWERED: set[Device] = set()

_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_NPU_PARTS = {"random": runtime.RANDOM, "amp": runtime.NPU_AMP}
_OWN_KERNELS = ("torch", "attnkit", "triton", "torchvision", "torchaudio", "transformers")
"""Packages that ask `is_cuda` to choose a kernel, and so get the truth."""


def answer_to(name: Device) -> None:
    """Make the CPU answer to this name in this process, for good, unless the machine has such a device."""
    if name in ANSWERED:
        return
    if torch.cuda.is_available() if name == "cuda" else plugin_device_name() and name not in ALIASES:
        warn_once(f"attnkit leaves the device {name!r} as it is, since PyTorch has a real one or a plug-in for another")
        return
    if not ANSWERED:
        _show_to_accelerate(name)
    ANSWERED.add(name)
    ALIASES.add(name)
    if not plugin_device_name():  # for "cuda" too, as `torch.device(0)` needs an accelerator and takes this one
        name_plugin_device("npu")
        ALIASES.add("npu")
        # `torch.manual_seed` warns of a device that lacks these.
        vars(_npu()).update(_is_in_bad_fork=lambda: False, manual_seed_all=runtime.nothing)
    arguments.translate()
    _add_methods(name)
    (_fill_cuda if name == "cuda" else _fill_npu)()
    after_import("transformers.utils.import_utils", _forget_devices)
    after_import("transformers.integrations.hub_kernels", _fetch_no_kernels)


def _show_to_accelerate(name: Device) -> None:
    """If accelerate finds no device, each of torchrun's workers trains alone, and float16 is ignored."""
    truth = torch.accelerator.current_accelerator

    @wraps(truth)
    def current_accelerator(*given: Any, **named: Any) -> torch.device | None:
        return torch.device(name) if runtime.is_asked_by(["accelerate"]) else truth(*given, **named)

    vars(torch.accelerator)["current_accelerator"] = current_accelerator


def _add_methods(name: Device) -> None:
    def move(self: Tensor, device: object = None, non_blocking: bool = False, **options: object) -> Tensor:
        result = self.to("cpu", **options)  # type: ignore[call-overload]
        return result if torch.compiler.is_compiling() else residence.moved(self, result, "device")

    truth = getattr(Tensor, f"is_{name}", None)

    def is_there(self: Tensor) -> bool:
        return truth.__get__(self) if truth and runtime.is_asked_by(_OWN_KERNELS) else self.is_cpu

    setattr(Tensor, name, move)
    setattr(Tensor, f"is_{name}", property(is_there))
    for holder in (Module, PackedSequence):
        setattr(holder, name, lambda self, *_, **__: self.to(name))
    for storage in (torch.UntypedStorage, torch.TypedStorage):  # which a `map_location` function is given
        setattr(storage, name, lambda self, *_, **__: self)


def _fill_cuda() -> None:
    names = _api("cuda")
    vars(torch.cuda).update(names)
    for part in (torch.cuda.random, torch.cuda.memory, torch.cuda.streams, torch.cuda.graphs):
        vars(part).update({name: names[name] for name in vars(part).get("__all__", vars(part)) if name in names})
    vars(torch.cuda.nvtx).update({name: lambda *_: None for name in ("range_push", "range_pop", "mark")})
    vars(torch.accelerator)["synchronize"] = lambda device=None: None  # which Dynamo calls for `torch.cuda`'s
    after_import(DYNAMO_TENSORS, partial(answer_is_cuda_in_graphs, _OWN_KERNELS))


def _fill_npu() -> None:
    npu = _npu()
    vars(npu).update(_api("npu"), **runtime.NPU, __path__=[])
    for part, names in _NPU_PARTS.items():
        vars(npu)[part] = module_from_spec(ModuleSpec(f"torch.npu.{part}", None))
        vars(vars(npu)[part]).update(names)
    sys.modules.update(npu_modules("torch"))
    after_import("transformers.integrations.npu_flash_attention", _keep_every_option)
    after_import("transformers.integrations.sdpa_attention", _keep_biases)


def _api(device: Device) -> dict[str, object]:
    names = runtime.SHARED | runtime.RANDOM | runtime.description_of(device)
    names |= {f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _TENSOR_TYPES}
    names |= {f"{device.upper()}Graph": graphs.Graph, "graph": graphs.capture}
    return {name: _renamed(value, name) if isinstance(value, FunctionType) else value for name, value in names.items()}


def _renamed(function: FunctionType, name: str) -> FunctionType:
    """Dynamo has a rule for each name in `torch.cuda`, and fails if two names give one function."""
    return FunctionType(function.__code__, function.__globals__, name, function.__defaults__, function.__closure__)


def _npu() -> ModuleType:
    """Programs take a successful `import torch_npu` to mean that they may ask `torch.npu` about devices."""
    no_devices = module_from_spec(ModuleSpec("torch.npu", None))
    vars(no_devices).update(is_available=lambda: False, device_count=lambda: 0, __getattr__=_lacks)
    return vars(torch).setdefault("npu", no_devices)


def _lacks(name: str) -> NoReturn:
    hint = "" if "npu" in ANSWERED else ". For a device, use `attnkit run --device npu`, or install(device='npu')"
    raise AttributeError(f"attnkit's stand-in for torch.npu has no attribute {name!r}{hint}")


def npu_modules(package: str = "torch_npu") -> dict[str, ModuleType]:
    """Return `torch.npu` and its parts, by their names under a package."""
    parts = {f"{package}.npu.{part}": getattr(_npu(), part) for part in _NPU_PARTS if "npu" in ANSWERED}
    return {f"{package}.npu": _npu()} | parts


def _fetch_no_kernels(hub: ModuleType) -> None:
    """`from_pretrained` would download kernels for the device that its `device_map` names."""
    if type_of := vars(hub).get("get_device_type"):
        vars(hub)["get_device_type"] = lambda *given, **named: arguments.translated(type_of(*given, **named))


def _forget_devices(checks: ModuleType) -> None:
    for name in DEVICES:
        getattr(getattr(checks, f"is_torch_{name}_available"), "cache_clear", runtime.nothing)()


def _keep_every_option(adapters: ModuleType) -> None:
    """transformers' own adapters to `npu_fusion_attention` drop windows, softcap and sinks without a word."""
    vars(adapters).update(
        npu_flash_attn_func=flash_attn_func,
        npu_flash_attn_varlen_func=flash_attn_varlen_func,
        npu_flash_attn_with_kvcache=flash_attn_with_kvcache,
    )


def _keep_biases(sdpa: ModuleType) -> None:
    """On an NPU, transformers turns an additive mask into a boolean one, which hides every key that has a bias."""
    vars(sdpa)["_is_torch_npu_available"] = False
