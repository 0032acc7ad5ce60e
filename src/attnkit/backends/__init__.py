"""The interface that every backend has, and the choice of the one that runs a call."""

import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch
from torch.torch_version import TorchVersion

from attnkit.literals import BackendName
from attnkit.problem.attention import AttentionGradientProblem, AttentionProblem, MergeProblem
from attnkit.problem.cache_write import CacheWriteProblem
from attnkit.problem.indexer import IndexerProblem
from attnkit.problem.linear import LinearProblem
from attnkit.problem.mla_preprocess import MlaPreprocessProblem
from attnkit.problem.norm import NormGradientProblem, NormProblem
from attnkit.problem.rope import RopeProblem
from attnkit.problem.swiglu import SwigluProblem
from attnkit.problem.view import Operands
from attnkit.runtime.process import imported, undisturbed
from attnkit.runtime.torch_internals import assume_constant_result

DEVICES = {"cpu": ("cpu",), "triton": ("cuda", "cpu"), "torch": None, "reference": ("cpu", "cuda")}
"""The device types that each backend serves. None stands for all."""
_MODULES = {"torch": "torch_ops"}  # a submodule named `torch` would replace PyTorch in this file

Run = Callable[[Operands], None]
"""Runs one call: it reads the inputs among the operands, and fills the results."""


class Backend(NamedTuple):
    """For each kind of problem, what turns one into a function that runs it on any operands that fit."""

    attention: Callable[[AttentionProblem], Run]
    attention_gradient: Callable[[AttentionGradientProblem], Run]
    indexer: Callable[[IndexerProblem], Run]
    norm: Callable[[NormProblem], Run]
    norm_gradient: Callable[[NormGradientProblem], Run]
    linear: Callable[[LinearProblem], Run]
    rope: Callable[[RopeProblem], Run]
    swiglu: Callable[[SwigluProblem], Run]
    merge: Callable[[MergeProblem], Run]
    cache_write: Callable[[CacheWriteProblem], Run]
    mla_preprocess: Callable[[MlaPreprocessProblem], Run]


class Choice(NamedTuple):
    """The backend and the instruction set that the user asked for. None leaves one to the tensors and the machine."""

    name: str | None
    isa: str | None

    def name_for(self, device: torch.device) -> str:
        """Return the name of the backend for tensors on this device."""
        if self.name or device.type == "cpu":
            return self.name or "cpu"
        return "torch" if why_no_kernels(device) else "triton"

    def load(self, device: torch.device) -> Backend:
        """Import and return the backend for tensors on this device."""
        _check_name(name := self.name_for(device), "ATTNKIT_BACKEND")
        if (served := DEVICES[name]) and device.type not in served:
            raise NotImplementedError(f"the {name} backend does not run on {device.type} tensors")
        if name == "triton" and (why := _why_no_triton()):
            raise ImportError(f"the triton backend cannot run: {why}")
        if name == "torch" and not self.name:
            _announce_torch(why_no_kernels(device))
        return imported(f"{__name__}.{_MODULES.get(name, name)}").backend_for(device, self.isa)


_FROM_ENVIRONMENT = Choice(os.environ.get("ATTNKIT_BACKEND") or None, os.environ.get("ATTNKIT_ISA") or None)
_choice = ContextVar("attnkit.backend", default=_FROM_ENVIRONMENT)
current_choice = _choice.get


@cache
def why_no_kernels(device: torch.device) -> str | None:
    """Say why neither the CPU's kernels nor Triton's run on this device, which then gets the `torch` backend."""
    if device.type != "cuda":
        return None if device.type == "cpu" else f"attnkit has no kernels for {device.type} tensors"
    if torch.version.hip:
        return "attnkit has no kernels for ROCm"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "attnkit's kernels need compute capability 8.0, and this GPU has {}.{}".format(*capability)
    return _why_no_triton() or undisturbed(_why_no_driver)


def _why_no_triton() -> str | None:
    try:
        version = undisturbed(importlib.import_module, "triton").__version__
    except (ImportError, AttributeError):  # a folder of that name is a package without a version
        return "attnkit's kernels need Triton, which comes with the extra attnkit[gpu]"
    return f"attnkit's kernels need Triton 3.6, and this is {version}" if TorchVersion(version) < "3.6" else None


def _why_no_driver() -> str | None:
    """Triton builds its driver in C at the first use. A slim container lacks the compiler, or Python's headers."""
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # its own are of many types, such as an assertion for a missing libcuda
        return f"attnkit's kernels need Triton's driver, which fails to start: {error!r}"
    return None


@cache
def _announce_torch(why: str) -> None:
    warnings.warn(f"{why}. Its torch backend runs instead, which is slow.", stacklevel=1)


@assume_constant_result
def gets_torch(device: torch.device) -> bool:
    """Tell whether calls on this device go to the `torch` backend."""
    return current_choice().name_for(device) == "torch"


@assume_constant_result
def has_kernels(device: torch.device) -> bool:
    """Tell whether a backend other than `torch` runs on this device. Only such a one replaces stock code."""
    return _has_kernels(current_choice(), device)


@cache
def _has_kernels(choice: Choice, device: torch.device) -> bool:
    if choice.name_for(device) == "torch":
        return False
    try:
        choice.load(device)
    except (ImportError, NotImplementedError):  # the backend that was asked for does not run there
        return False
    return True


def checks_contents(tensor: torch.Tensor) -> bool:
    """Tell whether a call on this tensor's device checks its lengths and tables. Triton's would wait for the GPU."""
    if not tensor.is_cuda:
        return True
    return not torch.compiler.is_compiling() and current_choice().name_for(tensor.device) != "triton"


@contextmanager
def backend(name: BackendName, *, isa: str | None = None) -> Iterator[None]:
    """Run this thread's operators on the given backend, inside a `with` block.

    Args:
        name: "cpu", "triton", "torch" or "reference".
        isa: The CPU backend's instruction set, as for `ATTNKIT_ISA`. None keeps the present one.

    Example:
        ```python
        q, k, v = torch.randn(3, 1, 100, 4, 64)
        with attnkit.backend("reference"):
            exact = attnkit.flash_attn(q, k, v)
        ```
    """
    _check_name(name, "name")
    with chosen(Choice(name, isa or current_choice().isa)):
        yield


@contextmanager
def chosen(choice: Choice) -> Iterator[None]:
    token = _choice.set(choice)
    try:
        yield
    finally:
        _choice.reset(token)


def _check_name(name: str, argument: str) -> None:
    if name not in DEVICES:
        raise ValueError(f"{argument} is {name!r}, but the backends are {', '.join(DEVICES)}")
