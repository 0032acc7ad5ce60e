"""What a self-test checks: an instruction set of the CPU backend, by name, or the Triton backend on a device."""

from collections.abc import Callable
from typing import Any

import torch

import attnkit
from attnkit.cli.tensors import moved

Target = str | torch.device


def run_on(target: Target, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """The arguments and the results are on the host."""
    if not isinstance(target, torch.device):
        with attnkit.backend("cpu", isa=target):
            return function(**arguments)
    with attnkit.backend("triton"):
        return moved(function(**moved(arguments, target)), torch.device("cpu"))
