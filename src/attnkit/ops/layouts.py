"""The names of tensor layouts, and what each means."""

from typing import NamedTuple

from attnkit.ops.checks import INDICES, bad_shape, check_dtype, one_of
from attnkit.ops.quantisation import QUANTISED_ELEMENTS
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.problem.view import Addressing, Element, Spec, Specs, View

_NZ_GROUP_BYTES = 32


class _LayoutAxes(NamedTuple):
    axes: str
    addressing: Addressing
    shape: str
    """The shape as the manual writes it, for messages."""


LAYOUTS = {
    "BSND": _LayoutAxes("BSND", Addressing.PADDED, "(B, S, N, D)"),
    "BNSD": _LayoutAxes("BNSD", Addressing.PADDED, "(B, N, S, D)"),
    "TND": _LayoutAxes("SND", Addressing.PACKED, "(T, N, D)"),
    "PA_BBND": _LayoutAxes("BSND", Addressing.PAGED, "(pages, page size, N, D)"),
    "PA_BNBD": _LayoutAxes("BNSD", Addressing.PAGED, "(pages, N, page size, D)"),
    "PA_NZ": _LayoutAxes("BNGSD", Addressing.PAGED, "(pages, N, D / D0, page size, D0)"),
}
UNPAGED = ("BSND", "BNSD", "TND")
PAGED = ("PA_BBND", "PA_BNBD", "PA_NZ")


def layout_name(argument: str, value: object, allowed: tuple[str, ...], why: str = "") -> str:
    if not isinstance(value, str) or value.upper() not in allowed:
        raise ValueError(f"{argument} is {value!r}, but must be {one_of(allowed)}{why}")
    return value.upper()


def nz_group(spec: Spec) -> int:
    """Return how many channels the NZ layout keeps together."""
    return max(16, _NZ_GROUP_BYTES // spec.dtype.itemsize)


def view_in(layout: str, spec: Spec) -> View:
    axes, addressing, shape = LAYOUTS[layout]
    if len(spec.shape) != len(axes):
        raise bad_shape(spec, f"{shape} in layout {layout}")
    if layout == "PA_NZ" and spec.shape[-1] != (group := nz_group(spec)):
        raise bad_shape(spec, f"{shape} with D0 = {group} in layout {layout}")
    return View.of(spec, axes, addressing)


def cache_view(layout: str, spec: Spec) -> View:
    """View keys or values, whose integer dtypes stand for quantised elements."""
    element = QUANTISED_ELEMENTS.get(spec.dtype) or Element.of(spec.dtype)
    if layout == "PA_NZ" and element.per_item > 1:
        raise ValueError(f"{spec.name} packs {element.name.lower()}, which is not defined in layout {layout}")
    return view_in(layout, spec)._replace(element=element)


def check_head_size(view: View) -> None:
    if not 1 <= view.channels <= MAX_HEAD_SIZE:
        raise ValueError(f"{view.name} has head size {view.channels}, but it must be from 1 to {MAX_HEAD_SIZE}")


def check_rotary_width(rotary: View, plain: View) -> None:
    if not 1 <= rotary.channels <= MAX_HEAD_SIZE - plain.channels:
        wanted = f"from 1 to {MAX_HEAD_SIZE} less {plain.name}'s"
        raise ValueError(f"{rotary.name} has width {rotary.channels}, but it must be {wanted}")


def check_heads(view: View, spec: Spec) -> None:
    if view.shape.head == 0:
        raise bad_shape(spec, "a tensor with at least one head")
    check_head_size(view)


def check_same_tokens(view: View, like: View, specs: Specs) -> None:
    if view.shape[:3] != like.shape[:3] or view.addressing is not like.addressing:
        wanted = f"{like.name}'s shape, {tuple(specs[like.name].shape)}, in all but the head size"
        raise bad_shape(specs[view.name], wanted)


def per_pair_view(spec: Spec, forms: tuple[str, ...], batch: int, heads: int, rows: str, why: str = "") -> View:
    """View a mask or a bias. Whether it covers the queries and the keys depends on the lengths of each call."""
    for axes in forms:
        if len(axes) == len(spec.shape):
            view = View.of(spec, axes)
            if view.shape.outer in (1, batch) and view.shape.head in (1, heads):
                return view
    sizes = {"B": f"{batch} or 1", "N": f"{heads} or 1", "S": rows, "D": "keys"}
    raise bad_shape(spec, one_of(f"({', '.join(sizes[axis] for axis in axes)})" for axes in forms) + why)


def block_table_view(table: Spec, cache: Spec, pages: View, batch: int) -> View:
    check_dtype(table, INDICES)
    if len(table.shape) != 2 or table.shape[0] != batch:
        raise bad_shape(table, f"({batch}, pages per sequence)")
    if pages.shape.token == 0:
        raise bad_shape(cache, "a cache whose pages hold at least one token")
    return View.of(table, "BS")
