"""Turns a `score_mod` or a `mask_mod` into a `Program`.

Every call runs the function once, on stand-ins that write its operations on a tape. So the tensors and numbers that it
finds in closures, globals and attributes are always those of this call, and nothing needs a guard. They go beside the
tape, which is then the same from call to call, and finds its program in a cache.

A step of the tape is a name and tokens for the arguments. A token is the number of an earlier step, or a tagged tuple.
"""

import inspect
import re
import struct
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, is_grad_enabled

from attnkit.ops.flex_attention.operations import (
    ALIASES,
    FIXED_FROM,
    OPERATIONS,
    PYTHON_OPERATORS,
    UNROLLED_POWERS,
    opaque,
)
from attnkit.ops.flex_attention.values import DEFAULT_DTYPES, DTYPES, Number, Table, number
from attnkit.problem.program import BOOL, FLOAT, INT, POSITIONS, SMALL, Builder
from attnkit.runtime.torch_internals import library_of

_INPUTS = ("score", *POSITIONS)
_PARAMETERS = {"score_mod": "score, b, h, q_idx, kv_idx", "mask_mod": "b, h, q_idx, kv_idx"}
_PROGRAMS = 256
_CAPTURED_DTYPES = frozenset().union(*DTYPES.values())
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_Step = tuple[str, tuple[Any, ...], tuple[tuple[str, Any], ...]]
_pack_float, _unpack_int = struct.Struct("d").pack, struct.Struct("q").unpack


class Trace(NamedTuple):
    text: str
    """The program, or "" if it changes nothing."""
    tensors: list[Tensor]
    scalars: tuple[int, ...]


def trace(role: str, function: Any, device: torch.device) -> Trace:
    """Trace the function that was given as `role`, which is "score_mod" or "mask_mod"."""
    tape = _Tape(role, device)
    inputs = [Traced(tape, index) for index in range(role == "mask_mod", len(_INPUTS))]
    before = _current.set(tape)
    try:
        result = tape.token(function(*inputs))
    except TypeError as error:
        _check_parameters(role, function, inputs)
        if Traced.__name__ in str(error):  # it met code that takes only real tensors, such as `torch.as_tensor`
            line = traceback.extract_tb(error.__traceback__)[-1].line
            _refuse(role, f"`{line}`" if line else "an operation", f": {error}")
        raise
    finally:
        _current.reset(before)
    text = _text_of(role, tuple(tape.steps), result)
    return Trace(text, tape.tensors, tuple(tape.scalars)) if text else Trace("", [], ())


def _check_parameters(role: str, function: Any, inputs: list[Any]) -> None:
    try:
        inspect.signature(function).bind(*inputs)
    except TypeError:
        raise ValueError(f"{role} is {function!r}, but must be a function of ({_PARAMETERS[role]})") from None


def _refuse(role: str, what: str, why: str = "") -> NoReturn:
    raise NotImplementedError(f"{role} uses {what}, which attnkit.flex_attention cannot compile{why}")


class _Tape:
    def __init__(self, role: str, device: torch.device) -> None:
        self.role, self.device, self._with_grad = role, device, is_grad_enabled()
        self.steps: list[_Step] = []
        self.tensors: list[Tensor] = []
        self.scalars: list[int] = []

    def record(self, name: str, args: tuple[Any, ...], keywords: dict[str, Any] | None = None) -> "Traced":
        is_unrolled = name == "pow" and len(args) == 2 and type(args[1]) in (int, float) and args[1] in UNROLLED_POWERS
        if first := 1 if is_unrolled else FIXED_FROM.get(name):
            token, tokens = self._fixed, (*map(self.token, args[:first]), *map(self._fixed, args[first:]))
        else:
            token, tokens = self.token, tuple(map(self.token, args))
        self.steps.append((name, tokens, tuple((key, token(x)) for key, x in keywords.items()) if keywords else ()))
        if self._with_grad and not is_grad_enabled():  # an autograd function's derivative is not on the tape
            self.steps.append(("opaque", (len(_INPUTS) + len(self.steps) - 1,), ()))
        return Traced(self, len(_INPUTS) + len(self.steps) - 1)

    def _fixed(self, x: Any) -> Any:
        return ("static", x, type(x)) if isinstance(x, int | float) else self.token(x)

    def token(self, x: Any) -> Any:
        if type(x) is Traced:
            return x._step if x._tape is self else _refuse(self.role, "a value that was kept from another call")
        if isinstance(x, Tensor):
            if x.dtype not in _CAPTURED_DTYPES:
                _refuse(self.role, f"a tensor of {x.dtype}")
            self.tensors.append(x)
            return "tensor", len(self.tensors) - 1, x.dtype, x.shape
        if isinstance(x, tuple | list):
            return "tuple", *map(self.token, x)
        if isinstance(x, int | np.bool_ | Integral | torch.SymInt):
            self.scalars.append(whole := int(x))
            if not -(2**63) <= whole < 2**63:
                raise ValueError(f"{self.role} uses the integer {whole}, but int64 is the widest")
            op, kind = "small_scalar" if abs(whole) <= SMALL else "scalar", BOOL if type(x) in (bool, np.bool_) else INT
            return op, len(self.scalars) - 1, kind
        if isinstance(x, float | Real):
            self.scalars += _unpack_int(_pack_float(x))
            return "scalar", len(self.scalars) - 1, FLOAT
        if x is None or x is ... or isinstance(x, str | torch.dtype | torch.device | torch.memory_format):
            return "static", x
        if isinstance(x, slice):
            return "slice", *(None if each is None else int(each) for each in (x.start, x.stop, x.step))
        if isinstance(x, type) and x in _PYTHON_DTYPES:
            return "static", _PYTHON_DTYPES[x]
        return _refuse(self.role, f"a value of type {type(x).__name__}")


