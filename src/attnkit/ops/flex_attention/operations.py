"""PyTorch's operations by name, in the primitives of `problem.program` and with PyTorch's dtypes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from attnkit.ops.flex_attention.values import (
    DEFAULT_DTYPES,
    Number,
    Table,
    broadcasting,
    entries,
    indexed,
    kind_of,
    number,
    squeezed,
)
from attnkit.problem.program import BOOL, FLOAT, FUNCTIONS, INT, NARROW, Term

UNROLLED_POWERS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)
"""These exponents become part of the program, as they need no logarithm."""
FIXED_FROM = {"norm": 1, "squeeze": 1, "bucketize": 2, "searchsorted": 2, "embedding": 2}
"""From which argument on an operation's Python numbers are not operands, since they choose what it does."""
_Operation = Callable[..., Any]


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
        args = *([keywords.pop("input")] if "input" in keywords else []), *args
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

    return broadcasting(operate)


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
    """Square and multiply. Any larger exponent than six bits hold overflows, to 0 if x is even."""
    result, square = x.like(1), x
    for bit in range(6):
        result, square = (exponent & 1 << bit).equals(0).where(result, result * square), square * square
    return (((exponent < 0) & ~x.apply("abs").equals(1)) | ((exponent > 63) & (x & 1).equals(0))).where(0, result)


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


def _atan2(y: Term, other: Term) -> Term:
    steep, half_turn = y.apply("abs") > other.apply("abs"), (y < 0).where(y.like(-math.pi), math.pi)
    slope = steep.where(-other, y) / steep.where(y, other.equals(0).where(1, other))
    return slope.apply("atan") + steep.where(half_turn * 0.5, (other < 0).where(half_turn, 0))


def _asinh(x: Term) -> Term:
    sign = (x < 0).where(x.like(-1), 1)  # `abs` would have no slope at 0
    size = x * sign
    moderate = _clamp(size, max=1e18)
    return sign * (size + size * moderate / (1 + (1 + moderate * moderate).apply("sqrt"))).apply("log1p")


def _nan_to_num(x: Term, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Term:
    largest = torch.finfo(torch.float32).max
    finite = x.equals(math.inf).where(posinf or largest, x.equals(-math.inf).where(neginf or -largest, x))
    return x.equals(x).where(finite, nan or 0)


def _ignoring_nan(op: str) -> _Operation:
    return _elementwise(lambda x, other: x.equals(x).where(other.equals(other).where(x.apply(op, other), x), other))


@broadcasting
def _where(condition: Number, input: Any, other: Any) -> Any:
    if (test := condition.term).kind != BOOL:
        raise TypeError("its condition must be a bool")
    return _elementwise(test.where, BOOL + INT + FLOAT)(input, other)


@broadcasting
def _cast(x: Number, dtype: torch.dtype) -> Number:
    term = x.term.to(kind_of(dtype))
    return Number(term if dtype is x.dtype else _narrowed(term, dtype), dtype)


def _to(x: Any, *args: Any, **keywords: Any) -> Any:
    """Take the dtype among the arguments, or that of a tensor there. All is on one device."""
    given = [y if isinstance(y, torch.dtype) else y.dtype for y in (*args, *keywords.values()) if _has_dtype(y)]
    return _cast(x, given[0] if given else x.dtype)


def _has_dtype(x: Any) -> bool:
    return isinstance(x, torch.dtype | Table) or (isinstance(x, Number) and not x.weak)


def _filled(like: Any, fill_value: Any, size: Any = (), dtype: torch.dtype | None = None, **_: Any) -> Any:
    if size != ():
        raise TypeError("it can make only a tensor of no dimensions")
    dtype, builder = dtype or like.dtype, number(like).term.builder
    if isinstance(fill_value, int):
        return Number(builder.constant(fill_value, kind_of(dtype)), dtype)
    return _cast(number(fill_value), dtype)


def _marking(op: str) -> _Operation:
    return broadcasting(lambda x: Number(x.term.apply(op) if x.term.kind == FLOAT else x.term, x.dtype))


_detach, opaque = _marking("detach"), _marking("opaque")


def _embedding(index: Any, weight: Table, padding_idx: int | None = None, max_norm: Any = None, **options: Any) -> Any:
    if max_norm is not None or options.get("scale_grad_by_freq"):
        raise TypeError("it takes neither max_norm nor scale_grad_by_freq")
    row = indexed(weight, number(index))
    if padding_idx is None:
        return row
    return _where(_testing(lambda x: x.equals(padding_idx % weight.shape[0]))(index), _detach(row), row)


# Reductions over a short vector


def _reduction(op: str, prepare: _Operation = lambda x: x) -> _Operation:
    """A vector has only one axis, so `dim` and `keepdim` decide nothing."""
    return lambda x, dim=None, keepdim=False: reduce(OPERATIONS[op], entries(prepare(x)))


def _widened(x: Any) -> Any:
    return x if x.dtype.is_floating_point else _cast(x, torch.int64)


_sum = _reduction("add", _widened)


def _extreme(op: str) -> _Operation:
    """Return `torch.max` or `torch.min`, of two tensors or over one."""

    def operate(x: Any, other: Any = None) -> Any:
        if isinstance(other, Number) and other.weak:
            raise TypeError("it takes a tensor or nothing: write `clamp` for a number, `amax` or `amin` for a dim")
        return _reduction(op)(x) if other is None else OPERATIONS[op](x, other)

    return operate


def _mean(x: Any, dim: Any = None, keepdim: Any = False) -> Any:
    return _floating(lambda total: total / len(entries(x)))(_sum(x))


def _dot(x: Any, other: Any) -> Any:
    if len(entries(x)) != len(entries(other)):
        raise TypeError("its vectors differ in length")
    return _sum(OPERATIONS["mul"](x, other))


def _norm(x: Any, p: Any = None, dim: Any = None, keepdim: Any = False, **options: Any) -> Any:
    p = options.get("ord", p)
    if p in (1, math.inf):
        return _reduction("add" if p == 1 else "maximum")(OPERATIONS["abs"](x))
    if p not in (None, "fro", 2):
        raise TypeError(f"it is of order {p}, but must be of 1, 2 or inf")
    # As in PyTorch, a vector of zeros has no gradient.
    return _floating(lambda y: y.equals(0).where(0, y.equals(0).where(1, y).apply("sqrt")))(_dot(x, x))


def _bucketize(x: Any, boundaries: Any, *, out_int32: bool = False, right: bool = False, side: Any = None) -> Any:
    passed = OPERATIONS["logical_not"](OPERATIONS["lt" if right or side == "right" else "le"](number(x), boundaries))
    return _cast(_sum(passed), torch.int32 if out_int32 else torch.int64)


_BITS = BOOL + INT
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"long": torch.int64, "int": torch.int32, "short": torch.int16, "char": torch.int8, "byte": torch.uint8}

