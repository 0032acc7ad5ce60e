"""Checking the options, weights and caches of `mla_preprocess`, and lowering a call to an `MlaPreprocessProblem`.

No argument states the layer's sizes: they are read off the weights' shapes.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import torch

from attnkit.ops import checks
from attnkit.ops.checks import FLOATS, INDICES, bad_shape, check_dtype, checked_view, required
from attnkit.ops.layouts import nz_group
from attnkit.problem.mla_preprocess import Activations, MlaPreprocessProblem, NormWeights, Projection, Rotation
from attnkit.problem.view import Addressing, Spec, Specs, View

_NZ_ROWS = 16
_DEEPEST_INT8 = 2**17 - 1  # products of -128 by -128 then add up to less than 2**31


class CacheMode(IntEnum):
    COMBINED = 0
    SPLIT = 1
    INT8_NZ = 2
    NZ = 3


class MlaPreprocessOptions(NamedTuple):
    eps: float
    quant_mode: int
    cache_mode: int
    return_q_latent: bool


_QUANT_MODES, _CACHE_MODES = ([mode.name.lower() for mode in modes] for modes in (Activations, CacheMode))


def checked_options(eps: Any, quant_mode: Any, cache_mode: Any, return_q_latent: Any) -> MlaPreprocessOptions:
    modes = _number("quant_mode", quant_mode, _QUANT_MODES), _number("cache_mode", cache_mode, _CACHE_MODES)
    return MlaPreprocessOptions(
        checks.checked_epsilon("eps", eps), *modes, checks.flag("return_q_latent", return_q_latent)
    )


def _number(argument: str, value: Any, names: list[str]) -> int:
    if isinstance(value, str) and value in names:
        return names.index(value)
    if not isinstance(value, bool) and (number := checks.number_among(value, range(len(names)))) is not None:
        return number
    raise ValueError(
        f"{argument} is {value!r}, but must be {checks.one_of(map(repr, names))}, or its number from 0 to 3"
    )


class MlaWeights(NamedTuple):
    """The fields of a problem that do not depend on the tokens."""

    input_norm: NormWeights | None
    down: Projection
    q_norm: NormWeights | None
    up: Projection
    absorbed: View
    kv_norm: NormWeights
    latent_scale: View | None
    q_nope_scale: View | None


def lower(specs: Specs, options: MlaPreprocessOptions) -> tuple[MlaPreprocessProblem, list[Spec]]:
    """Return the problem, and the results that the call returns."""
    x, slots, mode = required(specs, "x"), required(specs, "slot_mapping"), CacheMode(options.cache_mode)
    checks.check_one_device(specs.values())
    check_dtype(x, FLOATS)
    if len(x.shape) != 2 or x.shape[1] == 0:
        raise bad_shape(x, "(tokens, hidden size)")
    tokens, hidden = x.shape
    slot_view = checked_view(slots, "S", INDICES, (tokens,), why=", one for each token")
    weights = lower_weights(specs, options, x.dtype, hidden)
    heads, latent = weights.absorbed.shape.head, weights.absorbed.channels
    rotary = weights.up.rows // heads - weights.absorbed.shape.token
    latent_cache, rope_cache = _lower_caches(specs, mode, x.dtype, latent, rotary)

    if mode is CacheMode.COMBINED:
        results = [Spec.dense("q", x.dtype, (tokens, heads, latent + rotary), x.device)]
        q_nope, q_rope = _two_parts(View.of(results[0], "SND"), latent, "q_rope")
    else:
        results = [
            Spec.dense("q_nope", latent_cache.element.dtype, (tokens, heads, latent), x.device),
            Spec.dense("q_rope", x.dtype, (tokens, heads, rotary), x.device),
        ]
        q_nope, q_rope = (View.of(result, "SND") for result in results)
    if options.return_q_latent:
        results.append(Spec.dense("q_latent", x.dtype, (tokens, weights.up.weight.channels), x.device))
    problem = MlaPreprocessProblem(
        x=View.of(x, "SD"),
        rotation=_rotation(specs, tokens, rotary),
        activations=Activations(options.quant_mode),
        eps=options.eps,
        slots=slot_view,
        latent_cache=latent_cache,
        rope_cache=rope_cache,
        q_nope=q_nope,
        q_rope=q_rope,
        q_latent=View.of(results[-1], "SD") if options.return_q_latent else None,
        **weights._asdict(),
    )
    return problem, results


def _rotation(specs: Specs, tokens: int, rotary: int) -> Rotation | None:
    if "cos" not in specs and "sin" not in specs:
        return None
    tables = required(specs, "cos", " with sin"), required(specs, "sin", " with cos")
    dtypes, why = dict.fromkeys((specs["x"].dtype, torch.float32)), ", a row of R for each token"
    return Rotation(*(checked_view(table, "SD", dtypes, (tokens, rotary), why=why) for table in tables))


def lower_weights(specs: Specs, options: MlaPreprocessOptions, dtype: torch.dtype, hidden: int) -> MlaWeights:
    latent = _length(required(specs, "kv_norm_weight"))
    rank = _length(specs["q_norm_weight"]) if "q_norm_weight" in specs else 0
    mode = Activations(options.quant_mode)
    w_down, w_uq = _weight(specs, "w_down", hidden, mode, dtype), _weight(specs, "w_uq", rank or hidden, mode, dtype)
    absorbed = _absorbed(required(specs, "w_uk"), latent, dtype)
    heads, nope, rotary = absorbed.shape.head, absorbed.shape.token, w_down.shape.token - latent - rank
    if rotary <= 0 or rotary % 2:
        raise bad_shape(
            specs["w_down"], f"a matrix of Lkv + R + Lq = {latent} + R + {rank} rows, for an even R above 0"
        )
    if w_uq.shape.token != heads * (nope + rotary):
        raise bad_shape(specs["w_uq"], f"a matrix of H * (Dn + R) = {heads} * ({nope} + {rotary}) rows")
    down, up = _projection(specs, w_down, "input", mode), _projection(specs, w_uq, "q", mode)
    latent_scale = q_nope_scale = None
    if options.cache_mode == CacheMode.INT8_NZ:
        why = " in cache mode 'int8_nz'"
        latent_scale = checked_view(required(specs, "kv_cache_scale", why), "D", FLOATS, (1,))
        q_nope_scale = checked_view(required(specs, "q_nope_scale", why), "N", FLOATS, (heads,), (1,))
    input_norm = _norm(specs, "input_norm", dtype, hidden) if "input_norm_weight" in specs else None
    q_norm, kv_norm = _norm(specs, "q_norm", dtype, rank) if rank else None, _norm(specs, "kv_norm", dtype, latent)
    return MlaWeights(input_norm, down, q_norm, up, absorbed, kv_norm, latent_scale, q_nope_scale)


def hidden_size(specs: Specs) -> int:
    """Find the hidden size in `w_down`, where there is no x. NZ's two forms of rank 4 differ in their rows' axis."""
    shape = tuple(required(specs, "w_down").shape)
    known_rows = sum(_length(specs[name]) for name in ("kv_norm_weight", "q_norm_weight") if name in specs)
    if len(shape) == 4 and shape[0] == 1 and shape[2] > min(_NZ_ROWS, known_rows):
        shape = shape[1:]
    if len(shape) < 2 or 0 in shape:
        raise bad_shape(specs["w_down"], "(Lkv + R + Lq, E), or that in NZ")
    return shape[-1] * (shape[0] if len(shape) > 2 else 1)


def _weight(specs: Specs, name: str, depth: int, mode: Activations, dtype: torch.dtype) -> View:
    spec = required(specs, name)
    check_dtype(spec, [dtype if mode is Activations.NONE else torch.int8], _in_mode(mode))
    weight = _matrix(spec, depth)
    if mode is not Activations.NONE and depth > _DEEPEST_INT8:
        raise ValueError(f"{name} has {depth} columns, but int32 sums are exact only up to {_DEEPEST_INT8}")
    return weight


def _matrix(spec: Spec, depth: int) -> View:
    shape, strides, group = tuple(spec.shape), spec.strides, nz_group(spec)
    if len(shape) == 2 and shape[1] == depth:
        return View.of(spec, "SD")
    if len(shape) == 4 and shape[:2] == (1, depth // group):
        shape, strides = shape[1:], strides[1:]
    elif len(shape) == 4 and shape[2] == _NZ_ROWS:
        if shape[1] > 1 and strides[1] != _NZ_ROWS * strides[2]:
            raise ValueError(f"{spec.name} has strides {strides}, but its rows must be evenly spaced")
        shape, strides = (shape[0], shape[1] * _NZ_ROWS, shape[3]), (strides[0], *strides[2:])
    if len(shape) != 3 or shape[0] * group != depth or shape[1] % _NZ_ROWS or shape[2] != group:
        nz = f", or in NZ ({depth // group}, rows, {group}) with rows a multiple of {_NZ_ROWS}"
        raise bad_shape(spec, f"(rows, {depth}){'' if depth % group else nz}")
    return View.of(spec._replace(shape=shape, strides=strides), "GSD")


def _absorbed(spec: Spec, latent: int, dtype: torch.dtype) -> View:
    check_dtype(spec, [dtype])
    shape, group = spec.shape, nz_group(spec)
    if len(shape) == 3 and 0 not in shape and shape[2] == latent:
        return View.of(spec, "NSD")
    if len(shape) == 4 and 0 not in shape and (shape[1] * group, shape[2] % _NZ_ROWS, shape[3]) == (latent, 0, group):
        return View.of(spec, "NGSD")
    nz = f", or in NZ (H, {latent // group}, Dn, {group}) with Dn a multiple of {_NZ_ROWS}"
    raise bad_shape(spec, f"(H, Dn, {latent}){'' if latent % group else nz}")


def _projection(specs: Specs, weight: View, source: str, mode: Activations) -> Projection:
    if mode is Activations.NONE:
        return Projection(weight)
    name, rows, why = weight.name.removeprefix("w_"), weight.shape.token, _in_mode(mode)
    descale = checked_view(required(specs, f"{name}_descale", why), "D", (torch.float32, torch.int64), (rows,))
    if mode is not Activations.PER_TENSOR_ASYMM:
        return Projection(weight, descale)
    bias = _optional(specs, f"{name}_bias", torch.int32, rows)
    offset = _optional(specs, f"{source}_offset", torch.int8, 1)
    scale = checked_view(required(specs, f"{source}_scale", why), "D", FLOATS, (1,))
    return Projection(weight, descale, bias, scale, offset)


def _norm(specs: Specs, name: str, dtype: torch.dtype, width: int) -> NormWeights:
    weight = checked_view(specs[f"{name}_weight"], "D", [dtype], (width,))
    return NormWeights(weight, _optional(specs, f"{name}_bias", dtype, width))


def _length(spec: Spec) -> int:
    if len(spec.shape) != 1 or spec.shape[0] == 0:
        raise bad_shape(spec, "a vector of at least one element")
    return spec.shape[0]


def _optional(specs: Specs, name: str, dtype: torch.dtype, length: int) -> View | None:
    return checked_view(specs[name], "D", [dtype], (length,)) if name in specs else None


def _in_mode(mode: Activations) -> str:
    return f" in quant mode {mode.name.lower()!r}"


def _lower_caches(specs: Specs, mode: CacheMode, dtype: torch.dtype, latent: int, rotary: int) -> tuple[View, View]:
    """Describe the cache of the latents, and that of the rotary keys."""
    why = f" in cache mode {mode.name.lower()!r}"
    kv_cache = required(specs, "kv_cache")
    check_dtype(kv_cache, [torch.int8 if mode is CacheMode.INT8_NZ else dtype], why)
    checks.expect(specs, "rope_cache", mode is not CacheMode.COMBINED, f"cache_mode is {mode.name.lower()!r}")
    if mode is CacheMode.COMBINED:
        return _two_parts(_plain(kv_cache, latent + rotary, why), latent, "rope_cache")
    rope_cache = specs["rope_cache"]
    check_dtype(rope_cache, [dtype], why)
    view = _plain if mode is CacheMode.SPLIT else _nz
    latents, keys = view(kv_cache, latent, why), view(rope_cache, rotary, why)
    if keys.shape[:3] != latents.shape[:3]:
        raise bad_shape(rope_cache, f"{latents.shape.outer} blocks of {latents.shape.token} slots, like kv_cache")
    return latents, keys


def _plain(spec: Spec, width: int, why: str) -> View:
    if not _holds_rows(spec, width):
        raise bad_shape(spec, f"(blocks, block size, 1, {width}){why}")
    return View.of(spec, "BSND" if len(spec.shape) == 4 else "BSD", Addressing.PAGED)


def _nz(spec: Spec, width: int, why: str) -> View:
    shape, group = spec.shape, nz_group(spec)
    if width % group:
        raise ValueError(f"{spec.name} would hold {width} channels, but needs a multiple of {group}{why}")
    if len(shape) == 4 and (shape[1] * group, shape[3]) == (width, group):
        return View.of(spec, "BGSD", Addressing.PAGED)
    if not _holds_rows(spec, width):
        raise bad_shape(
            spec, f"(blocks, {width // group}, block size, {group}) or (blocks, block size, 1, {width}){why}"
        )
    if spec.strides[-1] != 1 or (shape[1] > 1 and spec.strides[1] != width):
        raise ValueError(f"{spec.name} has strides {spec.strides}, but in this shape its blocks must be dense{why}")
    strides = (spec.strides[0], shape[1] * group, group, 1)
    grouped = spec._replace(shape=(shape[0], width // group, shape[1], group), strides=strides)
    return View.of(grouped, "BGSD", Addressing.PAGED)


def _holds_rows(spec: Spec, width: int) -> bool:
    return tuple(spec.shape[2:]) in ((width,), (1, width))


def _two_parts(whole: View, cut: int, name: str) -> tuple[View, View]:
    """Split a view at channel `cut`. The second part is an operand of its own, called `name`."""
    first, second = (whole.shape._replace(channel=count) for count in (cut, whole.shape.channel - cut))
    return whole._replace(shape=first), whole._replace(name=name, shape=second)
