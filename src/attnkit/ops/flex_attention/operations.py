"""PyTorch's elementwise operations by name, in the primitives of `problem.program` and with PyTorch's dtypes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import torch

from attnkit.problem.program import BOOL, FLOAT, FUNCTIONS, INT, NARROW, Builder, Term

DEFAULT_DTYPES = {BOOL: torch.bool, INT: torch.int64, FLOAT: torch.float32}
UNROLLED_POWERS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)
"""These exponents become part of the program, as they need no logarithm."""
_Operation = Callable[..., Any]


def kind_of(dtype: torch.dtype) -> str:
    return FLOAT if dtype.is_floating_point else BOOL if dtype is torch.bool else INT


class Number(NamedTuple):
    """What a tensor of no dimensions stands for. A Python number is `weak`: only its kind counts in a promotion."""

    term: Term
    dtype: torch.dtype
    weak: bool = False


@dataclass(frozen=True)
class Table:
    """A captured tensor, with the index of each axis that has got one."""

    builder: Builder
    slot: int
    dtype: torch.dtype
    sizes: tuple[int, ...]
    indices: tuple[Term | None, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size, index in zip(self.sizes, self.indices, strict=True) if index is None)


def number(x: Any) -> Any:
    """Load the one entry that is left of a table. Anything else stays as it is."""
    if not isinstance(x, Table):
        return x
    if math.prod(x.shape) != 1:
        raise TypeError(f"it is given a tensor of shape {x.shape}, which must first be indexed down to one number")
    indices = (index or x.builder.constant(0, INT) for index in x.indices)
    return Number(x.builder.node("load", kind_of(x.dtype), *indices, detail=x.slot), x.dtype)


def _index(table: Table, picks: Any) -> Table:
    if not isinstance(table, Table):
        raise TypeError("only captured tensors can be indexed")
    picks = [pick for pick in (picks if type(picks) is tuple else [picks]) if pick is not None]
    if (rest := len(table.shape) - sum(pick is not ... for pick in picks)) < 0:
        raise IndexError(f"too many indices for a captured tensor of shape {table.shape}")
    at = picks.index(...) if ... in picks else len(picks)
    terms = map(_as_index, [*picks[:at], *[":"] * rest, *picks[at + 1 :]])
    return replace(table, indices=tuple(index or next(terms) for index in table.indices))


def _as_index(pick: Any) -> Term | None:
    if pick == ":":
        return None
    if not isinstance(pick := number(pick), Number) or pick.term.kind != INT:
        raise TypeError("an index must be an integer, a colon or an ellipsis")
    return pick.term


def _common_dtype(numbers: list[Number]) -> torch.dtype:
    strong = reduce(torch.promote_types, (x.dtype for x in numbers if not x.weak), torch.bool)
    kind = max((x.term.kind for x in numbers), key=[BOOL, INT, FLOAT].index)
    return strong if kind_of(strong) == kind else DEFAULT_DTYPES[kind]


def _narrowed(term: Term, dtype: torch.dtype) -> Term:
    name = str(dtype).removeprefix("torch.")
    return term.apply("narrow", detail=name) if name in NARROW else term


def _elementwise(formula: _Operation, kinds: str = INT + FLOAT, tests: bool = False) -> _Operation:
    """Wrap a formula on terms, so that its operands are promoted to one of `kinds`, or else to the first of them.

    Floats stay float32 whatever their dtype, as in a kernel of `torch.compile`.
    """

    def operate(*args: Any, **keywords: Any) -> Number:
        args = tuple(map(number, (*([keywords.pop("input")] if "input" in keywords else []), *args)))
        keywords = {name: number(x) for name, x in keywords.items()}
        dtype = _common_dtype([x for x in (*args, *keywords.values()) if isinstance(x, Number)])
        if dtype.is_floating_point and FLOAT not in kinds and not tests:
            raise TypeError("it is given a float, but takes only integers")
        kind = kind_of(dtype) if kind_of(dtype) in kinds else kinds[0]

        def term(x: Any) -> Any:
            return x.term.to(kind) if isinstance(x, Number) else x

        result = formula(*map(term, args), **{name: term(x) for name, x in keywords.items()})
        if tests or (result.kind == FLOAT and not dtype.is_floating_point):
            return Number(result, DEFAULT_DTYPES[result.kind])
        return Number(result if result.kind == FLOAT else _narrowed(result.to(kind_of(dtype)), dtype), dtype)

    return operate


def _floating(formula: _Operation) -> _Operation:
    return _elementwise(formula, FLOAT)


def _testing(formula: _Operation, kinds: str = INT + FLOAT) -> _Operation:
    return _elementwise(formula, kinds, tests=True)


def _unary(op: str) -> _Operation:
    return lambda x: x.apply(op)


def _binary(op: str) -> _Operation:
    return lambda x, other: x.apply(op, other)


def _rounding(formula: _Operation) -> _Operation:
    return _elementwise(lambda x: formula(x) if x.kind == FLOAT else x)


def _trunc(x: Term) -> Term:
    return (x < 0).where(-(-x).apply("floor"), x.apply("floor"))


def _rounded_up(x: Term, other: Term) -> Term:
    """Tell whether a division towards 0 gives more than Python's."""
    rest = x.apply("fmod", other)
    return ~rest.equals(0) & ((rest < 0) ^ (other < 0))


