import ctypes
import sys
from typing import Annotated

import pytest

from attnkit.runtime import cache, kernel
from attnkit.runtime.compiler import object_code
from attnkit.runtime.kernel import Kernel
from attnkit.runtime.language import Target, Variant, instruction, step
from attnkit.runtime.record import Floats, Record
from attnkit.runtime.replay import PLAYER
from attnkit.runtime.values import F32, Float, call


class Bounds(Record):
    low: int
    high: int


class Example(Record):
    factor: float
    bounds: Bounds
    numbers: Annotated[Floats, 4]
    touched: int


@step
def scale_some(example: Example) -> None:
    for index in range(max(example.bounds.low, 0), min(example.bounds.high, 4)):
        example.numbers[index] *= example.factor
        example.touched += 1


@instruction
def sine(x):
    return Float(call("sinf", F32, x.ir))


@step
def use_the_c_library(example: Example) -> None:
    example.factor = sine(example.factor)


def test_python_and_kernels_agree_on_a_record():
    example = Example(factor=0.5, bounds=Bounds(low=1, high=9), numbers=(1, 2, 3, 4))
    loaded = Kernel(object_code(Variant(scale_some, Target())))
    loaded.run(ctypes.addressof(example))
    assert (list(example.numbers), example.touched) == ([1, 1, 1.5, 2], 3)


def test_an_unlisted_symbol_is_refused():
    with pytest.raises(RuntimeError, match="sinf"):
        object_code(Variant(use_the_c_library, Target()))


def test_python_cannot_call_a_step():
    with pytest.raises(TypeError, match="scale_some"):
        scale_some(Example())


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_is_told_once_that_kernels_are_compiling(terminal, monkeypatch, capsys):
    monkeypatch.setattr(kernel, "_loaded", {})
    monkeypatch.setattr(cache, "read", lambda variant: None)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    kernel._announce.cache_clear()
    kernel.load_together(Variant(scale_some, Target()), PLAYER)
    kernel._loaded.clear()
    kernel.load(scale_some, Target())
    assert capsys.readouterr().err.count("is compiling") == terminal
