"""Replacing the functions of PyTorch that take a device by ones that put the CPU in the place of its aliases."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnkit.compat._device import residence
from attnkit.compat._device.runtime import Event, Stream, is_asked_by, nothing
from attnkit.compat._imports import after_import
from attnkit.runtime.torch_internals import DeviceContext, is_watched, replace_builtin

ALIASES: set[str] = set()
"""The types of device that mean the CPU."""

FACTORIES: dict[Any, str] = {
    torch: """arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye
        from_file full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand
        rand_like randint randint_like randn randn_like randperm range scalar_tensor sparse_bsc_tensor sparse_bsr_tensor
        sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor tril_indices triu_indices
        zeros zeros_like""",
    torch.fft: "fftfreq rfftfreq",
    torch.nested: "as_nested_tensor nested_tensor",
    Tensor: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
}
"""The names of the functions that take `device` as a keyword, by their owner."""

_HOST_FACTORIES = "arange empty eye from_numpy full linspace ones rand randint randn randperm tensor zeros"
"""Those whose result is on the host if they are given no device and no tensor."""

_Function = Callable[..., Any]


def translated(device: Any) -> Any:
    """Return "cpu" for an alias, or for a bare index, which means the accelerator; anything else as it is."""
    return "cpu" if _is_alias(device) else device


def _is_alias(device: Any) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] in ALIASES
    return device.type in ALIASES if isinstance(device, torch.device) else type(device) is int


def _is_host(device: Any) -> bool:
    return isinstance(device, str) and device == "cpu"


@cache
def translate() -> None:
    for owner, names in FACTORIES.items():
        for name in names.split():
            replace_builtin(owner, name, _factory)
    replace_builtin(torch, "from_numpy", _factory)
    replace_builtin(Tensor, "to", _tensor_mover)
    replace_builtin(Tensor, "cpu", _fetcher)
    replace_builtin(Tensor, "type", _converter)
    replace_builtin(Tensor, "pin_memory", lambda _: lambda self, device=None: self)
    replace_builtin(Tensor, "record_stream", lambda _: lambda self, stream: None)
    _replace(torch.nn.Module, "to", _module_mover)
    _replace(DeviceContext, "__init__", _mover)  # for `with torch.device(...)`
    _replace(torch.amp.GradScaler, "__init__", _scaler)
    _replace(torch.autocast, "__init__", _autocast)
    _replace(torch, "set_default_device", _default_setter)
    generator = torch.Generator
    _replace_class("Generator", lambda device="cpu": generator(translated(device)))
    _replace_class("Stream", Stream)
    _replace_class("Event", Event)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        replace_builtin(torch, name, _autocast_getter)
    replace_builtin(torch, "get_autocast_gpu_dtype", lambda _: lambda: torch.get_autocast_dtype("cuda"))
    _replace(torch.amp, "custom_fwd", _input_caster)
    _replace(torch.jit, "load", _script_loader)
    torch.serialization.register_package(0, nothing, _restore)
    if torch.distributed.is_available():
        after_import("torch.distributed", _use_gloo)


def _replace(owner: object, name: str, wrap: Callable[[Any], Any]) -> None:
    if hasattr(owner, name):  # PyTorch 2.16 has no `torch.jit.load`, for one
        setattr(owner, name, wrap(getattr(owner, name)))


def _factory(create: _Function) -> _Function:
    makes_its_own = create.__name__ in _HOST_FACTORIES.split()

    @wraps(create)
    def create_on_cpu(*arguments: Any, **keywords: Any) -> Any:
        if "pin_memory" in keywords:
            keywords["pin_memory"] = False
        if "device" in keywords and _is_alias(keywords["device"]):
            keywords["device"] = "cpu"
            result = create(*arguments, **keywords)  # which from `as_tensor` may be its argument
            return result if is_compiling() else residence.moved(arguments[0] if arguments else None, result, "device")
        result = create(*arguments, **keywords)
        # A mode may be that of `with torch.device(...)`, and a `torch.device` another tensor's, on the device.
        if makes_its_own and not is_watched() and "out" not in keywords and not is_asked_by(residence.LIBRARIES):
            device, follows = keywords.get("device"), any(isinstance(given, Tensor) for given in arguments)
            if _is_host(device) or (device is None and not (follows or residence.DEFAULT.is_device)):
                residence.mark([result], "host")
        return result

    return create_on_cpu


def _mover(move: _Function) -> _Function:
    @wraps(move)
    def move_to_cpu(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if "device" in keywords:
            keywords["device"] = translated(keywords["device"])
        elif arguments:
            return move(self, translated(arguments[0]), *arguments[1:], **keywords)
        return move(self, *arguments, **keywords)

    return move_to_cpu


def _tensor_mover(move: _Function) -> _Function:
    move_to_cpu = _mover(move)

    @wraps(move)
    def move_or_copy(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        result = move_to_cpu(self, *arguments, **keywords)
        if is_compiling():
            return result
        device = arguments[0] if arguments else keywords.get("device")
        side: residence.Side | None = "host" if _is_host(device) else "device" if _is_alias(device) else None
        if side and not is_asked_by(residence.LIBRARIES):
            return residence.moved(self, result, side)
        if side == "device":
            residence.mark([result], side)
        elif device is None or isinstance(device, torch.dtype):
            if result is not self:
                residence.mark([result], residence.side_of(self))
        elif side is None and residence.side_of(result) == "host":  # another tensor's device may be the device
            residence.mark([result], None)
        return result

    return move_or_copy


def _fetcher(fetch: _Function) -> _Function:
    @wraps(fetch)
    def fetch_or_copy(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        result = fetch(self, *arguments, **keywords)
        return result if is_compiling() or is_asked_by(residence.LIBRARIES) else residence.moved(self, result, "host")

    return fetch_or_copy


def _module_mover(move: _Function) -> _Function:
    move_to_cpu = _mover(move)

    @wraps(move)
    def move_and_mark(self: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        result = move_to_cpu(self, *arguments, **keywords)
        if _is_alias(arguments[0] if arguments else keywords.get("device")) and not is_compiling():
            residence.mark([*self.parameters(), *self.buffers()], "device")
        return result

    return move_and_mark


def _converter(convert: _Function) -> _Function:
    @wraps(convert)
    def convert_on_cpu(self: Tensor, dtype: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(dtype, str) and dtype.count(".") == 2 and dtype.split(".")[1] in ALIASES:
            dtype = f"torch.{dtype.split('.')[2]}"  # from "torch.cuda.HalfTensor"
        return convert(self, dtype, *arguments, **keywords)

    return convert_on_cpu


def _default_setter(set_default: _Function) -> _Function:
    @wraps(set_default)
    def set_default_device(device: Any) -> None:
        set_default(None if _is_alias(device) else device)  # any other would leave a mode on
        residence.DEFAULT.is_device = _is_alias(device)

    return set_default_device


def _scaler(initialise: _Function) -> _Function:
    @wraps(initialise)
    def scale_on_cpu(self: Any, device: str = "cuda", *arguments: Any, **keywords: Any) -> None:
        initialise(self, translated(device), *arguments, **keywords)

    return scale_on_cpu


def _autocast(initialise: _Function) -> _Function:
    @wraps(initialise)
    def cast_on_cpu(self: Any, device_type: str, dtype: Any = None, *arguments: Any, **keywords: Any) -> None:
        if device_type in ALIASES:  # whose default is float16, unlike the CPU's
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype(device_type)
        initialise(self, device_type, dtype, *arguments, **keywords)

    return cast_on_cpu


def _input_caster(decorate: _Function) -> _Function:
    @wraps(decorate)
    def cast_on_cpu(*arguments: Any, device_type: str, **keywords: Any) -> Any:
        """`cast_inputs` reaches only the tensors whose device has this type."""
        return decorate(*arguments, device_type=translated(device_type), **keywords)

    return cast_on_cpu


_is_autocast_enabled = torch.is_autocast_enabled


def _autocast_getter(get: _Function) -> _Function:
    @wraps(get)
    def get_from_cpu(device_type: str = "cuda") -> Any:
        return get("cpu" if device_type in ALIASES and _is_autocast_enabled("cpu") else device_type)

    return get_from_cpu


def _replace_class(name: str, create: _Function) -> None:
    """Make a class of `torch` create something else. `isinstance` and subclasses work as before."""
    real = getattr(torch, name)

    class Redirecting(type(real)):  # type: ignore[misc]
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return (create if cls is stand_in else super().__call__)(*arguments, **keywords)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real) if cls is stand_in else super().__instancecheck__(instance)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real) if cls is stand_in else super().__subclasscheck__(other)

    stand_in = Redirecting(name, (real,), {"__module__": "torch", "__doc__": real.__doc__})
    setattr(torch, name, stand_in)


def _restore(storage: Any, location: str) -> Any:
    """Let `torch.load` keep on the CPU what was saved on an alias, or is mapped to one."""
    return storage if location.partition(":")[0] in ALIASES else None


def _script_loader(load: _Function) -> _Function:
    @wraps(load)
    def load_on_cpu(f: Any, map_location: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """TorchScript's files do not pass through `_restore`, and may have been saved on a device."""
        return load(f, "cpu" if map_location is None else translated(map_location), *arguments, **keywords)

    return load_on_cpu


def _use_gloo(distributed: ModuleType) -> None:
    for name in ("init_process_group", "new_group", "barrier"):
        _replace(distributed, name, _without_devices)
    _replace(torch.nn.parallel.DistributedDataParallel, "__init__", _without_devices)


def _without_devices(function: _Function) -> _Function:
    signature = inspect.signature(function)

    @wraps(function)
    def on_cpu(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        for name in ("device_id", "device_ids", "output_device"):
            call.arguments.pop(name, None)
        backend = str(call.arguments.get("backend")).lower()
        is_default = backend == "none" and function.__name__ == "init_process_group"
        if is_default or "nccl" in backend or "hccl" in backend:
            call.arguments.update(backend="gloo")
            call.arguments.pop("pg_options", None)
        return function(*call.args, **call.kwargs)

    return on_cpu