def _remainder(x: Term, other: Term) -> Term:
    return x.apply("fmod", other) + _rounded_up(x, other).where(other, 0)


def _divide(x: Term, other: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode not in (None, "floor", "trunc"):
        raise TypeError(f"it has no rounding_mode {rounding_mode!r}")
    if rounding_mode is None:
        return x.to(FLOAT) / other.to(FLOAT)
    if rounding_mode == "trunc":
        return x.apply("quotient", other) if x.kind == INT else _trunc(x / other)
    whole = x.apply("quotient", other) if x.kind == INT else ((x - x.apply("fmod", other)) / other).apply("round")
    return whole - _rounded_up(x, other).to(x.kind)


def _power(x: Term, exponent: Any) -> Term:
    if isinstance(exponent, Term):
        return x.apply("pow", exponent) if x.kind == FLOAT else _integer_power(x, exponent)
    if exponent < 0:
        return 1 / _power(x.to(FLOAT), -exponent)
    x = x.to(FLOAT) if isinstance(exponent, float) else x
    return x.apply("sqrt") if exponent == 0.5 else reduce(operator.mul, [x] * int(exponent) or [x.like(1)])


def _integer_power(x: Term, exponent: Term) -> Term:
    """Square and multiply. Six bits of the exponent are all that matter before the result overflows."""
    result, square = x.like(1), x
    for bit in range(6):
        result, square = (exponent & 1 << bit).equals(0).where(result, result * square), square * square
    return (((exponent < 0) & ~x.apply("abs").equals(1)) | ((exponent > 0) & x.equals(0))).where(0, result)


def _clamp(x: Term, min: Any = None, max: Any = None) -> Term:
    x = x if min is None else (x < min).where(min, x)
    return x if max is None else (x > max).where(max, x)


def _softplus(x: Term, beta: Any = 1, threshold: Any = 20) -> Term:
    scaled = x * beta
    return (scaled > threshold).where(x, _clamp(scaled, max=threshold).apply("exp").apply("log1p") / beta)


def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        return x * ((x + 0.044715 * x * x * x) * math.sqrt(8 / math.pi)).apply("sigmoid")
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).apply("erf"))


def _logaddexp(x: Term, other: Term) -> Term:
    top = x.apply("maximum", other)
    return top.apply("abs").equals(math.inf).where(top, top + (-(x - other).apply("abs")).apply("exp").apply("log1p"))


def _where(condition: Any, input: Any, other: Any) -> Number:
    if (test := number(condition).term).kind != BOOL:
        raise TypeError("its condition must be a bool")
    return _elementwise(test.where, BOOL + INT + FLOAT)(input, other)


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if dtype is x.dtype and isinstance(x, Table):
        return x
    if dtype.is_complex or (dtype.itemsize < 4 and dtype.is_floating_point and dtype.itemsize != 2):
        raise TypeError(f"it does not know {dtype}")
    term = number(x).term.to(kind_of(dtype))
    return Number(term if dtype is x.dtype else _narrowed(term, dtype), dtype)


def _to(x: Any, *args: Any, **keywords: Any) -> Any:
    """Take the dtype among the arguments, or that of a tensor there. All is on one device."""
    given = [y if isinstance(y, torch.dtype) else y.dtype for y in (*args, *keywords.values()) if _has_dtype(y)]
    return _cast(x, given[0] if given else x.dtype)


def _has_dtype(x: Any) -> bool:
    return isinstance(x, torch.dtype | Table) or (isinstance(x, Number) and not x.weak)


def _filled(like: Any, fill_value: Any, size: Any = (), dtype: torch.dtype | None = None, **_: Any) -> Number:
    if size != ():
        raise TypeError("it can make only a tensor of no dimensions")
    dtype, builder = dtype or like.dtype, number(like).term.builder
    if isinstance(fill_value, int):
        return Number(builder.constant(fill_value, kind_of(dtype)), dtype)
    return _cast(number(fill_value), dtype)


def _detach(x: Any) -> Number:
    term, dtype, _ = number(x)
    return Number(term.apply("detach") if term.kind == FLOAT else term, dtype)


_BITS = BOOL + INT
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"long": torch.int64, "int": torch.int32, "short": torch.int16, "char": torch.int8, "byte": torch.uint8}