OPERATIONS: dict[str, _Operation] = {
    "add": _elementwise(lambda x, other, alpha=None: x + (other * alpha if alpha else other)),
    "sub": _elementwise(lambda x, other, alpha=None: x - (other * alpha if alpha else other)),
    "rsub": _elementwise(lambda x, other: other - x),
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
    "fmin": _ignoring_nan("minimum"),
    "fmax": _ignoring_nan("maximum"),
    "nan_to_num": _floating(_nan_to_num),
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
    "asin": _floating(lambda x: _atan2(x, ((1 - x) * (1 + x)).apply("sqrt"))),
    "acos": _floating(lambda x: _atan2(((1 - x) * (1 + x)).apply("sqrt"), x)),
    "atan2": _floating(_atan2),
    "asinh": _floating(_asinh),
    "acosh": _floating(lambda x: (x - 1 + (x - 1).apply("sqrt") * (x + 1).apply("sqrt")).apply("log1p")),
    "atanh": _floating(lambda x: (x.apply("log1p") - (-x).apply("log1p")) * 0.5),
    "logit": _floating(lambda x: (x / (1 - x)).apply("log")),
    "hypot": _floating(lambda x, other: (x * x + other * other).apply("sqrt")),
    "lerp": _floating(lambda x, end, weight: x + weight * (end - x)),
    "logaddexp": _floating(_logaddexp),
    # Activations
    "relu": _elementwise(lambda x, inplace=False: (x <= 0).where(0, x)),
    "leaky_relu": _floating(lambda x, negative_slope=0.01, inplace=False: (x > 0).where(x, x * negative_slope)),
    "elu": _floating(lambda x, alpha=1, inplace=False: (x > 0).where(x, alpha * _clamp(x, max=0).apply("expm1"))),
    "hardtanh": _floating(lambda x, min_val=-1, max_val=1, inplace=False: _clamp(x, min_val, max_val)),
    "silu": _floating(lambda x, inplace=False: x * x.apply("sigmoid")),
    "mish": _floating(lambda x, inplace=False: x * _softplus(x).apply("tanh")),
    "softsign": _floating(lambda x: x / (1 + x.apply("abs"))),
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
    "isposinf": _testing(lambda x: x.equals(math.inf), FLOAT),
    "isneginf": _testing(lambda x: x.equals(-math.inf), FLOAT),
    "isfinite": _testing(lambda x: x.apply("abs") < math.inf, FLOAT),
    "logical_not": _testing(operator.invert, BOOL),
    "bitwise_not": _elementwise(operator.invert, _BITS),
    **{f"logical_{op}": _testing(_binary(op), BOOL) for op in ("and", "or", "xor")},
    **{f"bitwise_{op}": _elementwise(_binary(op), _BITS) for op in ("and", "or", "xor")},
    **{f"bitwise_{side}_shift": _elementwise(_binary(f"shift_{side}"), INT) for side in ("left", "right")},
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, _cast(number(value), x.dtype), x),
    # Reductions
    "sum": _sum,
    "mean": _mean,
    "prod": _reduction("mul", _widened),
    "any": _reduction("logical_or", lambda x: _cast(x, torch.bool)),
    "all": _reduction("logical_and", lambda x: _cast(x, torch.bool)),
    **{f"a{op[:3]}": _reduction(op) for op in ("minimum", "maximum")},
    **{op[:3]: _extreme(op) for op in ("minimum", "maximum")},
    "dot": _dot,
    "norm": _norm,
    "isin": lambda x, test_elements: OPERATIONS["any"](OPERATIONS["eq"](number(x), test_elements)),
    "bucketize": _bucketize,
    "searchsorted": lambda boundaries, x, **options: _bucketize(x, boundaries, **options),
    # Indexing, casts and new numbers
    "getitem": indexed,
    "embedding": _embedding,
    "squeeze": squeezed,
    "to": _to,
    "bool": lambda x: _cast(x, torch.bool),
    **{name: lambda x, dtype=dtype: _cast(x, dtype) for name, dtype in _CASTS.items()},
    "detach": _detach,
    **dict.fromkeys(("clone", "contiguous", "positive", "cpu"), lambda x, memory_format=None: x),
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
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "matmul": "dot"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
"""The binary ones, which also have reflected and in-place forms."""
ALIASES = PYTHON_OPERATORS | {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"},
    **{"clip": "clamp", "absolute": "abs", "sgn": "sign", "index": "getitem"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{"linalg_norm": "norm", "linalg_vector_norm": "norm"},
    **{"invert": "bitwise_not", "pos": "positive", "expit": "sigmoid", "type": "to", "type_as": "to"},
}
