"""Checking the tensors of `rope` and of `fused_rope`, and lowering both to a `RopeProblem`."""

from typing import NamedTuple

from attnkit.ops.checks import (
    FLOATS,
    INDICES,
    bad_shape,
    check_dtype,
    check_like,
    check_one_device,
    check_shape,
    required,
)
from attnkit.ops.layouts import LAYOUTS, view_in
from attnkit.problem.rope import HeadNorm, Heads, Pairing, RopeProblem
from attnkit.problem.view import Spec, Specs, View

CACHES = ("k_cache", "v_cache")


class RopeFusion(NamedTuple):
    """The options of `fused_rope`. The last three describe the norms, if they have weights."""

    head_dim: int
    interleaved: bool = False
    eps: float = 0.0
    weight_plus_one: bool = False
    round_first: bool = False


def checked_results(specs: Specs, layout: str, pairing: Pairing) -> list[Spec]:
    """Check a call of `rope`, and return its results."""
    check_one_device(specs.values())
    q, axes = required(specs, "q"), LAYOUTS[layout].axes
    inputs = [specs[name] for name in ("q", "k") if name in specs]
    check_dtype(q, FLOATS)
    for x in inputs:
        check_dtype(x, [q.dtype], ", like q")
        if len(x.shape) != len(axes):
            raise bad_shape(x, f"{LAYOUTS[layout].shape} in layout {layout}")
        if any(axis != "N" and size != wanted for axis, size, wanted in zip(axes, x.shape, q.shape, strict=True)):
            raise bad_shape(x, f"q's shape, {tuple(q.shape)}, in all but the number of heads")
        _check_tables(specs, dict(zip(axes, x.shape, strict=True)), axes, pairing)
    return [Spec.dense(f"{x.name}_out", x.dtype, tuple(x.shape), x.device) for x in inputs]


def table_axes(rank: int, layout_axes: str) -> str:
    """Name the axes of a table. One with fewer than q has no heads."""
    return layout_axes if rank == len(layout_axes) else "BSD"[-rank:]


def _check_tables(specs: Specs, sizes: dict[str, int], axes: str, pairing: Pairing) -> None:
    cos, positions = required(specs, "cos"), specs.get("positions")
    check_dtype(cos, FLOATS)
    if positions:
        check_dtype(positions, INDICES)
        _check_broadcasts(positions, ["S", "BS"] if "B" in axes else ["S"], sizes)
        if len(cos.shape) != 2 or (cos.shape[0] == 0 and all(size != 0 for size in positions.shape)):
            raise bad_shape(cos, "(rows, width), with a row for every position")
    else:
        _check_broadcasts(cos, [table_axes(rank, axes) for rank in range(2, len(axes) + 1)], sizes)
    width, channels = cos.shape[-1], sizes["D"]
    if pairing.half_tables and 2 * width > channels:
        raise bad_shape(
            cos, f"at most {channels // 2} wide, with an entry for each rotated pair of a head's {channels}"
        )
    if not pairing.half_tables and (width % 2 or width > channels):
        raise bad_shape(cos, f"of an even width, with an entry for each rotated channel of a head's {channels}")
    check_dtype(required(specs, "sin"), FLOATS)
    check_shape(specs["sin"], tuple(cos.shape), why=", like cos")


def _check_broadcasts(spec: Spec, forms: list[str], sizes: dict[str, int]) -> None:
    """Require one of these forms. The width may be anything, and only beside an axis for heads may tokens broadcast."""

    def broadcasts(axis: str, form: str) -> bool:
        return axis != "S" or "N" in form

    def fits(axis: str, size: int, form: str) -> bool:
        return axis == "D" or size == sizes[axis] or (size == 1 and broadcasts(axis, form))

    def size_in_words(axis: str, form: str) -> str:
        return "width" if axis == "D" else f"{sizes[axis]}{' or 1' * (broadcasts(axis, form) and sizes[axis] != 1)}"

    def in_words(form: str) -> str:
        return f"({', '.join(size_in_words(axis, form) for axis in form)}{',' * (len(form) == 1)})"

    for form in forms:
        if len(form) == len(spec.shape) and all(map(fits, form, spec.shape, [form] * len(form))):
            return
    raise bad_shape(spec, " or ".join(map(in_words, forms)))


