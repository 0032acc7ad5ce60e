"""Two repairs to Triton 3.6's handling of records, which 3.7 does not need. Code that 3.6 compiles is not changed."""

from typing import Any

import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction

_deserialize = ASTFunction.deserialize


def _type_of_record(values: list[Any], fields: list[str] | None = None) -> Any:
    """Its own fails on a field that is None or a string, as in `record is None` and `len(records)`."""
    return tl.tuple_type([(x if isinstance(x, tl.core.base_value) else tl.constexpr(x)).type for x in values], fields)


def _retyped(value: Any) -> Any:
    """It types a record before the records inside it are filled, and their fields then turn into None."""
    if isinstance(value, tl.tuple):
        value.type = _type_of_record([_retyped(field) for field in value.values], value.type.fields)
    return value


def apply() -> None:
    if triton.__version__.startswith("3.6."):
        tl.core._type_for_tuple_values = _type_of_record
        ASTFunction.deserialize = lambda prototype, function: _retyped(_deserialize(prototype, function))
