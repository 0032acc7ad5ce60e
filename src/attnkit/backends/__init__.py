"""The interface that every backend has, and the choice of the one that runs a call."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from attnkit.literals import BackendName
from attnkit.problem.attention import AttentionGradientProblem, AttentionProblem, MergeProblem
from attnkit.problem.cache_write import CacheWriteProblem
from attnkit.problem.linear import LinearProblem
from attnkit.problem.mla_preprocess import MlaPreprocessProblem
from attnkit.problem.norm import NormGradientProblem, NormProblem
from attnkit.problem.rope import RopeProblem
from attnkit.problem.swiglu import SwigluProblem
from attnkit.problem.view import Operands
from attnkit.runtime.process import imported

DEVICES = {"cpu": ("cpu",), "triton": ("cuda", "cpu"), "reference": ("cpu", "cuda")}
"""The device types that each backend serves."""
DEFAULTS = {"cpu": "cpu", "cuda": "triton"}
"""The backend that each device type gets unless another is asked for."""

Run = Callable[[Operands], None]
"""Runs one call: it reads the inputs among the operands, and fills the results."""


class Backend(NamedTuple):
    """For each kind of problem, what turns one into a function that runs it on any operands that fit."""

    attention: Callable[[AttentionProblem], Run]
    attention_gradient: Callable[[AttentionGradientProblem], Run]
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

    def load(self, device: torch.device) -> Backend:
        """Import and return the backend for tensors on this device."""
        name = self.name or DEFAULTS.get(device.type)
        if name is None:
            raise NotImplementedError(f"attnkit has no kernels for {device.type} tensors")
        _check_name(name, "ATTNKIT_BACKEND")
        if device.type not in DEVICES[name]:
            raise NotImplementedError(f"the {name} backend does not run on {device.type} tensors")
        if name == "triton" and importlib.util.find_spec("triton") is None:
            raise ImportError(f"attnkit needs Triton for these {device.type} tensors: install its extra, attnkit[gpu]")
        return imported(f"{__name__}.{name}").backend_for(device, self.isa)


_FROM_ENVIRONMENT = Choice(os.environ.get("ATTNKIT_BACKEND") or None, os.environ.get("ATTNKIT_ISA") or None)
_choice = ContextVar("attnkit.backend", default=_FROM_ENVIRONMENT)
current_choice = _choice.get


def checks_contents(tensor: torch.Tensor) -> bool:
    """Tell whether a call on this tensor's device checks its lengths and tables. On a GPU that would wait for it."""
    return not tensor.is_cuda or (not torch.compiler.is_compiling() and current_choice().name == "reference")


@contextmanager
def backend(name: BackendName, *, isa: str | None = None) -> Iterator[None]:
    """Run this thread's operators on the given backend, inside a `with` block.

    Args:
        name: "cpu", "triton" or "reference".
        isa: The CPU backend's instruction set, as for `ATTNKIT_ISA`. None keeps the present one.

    Example:
        ```python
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