OPERATIONS: dict[str, _Operation] = {
    "add": _elementwise(lambda x, other, alpha=None: x + (other * alpha if alpha else other)),
    "sub": _elementwise(lambda x, other, alpha=None: x - (other * alpha if alpha else other)),
    "mul": _elementwise(_binary("mul")),
    "div": _elementwise(_divide),
    "floor_divide": _elementwise(lambda x, other: _divide(x, other, "floor")),
    "remainder": _elementwise(_remainder),
    "pow": _elementwise(_power),
    "square": _elementwise(lambda x: x * x),
    "sign": _elementwise(Term.sign),
    "clamp": _elementwise(_clamp),
    "clamp_min": _elementwise(lambda x, min: _clamp(x, min)),
    "clamp_max": _elementwise(lambda x, max: _clamp(x, None, max)),
    "addcmul": _elementwise(lambda x, tensor1, tensor2, value=1: x + value * tensor1 * tensor2),
    **{op: _elementwise(_binary(op)) for op in ("fmod", "minimum", "maximum")},
    **{op: _elementwise(_unary(op)) for op in ("neg", "abs")},
    # Rounding
    "floor": _rounding(_unary("floor")),
    "round": _rounding(_unary("round")),
    "ceil": _rounding(lambda x: -(-x).apply("floor")),
    "trunc": _rounding(_trunc),
    "frac": _floating(lambda x: x - _trunc(x)),
    # Functions of floats
    **{op: _floating(_unary(op)) for op in (*FUNCTIONS, "sqrt")},
    "rsqrt": _floating(lambda x: 1 / x.apply("sqrt")),
    "reciprocal": _floating(lambda x: 1 / x),
    "tan": _floating(lambda x: x.apply("sin") / x.apply("cos")),
    "sinh": _floating(lambda x: (x.apply("expm1") - (-x).apply("expm1")) * 0.5),
    "cosh": _floating(lambda x: (x.apply("exp") + (-x).apply("exp")) * 0.5),
    "hypot": _floating(lambda x, other: (x * x + other * other).apply("sqrt")),
    "lerp": _floating(lambda x, end, weight: x + weight * (end - x)),
    "logaddexp": _floating(_logaddexp),
    # Activations
    "relu": _elementwise(lambda x, inplace=False: (x <= 0).where(0, x)),
    "leaky_relu": _floating(lambda x, negative_slope=0.01, inplace=False: (x > 0).where(x, x * negative_slope)),
    "elu": _floating(lambda x, alpha=1, inplace=False: (x > 0).where(x, alpha * _clamp(x, max=0).apply("expm1"))),
    "hardtanh": _floating(lambda x, min_val=-1, max_val=1, inplace=False: _clamp(x, min_val, max_val)),
    "silu": _floating(lambda x, inplace=False: x * x.apply("sigmoid")),
    "gelu": _floating(_gelu),
    "softplus": _floating(_softplus),
    "log_sigmoid": _floating(lambda x: -_softplus(-x)),
    # Tests, logic and bits
    "eq": _testing(lambda x, other: x.equals(other)),
    "ne": _testing(lambda x, other: ~x.equals(other)),
    "lt": _testing(lambda x, other: x < other),
    "le": _testing(lambda x, other: x <= other),
    "gt": _testing(lambda x, other: x > other),
    "ge": _testing(lambda x, other: x >= other),
    "isnan": _testing(lambda x: ~x.equals(x)),
    "isinf": _testing(lambda x: x.apply("abs").equals(math.inf), FLOAT),
    "isneginf": _testing(lambda x: x.equals(-math.inf), FLOAT),
    "isfinite": _testing(lambda x: x.apply("abs") < math.inf, FLOAT),
    "logical_not": _testing(operator.invert, BOOL),
    "bitwise_not": _elementwise(operator.invert, _BITS),
    **{f"logical_{op}": _testing(_binary(op), BOOL) for op in ("and", "or", "xor")},
    **{f"bitwise_{op}": _elementwise(_binary(op), _BITS) for op in ("and", "or", "xor")},
    **{f"bitwise_{side}_shift": _elementwise(_binary(f"shift_{side}"), INT) for side in ("left", "right")},
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, _cast(number(value), x.dtype), x),
    # Indexing, casts and new numbers
    "getitem": _index,
    "embedding": lambda index, weight, **_: _index(weight, index),
    "to": _to,
    "bool": lambda x: _cast(x, torch.bool),
    **{name: lambda x, dtype=dtype: _cast(x, dtype) for name, dtype in _CASTS.items()},
    "detach": _detach,
    **dict.fromkeys(("clone", "contiguous", "positive", "squeeze", "cpu"), lambda x: x),
    "full_like": _filled,
    "zeros_like": lambda like, **options: _filled(like, 0, **options),
    "ones_like": lambda like, **options: _filled(like, 1, **options),
    "new_zeros": lambda like, size, **options: _filled(like, 0, size, **options),
    "new_ones": lambda like, size, **options: _filled(like, 1, size, **options),
    "new_full": lambda like, size, fill_value, **options: _filled(like, fill_value, size, **options),
    "new_tensor": lambda like, data, **options: _filled(like, data, **options),
}

PYTHON_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
"""The binary ones, which also have reflected and in-place forms."""
ALIASES = PYTHON_OPERATORS | {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"},
    **{"min": "minimum", "max": "maximum", "clip": "clamp", "absolute": "abs", "sgn": "sign", "arctan": "atan"},
    **{"invert": "bitwise_not", "pos": "positive", "expit": "sigmoid", "type": "to", "type_as": "to"},
}
