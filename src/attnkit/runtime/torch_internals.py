"""Every private name of PyTorch that attnkit uses, each with a public, slower way for a release that lacks it."""

import ctypes
import pkgutil
import sys
from collections.abc import Callable, Container
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


def _assumed() -> bool:
    """Give the answer that is always safe, where PyTorch has no public way to ask."""
    return True


# What watches a call


class _RefusedByTransforms(torch.autograd.Function):
    """A function that `torch.func` refuses, because it lacks `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _transforms_refuse() -> bool:
    try:
        if not is_tracing():  # which would record the function
            _RefusedByTransforms.apply()
    except RuntimeError:
        return True
    return False


is_tracing: Callable[[], bool] = _find("torch._C:_is_tracing", torch.jit.is_tracing)
in_func_transform: Callable[[], bool] = _find("torch._C:_are_functorch_transforms_active", _transforms_refuse)
_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _assumed)
_in_function_mode = _find("torch._C:_is_torch_function_mode_enabled", _assumed)
_transform_stack = _find("torch._C._functorch:get_interpreter_stack")
_GRAD = _find("torch._C._functorch:TransformType.Grad")
_forward_ad: Any = forward_ad if hasattr(forward_ad, "_current_level") else SimpleNamespace(_current_level=0)


def is_watched() -> bool:
    """Tell whether a tracer or a mode may need to see every call."""
    return (
        is_dynamo_compiling()
        or _dispatch_modes() > 0
        or _in_function_mode()
        or in_func_transform()
        or is_tracing()
        or _forward_ad._current_level >= 0
    )


def assume_constant_result(function: Any) -> Any:
    """Do what `torch.compiler`'s decorator does, without importing Dynamo, which takes seconds and imports Triton."""
    function._dynamo_marked_constant = True
    return function


def has_tangent(tensor: Tensor) -> bool:
    return _forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def transforms_take_gradients() -> bool:
    """Tell whether `torch.func.grad` or its kin may be among the transforms that are active."""
    return _transform_stack is None or _GRAD is None or any(level.key() == _GRAD for level in _transform_stack())


_GLOBAL_HOOKS = [_find(f"torch.nn.modules.module:_global_forward{kind}_hooks", True) for kind in ("", "_pre")]


def has_global_forward_hooks() -> bool:
    """Tell whether a hook may be registered for the forward pass of every module."""
    return bool(_GLOBAL_HOOKS[0] or _GLOBAL_HOOKS[1])


_GLOBAL_BACKWARD_HOOKS = [_find(f"torch.nn.modules.module:_global_backward{kind}_hooks", True) for kind in ("", "_pre")]


def has_global_backward_hooks() -> bool:
    """Tell whether a hook may be registered for the backward pass of every module."""
    return bool(_GLOBAL_BACKWARD_HOOKS[0] or _GLOBAL_BACKWARD_HOOKS[1])


def has_backward_hooks(state: dict[str, Any]) -> bool:
    """Tell whether a hook may see the backward pass of the module with these attributes."""
    return bool(state["_backward_hooks"] or state["_backward_pre_hooks"] or has_global_backward_hooks())


# Calling a module

CALL_SLOT = "_compiled_call_impl"
"""The attribute that a module calls in place of `stock_call`. A release that ignores it runs the stock module."""
stock_call: Callable[..., Any] = _find("torch.nn:Module._call_impl")


def called_module() -> torch.nn.Module | None:
    """Return the module that is calling its `CALL_SLOT`, from a function that the slot calls directly."""
    module = sys._getframe(3).f_locals.get("self")
    return module if isinstance(module, torch.nn.Module) else None


# Overriding PyTorch's kernels

OPERATORS_MODULE = "torch._ops"
"""Where the Python code of `torch.ops` is."""


def hide_from_dynamo(function: Any) -> None:
    """Keep Dynamo out of a function and all that it calls. `torch.compiler.disable` adds a microsecond to each call."""
    try:
        frames = _find("torch._C._dynamo:eval_frame")
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):  # Dynamo then breaks its graph there
        pass


def library_of(function: Any) -> str:
    """Return a function's module, or a registered operator's namespace. That of ATen's operators is "torch"."""
    module = getattr(function, "__module__", None) or "torch"
    return module.replace("torch._ops.aten", "torch").removeprefix("torch._ops.")


