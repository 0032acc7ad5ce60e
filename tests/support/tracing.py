"""What reaches PyTorch's dispatcher, and its tracers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


def torchscript():
    """Returns `torch.jit`, or skips the test: PyTorch 2.16 has neither `trace` nor `script`."""
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit


class Recorder(TorchDispatchMode):
    """Keeps each call of an attnkit operator, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "attnkit":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


def operator_arguments(operator, run):
    """Those of the one call of a registered operator that `run` makes."""
    with Recorder() as recorder:
        run()
    (arguments,) = (arguments for function, arguments in recorder.calls if function is operator)
    return arguments
