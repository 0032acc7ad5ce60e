"""`write_kv_cache`: its arguments, their lowering to a `CacheWriteProblem`, and its registered operator."""

from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice
from attnkit.literals import KvQuantMode, PagedLayout
from attnkit.ops import checks, dispatch
from attnkit.ops.checks import FLOATS, INDICES, check_dtype, check_one_device, check_shape, checked_view
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.layouts import PAGED, cache_view, check_heads, check_same_tokens, layout_name, view_in
from attnkit.ops.quantisation import BY_POSITION, QUANTISED_ELEMENTS, ScaleMode, lower_scales
from attnkit.ops.targets import check_not_negated, may_need_gradient
from attnkit.problem.cache_write import CacheWriteProblem, Transfer
from attnkit.problem.view import Specs, View
from attnkit.runtime.torch_internals import pin_offset

_SCALES = ("k_scale", "k_offset", "v_scale", "v_offset")
_GIVEN_SCALES = (ScaleMode.CHANNEL.value, ScaleMode.HEAD.value, ScaleMode.BLOCK.value)
"""Modes in which a scale covers other tokens too, so that it cannot be chosen for this one."""

_OPTIONAL = ("v", "v_cache", "positions", *_SCALES)
_LAST_MODE = int(max(ScaleMode))
# Whether a scale changes depends on its mode, which a schema cannot say, so it has an argument for either case.
_READ = ("k", "v", "slots", "positions", *_SCALES)
_WRITTEN = ("k_cache", "v_cache", *_SCALES)
_SCHEMA = (
    f"({', '.join(f'Tensor? {name}' for name in _READ)}, "
    f"{', '.join(f'Tensor({alias}!)? {name}_out' for alias, name in zip('abcdef', _WRITTEN, strict=True))}, "
    "str layout_kv, int k_quant_mode, int v_quant_mode) -> ()"
)


def write_kv_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    layout_kv: PagedLayout = "PA_BBND",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_offset: Tensor | None = None,
    v_offset: Tensor | None = None,
    k_quant_mode: KvQuantMode = 0,
    v_quant_mode: KvQuantMode = 0,
    positions: Tensor | None = None,
) -> None:
    """Store tokens in place, so that `flash_attn` with the same layout and scale arguments reads them back.

    Args:
        k: Keys, (T, Nkv, D); float16, bfloat16 or float32, with any strides.
        v: Values, (T, Nkv, Dv), or None if the cache holds keys alone, as in MLA.
        k_cache: A paged cache with any strides: of any of those dtypes, or quantised as `flash_attn` takes it.
        v_cache: The same for v, or None with it.
        slots: (T,) int32 or int64: page * page size + offset. A token with a negative slot is skipped, and of
            several with one slot the last stays.
        layout_kv: "PA_BBND", "PA_BNBD" or "PA_NZ".
        k_scale: For a quantised cache. Read in modes 0, 2 and 7; computed and written in the others.
        v_scale: The same for v.
        k_offset: Read or written like `k_scale`. With it, computed scales are asymmetric.
        v_offset: The same for v.
        k_quant_mode: What each scale of k covers, as in `flash_attn`.
        v_quant_mode: The same for v.
        positions: (T, 2) int32 or int64: each token's sequence, and its position in that. For modes 1, 3, 6 and 7.

    Example:
        ```python
        k, v = torch.randn(2, 3, 8, 128)  # three new tokens
        k_cache, v_cache = torch.empty(2, 64, 16, 8, 128)  # 64 pages of 16 tokens
        attnkit.write_kv_cache(k, v, k_cache, v_cache, slots=torch.tensor([35, 36, 512]))
        ```
    """
    optional = dispatch.present(_OPTIONAL, (v, v_cache, positions, k_scale, k_offset, v_scale, v_offset))
    tensors = {"k": k, "k_cache": k_cache, "slots": slots, **optional}
    options = layout_kv, k_quant_mode, v_quant_mode
    if direct := _prepare.unless_watched(tensors, options):
        direct(tensors)
    else:
        _run_registered(tensors, *_checked_options(*options))


def prepare_cache_write(specs: Specs, choice: Choice, *options: Any) -> Direct:
    layout, modes = _checked_options(*options)
    problem = _lower(specs, layout, modes)
    return direct_call(choice.load(specs["k"].device).cache_write(problem), specs, [], _written_names(modes))


_prepare = Prepared(prepare_cache_write)


def _checked_options(layout: Any, k_mode: Any, v_mode: Any) -> tuple[str, tuple[int, int]]:
    modes = checks.integer("k_quant_mode", k_mode, 0, _LAST_MODE), checks.integer("v_quant_mode", v_mode, 0, _LAST_MODE)
    return layout_name("layout_kv", layout, PAGED), modes


def _written_names(modes: tuple[int, int]) -> list[str]:
    """Return the names of the arguments that a call changes, if it has them."""
    return ["k_cache", "v_cache", *(name for name in _SCALES if modes["kv".index(name[0])] not in _GIVEN_SCALES)]


def _lower(specs: Specs, layout: str, modes: tuple[int, int]) -> CacheWriteProblem:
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
    slots = checked_view(specs["slots"], "S", INDICES, (count,), why=", one for each token")
    return CacheWriteProblem(
        tuple(map(Transfer, tokens, caches, scales, computed)), slots, _positions(specs, modes, count)
    )


def _sides(specs: Specs, modes: tuple[int, int]) -> str:
    if "v" in specs:
        checks.required(specs, "v_cache", " with v")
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
    return checked_view(spec, "SD", INDICES, (count, 2), why=", a sequence and a position for each token")


def _run_registered(tensors: dict[str, Tensor], layout: str, modes: tuple[int, int]) -> None:
    dispatch.check_tensors(tensors)
    if tensors["k_cache"].dtype in QUANTISED_ELEMENTS:
        dispatch.check_no_gradient(tensors, "which a quantised cache cannot carry: use torch.no_grad(), or detach it")
    sides = [
        side for side in "kv" if f"{side}_cache" in tensors and tensors[f"{side}_cache"].dtype not in QUANTISED_ELEMENTS
    ]
    sources = [name for name, tensor in tensors.items() if may_need_gradient(tensor)]
    recorded = [side for side in sides if side in sources or f"{side}_cache" in sources]
    for side in recorded:
        dispatch.check_writable(f"{side}_cache", tensors[f"{side}_cache"])
    written = _written_names(modes)
    check_not_negated(tensors, written)
    with torch.no_grad():
        _operator(
            *[None if name in written else tensors.get(name) for name in _READ],
            *[tensors.get(name) if name in written else None for name in _WRITTEN],
            layout,
            *modes,
        )
    for side in recorded:
        dispatch.record_write(tensors[f"{side}_cache"], tensors[side])


def _real(*arguments: Any) -> None:
    tensors, options = dispatch.split((*_READ, *_WRITTEN), arguments)
    _prepare(tensors, options)(tensors)


def _fake(*arguments: Any) -> None:
    tensors, (layout, k_mode, v_mode) = dispatch.split((*_READ, *_WRITTEN), arguments)
    _lower(dispatch.specs_of(tensors), layout, (k_mode, v_mode))
    for name in _written_names((k_mode, v_mode)):
        if name in tensors:
            pin_offset(tensors[name])


_operator = dispatch.define("write_kv_cache", _SCHEMA, _real, _fake)