def lower(specs: Specs, results: list[Spec], layout: str, pairing: Pairing) -> RopeProblem:
    rotary = specs["cos"].shape[-1] * (1 + pairing.half_tables)
    pairs = zip("qk", results, strict=False)
    parts = [Heads(view_in(layout, specs[name]), view_in(layout, out), rotary) for name, out in pairs]
    return _problem(parts, specs, LAYOUTS[layout].axes, pairing, HeadNorm())


def _problem(parts: list[Heads], specs: Specs, axes: str, pairing: Pairing, norm: HeadNorm) -> RopeProblem:
    cos, sin = (View.of(specs[name], table_axes(len(specs[name].shape), axes)) for name in ("cos", "sin"))
    positions = View.of(given, "BS"[-len(given.shape) :]) if (given := specs.get("positions")) else None
    return RopeProblem(tuple(part for part in parts if 0 not in part.x.shape), cos, sin, positions, pairing, norm)


def lower_fused(specs: Specs, fusion: RopeFusion) -> tuple[RopeProblem, list[Spec], Specs]:
    """Check and lower a call of `fused_rope`. Also return its results, and its specs with each cache a `_window`."""
    check_one_device(specs.values())
    pairing, cached = Pairing(fusion.interleaved), "k_cache" in specs
    q, k = (_by_head(required(specs, name), fusion.head_dim) for name in "qk")
    q_out, k_out = checked_results({**specs, "q": q, "k": k}, "BSND", pairing)
    parts = []
    for x, out in ((q, q_out), (k, k_out)):
        if weight := specs.get(f"{x.name}_norm_weight"):
            check_dtype(weight, FLOATS)
            check_shape(weight, (fusion.head_dim,))
        norm_weight = View.of(weight, "D") if weight else None
        parts.append(Heads(View.of(x, "BSND"), View.of(out, "BSND"), specs["cos"].shape[-1], norm_weight))
    if cached:
        v_cache = required(specs, "v_cache", " beside k_cache")
        v = _by_head(required(specs, "v", " beside k_cache"), view_in("BNSD", v_cache).channels)
        check_like(v, k._replace(shape=(*k.shape[:3], v.shape[3])))
        specs = {**specs, "k_cache": _window(specs["k_cache"], k), "v_cache": _window(v_cache, v)}
        parts[1] = parts[1]._replace(out=View.of(specs["k_cache"], "BNSD"))
        parts.append(Heads(View.of(v, "BSND"), View.of(specs["v_cache"], "BNSD"), 0))
    problem = _problem(parts, specs, "BSND", pairing, HeadNorm(*fusion[2:]))
    return problem, [q_out] if cached else [q_out, k_out], specs


def _by_head(x: Spec, head_dim: int) -> Spec:
    if len(x.shape) != 3 or head_dim < 1 or x.shape[2] % head_dim:
        raise bad_shape(x, f"(B, S, N * {head_dim})")
    strides = (*x.strides[:2], x.strides[2] * head_dim, x.strides[2])
    return x._replace(shape=(*x.shape[:2], x.shape[2] // head_dim, head_dim), strides=strides)


def _window(cache: Spec, x: Spec) -> Spec:
    """Describe the stretch of a cache that takes these tokens."""
    batch, tokens, heads, channels = x.shape
    check_dtype(cache, [x.dtype], f", like {x.name}")
    if len(cache.shape) != 4 or (*cache.shape[:2], cache.shape[3]) != (batch, heads, channels):
        raise bad_shape(cache, f"({batch}, {heads}, capacity, {channels})")
    return cache._replace(shape=(batch, heads, tokens, channels))
