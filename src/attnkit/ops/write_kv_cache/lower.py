"""From the arguments of `write_kv_cache` to a `CacheWriteProblem`."""

from attnkit.ops.checks import FLOATS, INDICES, Specs, check_dtype, check_one_device, check_shape, required
from attnkit.ops.layouts import cache_view, check_heads, check_same_tokens, view_in
from attnkit.ops.quantisation import BY_POSITION, QUANTISED_ELEMENTS, ScaleMode, lower_scales
from attnkit.problem.cache_write import CacheWriteProblem, Transfer
from attnkit.problem.view import View

SCALES = ("k_scale", "k_offset", "v_scale", "v_offset")
_GIVEN_SCALES = (ScaleMode.CHANNEL.value, ScaleMode.HEAD.value, ScaleMode.BLOCK.value)
"""Modes in which a scale covers other tokens too, so that it cannot be chosen for this one."""


def written_names(modes: tuple[int, int]) -> list[str]:
    """The arguments that a call changes, if it has them."""
    return ["k_cache", "v_cache", *(name for name in SCALES if modes["kv".index(name[0])] not in _GIVEN_SCALES)]


def lower(specs: Specs, layout: str, modes: tuple[int, int]) -> CacheWriteProblem:
    check_one_device(specs.values())
    sides = _sides(specs, modes)
    check_dtype(specs["k"], FLOATS)
    check_dtype(specs["k_cache"], (*FLOATS, *QUANTISED_ELEMENTS))
    if "v" in sides:
        check_dtype(specs["v"], [specs["k"].dtype], ", like k")
        check_dtype(specs["v_cache"], [specs["k_cache"].dtype], ", like k_cache")
    tokens = [view_in("TND", specs[side]) for side in sides]
    caches = tuple(cache_view(layout, specs[f"{side}_cache"]) for side in sides)
    count = tokens[0].shape.token
    for side, cache in zip(sides, caches, strict=True):
        check_heads(cache, specs[cache.name])
        check_same_tokens(cache, caches[0], specs)
        check_shape(specs[side], (count, cache.shape.head, cache.channels), why=f" for k's tokens and {cache.name}")
    scales = lower_scales(specs, caches, modes, None, specs["k"].dtype)
    computed = [mode not in _GIVEN_SCALES for mode in modes]
    check_dtype(specs["slots"], INDICES)
    check_shape(specs["slots"], (count,), why=", one for each token")
    transfers = tuple(map(Transfer, tokens, caches, scales, computed))
    return CacheWriteProblem(transfers, View.of(specs["slots"], "S"), _positions(specs, modes, count))


def _sides(specs: Specs, modes: tuple[int, int]) -> str:
    if "v" in specs:
        required(specs, "v_cache", " with v")
        return "kv"
    for name in ("v_cache", "v_scale", "v_offset"):
        if name in specs:
            raise ValueError(f"{name} is a tensor of shape {tuple(specs[name].shape)}, but must be None as v is")
    if modes[1]:
        raise ValueError(f"v_quant_mode is {modes[1]}, but must be 0 as v is None")
    return "k"


def _positions(specs: Specs, modes: tuple[int, int], count: int) -> View | None:
    spec, needing = specs.get("positions"), [mode for mode in modes if mode in BY_POSITION]
    if spec is None:
        if needing:
            raise ValueError(f"positions is None, but is required as scales go by position in mode {needing[0]}")
        return None
    if not needing:
        raise ValueError(f"positions is a tensor of shape {tuple(spec.shape)}, but must be None in mode {modes[0]}")
    check_dtype(spec, INDICES)
    check_shape(spec, (count, 2), why=", a sequence and a position for each token")
    return View.of(spec, "SD")
