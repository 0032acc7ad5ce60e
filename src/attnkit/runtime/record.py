"""Records: structures with named fields, which Python fills and kernels read and write."""

import ctypes
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, get_args, get_origin, get_type_hints

from attnkit.problem.view import Element
from attnkit.runtime.values import ADDRESS, Pointer, Value

if TYPE_CHECKING:
    from _ctypes import _PyCStructType as _StructureType
else:
    _StructureType = type(ctypes.Structure)

CACHE_LINE = 64
_C_TYPES: dict[Any, Any] = {
    Element.INT64: ctypes.c_int64,
    Element.INT32: ctypes.c_int32,
    Element.FLOAT32: ctypes.c_float,
}

Floats = Annotated[Pointer[float], Element.FLOAT32]
Ints = Annotated[Pointer[int], Element.INT64]
Int32s = Annotated[Pointer[int], Element.INT32]
Counter = Annotated[Ints, 1]
"""A field that threads count on with `fetch_add`."""


class Field(NamedTuple):
    """The type of a record's field, parsed from its annotation."""

    item: Any
    """An element or a record class."""
    pointer: bool = False
    length: int | None = None
    """The number of items, for an array that lies in the record itself."""

    @staticmethod
    def of(annotation: Any) -> "Field":
        base, *notes = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
        if get_origin(base) is not Pointer:
            return Field({int: Element.INT64, float: Element.FLOAT32}.get(base, base))
        item = notes.pop(0) if notes and isinstance(notes[0], Element) else get_args(base)[0]
        return Field(item, True, *notes)

    @property
    def c_type(self) -> Any:
        item = _C_TYPES.get(self.item, self.item)
        if not self.pointer:
            return item
        return ctypes.c_int64 if self.length is None else item * self.length


class _LaidOut(_StructureType):
    """Lays out a class's annotated fields as a C structure."""

    def __init__(cls: Any, *definition: Any) -> None:
        super().__init__(*definition)
        hints = get_type_hints(cls, include_extras=True)
        cls.fields = {name: Field.of(hint) for name, hint in hints.items() if get_origin(hint) is not ClassVar}
        cls._fields_ = [(name, field.c_type) for name, field in cls.fields.items()]
        cls.size = ctypes.sizeof(cls)


class Record(ctypes.Structure, metaclass=_LaidOut):
    """The base of every record.

    A field is an `int`, a `float`, a record, a pointer such as `Floats` or `Pointer[SomeRecord]`, or an array,
    `Annotated[Floats, count]`. Python gives pointers as addresses.
    """

    size: ClassVar[int]
    fields: ClassVar[dict[str, Field]]

    @classmethod
    def at(cls, address: Any) -> "Reference":
        return Reference(address, cls)


@dataclass(frozen=True)
class Reference(Value):
    """A record as a kernel holds it: by its address."""

    record: type[Record]

    def _find(self, name: str) -> tuple[Field, Pointer[Any]]:
        field = self.record.fields[name]
        return field, Pointer(self.ir, field.item).plus_bytes(getattr(self.record, name).offset)

    def get(self, name: str) -> Any:
        field, at = self._find(name)
        if not field.pointer:
            return at[0]
        return at if field.length else at.holding(at.read(ADDRESS))

    def set(self, name: str, value: Any) -> None:
        field, at = self._find(name)
        if field.pointer:
            at.write(value.ir)
        else:
            at[0] = value


def pointer_to(address: int) -> Any:
    """Return the address unchanged, typed so that Python may store it in a pointer field."""
    return address