_current: ContextVar[_Tape] = ContextVar("attnkit.tape")


class Traced:
    """Stands in for a tensor that depends on the function's arguments."""

    __slots__ = ("_step", "_tape")
    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to this class
    __hash__ = object.__hash__

    def __init__(self, tape: _Tape, step: int) -> None:
        self._tape, self._step = tape, step

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), keywords: Any = None) -> Any:
        tape, name = _current.get(), _operation_of(function)
        if name is None:
            _refuse(tape.role, _name_of(function))
        if function is Tensor.where:
            args = args[1], args[0], *args[2:]
        result = tape.record(name, args, keywords)
        return args[0]._become(result) if keywords and keywords.get("inplace") else result

    def _become(self, result: "Traced") -> "Traced":
        self._step = result._step
        return self

    def _value(self) -> Any:
        return _values(self._tape.role, tuple(self._tape.steps))[self._step]

    @property
    def dtype(self) -> torch.dtype:
        return self._value().dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(getattr(self._value(), "shape", ()))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self._tape.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def where(self, condition: Any, other: Any) -> "Traced":
        return self._tape.record("where", (condition, self, other))

    def __iter__(self) -> Any:
        return (self._tape.record("getitem", (self, index)) for index in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        why = ": write torch.where, &, | and ~ for `if`, `and`, `or` and `not`"
        _refuse(self._tape.role, "the truth value of a tensor, in Python's control flow", why)

    def __index__(self) -> NoReturn:
        _refuse(self._tape.role, "a tensor as a Python number", ": index tensors, and call the functions of torch")

    __int__ = __float__ = __index__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(self._tape.role, name)


def _name_of(function: Any) -> str:
    """Return a function's name, with its library's unless that is PyTorch. A custom `exp` may compute anything."""
    library = library_of(function)
    return function.__name__ if library.partition(".")[0] == "torch" else f"{library}::{function.__name__}"


@lru_cache(_PROGRAMS)
def _operation_of(function: Any) -> str | None:
    name = _name_of(function).partition(".")[0].removeprefix("special_")
    name = name.strip("_") if name.startswith("__") else name
    return name if name in OPERATIONS else ALIASES.get(name)


def _add_methods() -> None:
    def forms(name: str) -> tuple[Callable[..., Traced], ...]:
        def plain(*args: Any, **keywords: Any) -> Traced:
            return args[0]._tape.record(name, args, keywords)

        def in_place(*args: Any, **keywords: Any) -> Traced:
            return args[0]._become(plain(*args, **keywords))

        return plain, in_place, lambda self, other: self._tape.record(name, (other, self))

    for alias, name in ({name: name for name in OPERATIONS if name != "where"} | ALIASES).items():
        plain, in_place, reflected = forms(name)
        methods = {alias: plain, f"{alias}_": in_place}
        if alias in PYTHON_OPERATORS:
            methods |= {f"__{alias}__": plain, f"__i{alias}__": in_place, f"__r{alias}__": reflected}
        if alias in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem"):
            methods[f"__{alias}__"] = plain
        for method, function in methods.items():
            setattr(Traced, method, function)


_add_methods()


# From a tape to its program


@lru_cache(_PROGRAMS)
def _values(role: str, steps: tuple[_Step, ...]) -> list[Any]:
    """Return what each input and each step stands for. Their builder serves to look at, and is never added to."""
    return _play(role, steps, Builder())


def _play(role: str, steps: tuple[_Step, ...], builder: Builder) -> list[Any]:
    kinds = {name: FLOAT if name == "score" else INT for name in _INPUTS}
    values: list[Any] = [Number(builder.node(name, kind), DEFAULT_DTYPES[kind]) for name, kind in kinds.items()]
    for name, tokens, keywords in steps:
        args = (_value_of(token, values, builder) for token in tokens)
        named = {key: _value_of(token, values, builder) for key, token in keywords}
        try:
            values.append((opaque if name == "opaque" else OPERATIONS[name])(*args, **named))
        except (TypeError, AttributeError) as error:
            _refuse(role, f"{name} in a way", ": " + re.sub(r"^\S+(?=\(\))", name, str(error)))
    return values


def _value_of(token: Any, values: list[Any], builder: Builder) -> Any:
    match token:
        case int():
            return values[token]
        case "tensor", slot, dtype, shape:
            return Table.captured(builder, slot, dtype, shape)
        case "slice", *bounds:
            return slice(*bounds)
        case "tuple", *items:
            return tuple(_value_of(item, values, builder) for item in items)
        case "static", value, *_:
            return value
    op, slot, kind = token
    return Number(builder.node(op, INT if kind == BOOL else kind, detail=slot).to(kind), DEFAULT_DTYPES[kind], True)


@lru_cache(_PROGRAMS)
def _text_of(role: str, steps: tuple[_Step, ...], token: Any) -> str:
    builder = Builder()
    result = _value_of(token, _play(role, steps, builder), builder)
    if not isinstance(result, Number) and not (isinstance(result, Table) and set(result.shape) <= {1}):
        held = f"a tensor of shape {result.shape}" if isinstance(result, Table) else type(result).__name__
        raise ValueError(f"{role} returns {held}, but must return one number")
    term, dtype, _ = number(result)
    if role == "mask_mod" and term.kind != BOOL:
        raise ValueError(f"mask_mod returns {dtype}, but must return a bool")
    program = builder.program(term if role == "mask_mod" else term.to(FLOAT))
    last = program.nodes[-1]
    return "" if last.op == "score" or last == ("constant", BOOL, (), True) else program.to_text()