def forget_kernels(operator: Any) -> None:
    """Have the tracers' dispatcher look an operator's kernels up again."""
    getattr(operator, "_dispatch_cache", {}).clear()


# The CPU

has_amx: Callable[[], bool] = _find("torch.cpu:_is_amx_tile_supported", _assumed)
has_avx512_bf16: Callable[[], bool] = _find("torch.cpu:_is_avx512_bf16_supported", _assumed)


def is_amd() -> bool:
    """Tell an AMD CPU by SSE4a, which no other has. A release of PyTorch that cannot tell says no."""
    return bool(_find("torch.cpu:get_capabilities", dict)().get("sse4a"))


# Tensor subclasses, which PyTorch documents by these names and has no other way to write

make_wrapper_subclass: Callable[..., Any] = _find("torch:Tensor._make_wrapper_subclass")
without_subclass_functions: Callable[[], Any] = _find("torch._C:DisableTorchFunctionSubclass")
tree_map_only: Callable[..., Any] = _find("torch.utils._pytree:tree_map_only")


dict_version: Callable[[dict[Any, Any]], Any] = _find("torch._C._dynamo.guards:dict_version", lambda _: object())
"""Returns something that differs from its last result if the dict may have changed since."""


# Standing in for a device

DeviceContext: Any = _find("torch.utils._device:DeviceContext", type("DeviceContext", (), {}))
TorchDispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
tree_leaves: Callable[[Any], list[Any]] = _find("torch.utils._pytree:tree_leaves")


def plugin_device_name() -> str | None:
    """Return the name that a plug-in has given to PyTorch's spare type of device, if one has."""
    name = _find("torch._C:_get_privateuse1_backend_name", lambda: None)()
    return None if name == "privateuseone" else name


def name_plugin_device(name: str) -> None:
    """Let `torch.device` parse this name. PyTorch would also take it for the accelerator, and look for its driver."""
    torch.utils.rename_privateuse1_backend(name)
    vars(torch._C).update(
        _get_accelerator=lambda *_, **__: torch.device("cpu"),
        _accelerator_getAccelerator=lambda: None,
        _accelerator_getDeviceIndex=lambda: 0,
    )


DYNAMO_TENSORS = "torch._dynamo.variables.tensor"


def answer_is_cuda_in_graphs(told_the_truth: Container[str], variables: Any) -> None:
    """Let CPU tensors pass for CUDA's outside some packages, given the module `DYNAMO_TENSORS`.

    Dynamo works `is_cuda` out from the device, without reading the property.
    """
    truth = variables.TensorVariable.method_attr_is_cuda

    def is_cuda(tensor: Any, frame: Any) -> Any:
        if tensor.device is None or frame.f_globals.get("__name__", "").partition(".")[0] in told_the_truth:
            return truth(tensor, frame)
        return sys.modules["torch._dynamo.variables"].ConstantVariable.create(tensor.device.type == "cpu")

    variables.TensorVariable.method_attr_is_cuda = is_cuda


def replace_builtin(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replace a C function of PyTorch by a wrapper, also in the tables that know functions by their identity."""
    if not hasattr(owner, name):
        return
    _find("torch.utils._device:_device_constructors", set)()  # it caches them, and modes are given the originals
    wrapper = wrap(original := getattr(owner, name))
    setattr(owner, name, wrapper)
    if owner is not Tensor:
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name  # for pickle
    if operator := _find("torch.jit._builtins:_find_builtin", lambda _: None)(original):
        _find("torch.jit._builtins:_register_builtin")(wrapper, operator)
    if original in (allowed := _find("torch.nn.parameter:UninitializedTensorMixin._allowed_methods", [])):
        allowed.append(wrapper)


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that this call of an operator changes."""
    parameters = operator._schema.arguments
    named = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [named.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if leaf is not None]


# Tensors


def _gives_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


has_storage: Callable[[Tensor], bool] = _find("torch._C:_has_storage", _gives_storage)
"""Tells whether a tensor has memory of its own. The wrappers of `torch.func` have none."""
empty_strided_cpu: Callable[..., Tensor] = _find("torch._C._dynamo.guards:_empty_strided_cpu", _empty_strided)
"""What Inductor's code allocates with, in a third of the time of `torch.empty`."""


def _dynamo_guards() -> Callable[..., Callable[..., bool]]:
    """Return a function of tensors that makes a guard, which tells whether as many others are like them.

    A guard refuses tensors of which two are the same. Dynamo's own are tried out first, as their signature has changed
    before. Without them nothing matches, and the caller reads each tensor's attributes.
    """
    try:
        guards = _find("torch._C._dynamo.guards:TensorGuards")
        make = partial(guards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        like, *unlike = (
            _empty_strided(shape, strides, dtype)
            for shape, strides, dtype in (
                ((2, 2), (2, 1), torch.int8),
                ((3, 2), (2, 1), torch.int8),
                ((2, 2), (1, 2), torch.int8),
                ((2, 2), (2, 1), torch.uint8),
            )
        )
        first = torch.empty_like(like)
        guard = make(first, torch.empty_like(like)).check
        if guard(first, like) and not any(guard(first, other) for other in (*unlike, None)):
            return lambda *tensors: make(*tensors).check
    except (TypeError, AttributeError, RuntimeError):
        pass
    return lambda *tensors: lambda *others: False


guard_of = _dynamo_guards()


def _libraries() -> list[ctypes.CDLL]:
    if sys.platform == "win32":  # which looks for a symbol in one library alone
        loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        loaded.restype = ctypes.c_void_p
        names = ("torch_cpu.dll", "libiomp5md.dll", "libomp.dll")
        return [ctypes.CDLL(name, handle=loaded(name)) for name in names if loaded(name)]
    return [ctypes.CDLL(_find("torch._C:__file__"))]  # with all that it needs or, given no file, the whole process


def native_symbol(name: str) -> int:
    """Return the address of a C function of PyTorch, or of the OpenMP that it was linked with, or else 0."""
    found = (ctypes.cast(library[name], ctypes.c_void_p).value for library in _libraries() if hasattr(library, name))
    return next(found, None) or 0


def _tensor_abi() -> tuple[int, ...] | None:
    """Return how native code reads a tensor, or None if only Python can.

    That is the offset of the `at::Tensor` in a Python tensor, and the addresses of the functions in PyTorch's stable C
    interface that give its first element's address, its storage offset and its storage's size.
    """
    try:
        probe, names = _empty_strided((1,), (1,), torch.int8), ("data_ptr", "storage_offset", "storage_size")
        words = range(object.__basicsize__, _find("torch._C:TensorBase").__basicsize__, ctypes.sizeof(ctypes.c_void_p))
        (offset,) = (at for at in words if ctypes.c_void_p.from_address(id(probe) + at).value == probe._cdata)
    except (AttributeError, ValueError):
        return None
    getters = [native_symbol(f"aoti_torch_get_{name}") for name in names]
    return (offset, *getters) if all(getters) else None


tensor_abi = _tensor_abi()


def pin_offset(target: Tensor) -> None:
    """In a fake kernel, specialise the graph on where a view that the operator changes starts.

    Inductor (seen in PyTorch 2.13) takes a symbolic offset for 0 if the view was made in the graph, as `cache[layer]`.
    """
    offset: Any = target.storage_offset()
    if isinstance(offset, torch.SymInt):
        try:
            _pin_if_made_in_graph(target, offset.node)
        except AttributeError:
            _pin_layout(target, offset)


def _pin_layout(target: Tensor, offset: torch.SymInt) -> None:
    """Specialise on the view's whole layout, which may take a graph for each layer.

    Pinning the offset alone would leave the sizes that it is a product of.
    """
    for number in (*target.shape, *target.stride(), offset):
        int(number)
    if not str(offset).isdecimal():
        raise NotImplementedError(f"a view that starts at {offset} cannot be changed in a graph: slice it outside")


def _pin_if_made_in_graph(target: Any, offset: Any) -> None:
    if target._base is None:
        return
    sizes = [size.node.expr for size in target._base.shape if isinstance(size, torch.SymInt)]
    if offset.expr.is_Symbol and offset.expr not in sizes:
        return  # an input's own offset, which is handled well and may differ from layer to layer
    for symbol in offset.expr.free_symbols:
        offset.shape_env.evaluate_expr(symbol)
