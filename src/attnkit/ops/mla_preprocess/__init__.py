"""`mla_preprocess`: all of a Multi-head Latent Attention layer that comes before the attention."""

from functools import partial
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnkit.backends import Choice, Run
from attnkit.literals import MlaCacheMode, MlaQuantMode
from attnkit.ops import dispatch
from attnkit.ops.checks import check_stored
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.mla_preprocess.lower import CacheMode, MlaPreprocessOptions, checked_options, lower
from attnkit.ops.targets import check_not_negated, may_need_gradient
from attnkit.problem.mla_preprocess import Activations
from attnkit.problem.view import Operands, Specs
from attnkit.runtime.torch_internals import pin_offset

PER_TOKEN = ("x", "cos", "sin", "slot_mapping")
CACHES = ("kv_cache", "rope_cache")
_DESCALES = ("down_descale", "uq_descale")
_STATIC = ("input_scale", "input_offset", "down_bias", "q_scale", "q_offset", "uq_bias")
_CACHE_SCALES = ("kv_cache_scale", "q_nope_scale")
_NORMS = ("input_norm_weight", "input_norm_bias", "q_norm_weight", "q_norm_bias")
WEIGHTS = ("w_down", "w_uq", "kv_norm_weight", "w_uk", *_NORMS, *_DESCALES, *_STATIC, *_CACHE_SCALES)
"""The tensors that do not depend on the tokens, and so that a module holds."""
SCALES = (*_DESCALES, "input_scale", "q_scale", *_CACHE_SCALES)
_NAMES = (*PER_TOKEN, *CACHES, *WEIGHTS)
_READ = (*PER_TOKEN, *WEIGHTS)
_TENSORS = (*_READ, *CACHES)
# An operator that changes its arguments cannot return a list, so the results that a call lacks are empty tensors.
_MOST_RESULTS = 3
_SCHEMA = (
    f"({', '.join(f'Tensor? {name}' for name in _READ)}, Tensor(a!)? kv_cache, Tensor(b!)? rope_cache, "
    f"float eps, int quant_mode, int cache_mode, bool return_q_latent) -> ({', '.join(['Tensor'] * _MOST_RESULTS)})"
)


class _MlaKeywords(TypedDict, total=False):
    """The keywords of `mla_preprocess` that do not change the type of its result."""

    eps: float
    input_norm_weight: Tensor | None
    input_norm_bias: Tensor | None
    q_norm_bias: Tensor | None
    quant_mode: MlaQuantMode
    input_scale: Tensor | None
    input_offset: Tensor | None
    down_descale: Tensor | None
    down_bias: Tensor | None
    q_scale: Tensor | None
    q_offset: Tensor | None
    uq_descale: Tensor | None
    uq_bias: Tensor | None
    kv_cache_scale: Tensor | None
    q_nope_scale: Tensor | None


# fmt: off
@overload
def mla_preprocess(
    x: Tensor, w_down: Tensor, q_norm_weight: Tensor | None, w_uq: Tensor, kv_norm_weight: Tensor, w_uk: Tensor,
    cos: Tensor | None, sin: Tensor | None, slot_mapping: Tensor, kv_cache: Tensor, rope_cache: Tensor | None = None,
    *, cache_mode: Literal["combined", 0], return_q_latent: Literal[False] = False, **options: Unpack[_MlaKeywords],
) -> Tensor: ...
@overload
def mla_preprocess(
    x: Tensor, w_down: Tensor, q_norm_weight: Tensor | None, w_uq: Tensor, kv_norm_weight: Tensor, w_uk: Tensor,
    cos: Tensor | None, sin: Tensor | None, slot_mapping: Tensor, kv_cache: Tensor, rope_cache: Tensor | None = None,
    *, cache_mode: Literal["split", "int8_nz", "nz", 1, 2, 3] = "split", return_q_latent: Literal[False] = False,
    **options: Unpack[_MlaKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def mla_preprocess(
    x: Tensor, w_down: Tensor, q_norm_weight: Tensor | None, w_uq: Tensor, kv_norm_weight: Tensor, w_uk: Tensor,
    cos: Tensor | None, sin: Tensor | None, slot_mapping: Tensor, kv_cache: Tensor, rope_cache: Tensor | None = None,
    *, cache_mode: MlaCacheMode = "split", return_q_latent: Literal[True], **options: Unpack[_MlaKeywords],
) -> tuple[Tensor, ...]: ...
@overload
def mla_preprocess(
    x: Tensor, w_down: Tensor, q_norm_weight: Tensor | None, w_uq: Tensor, kv_norm_weight: Tensor, w_uk: Tensor,
    cos: Tensor | None, sin: Tensor | None, slot_mapping: Tensor, kv_cache: Tensor, rope_cache: Tensor | None = None,
    *, cache_mode: MlaCacheMode = "split", return_q_latent: bool = False, **options: Unpack[_MlaKeywords],
) -> Tensor | tuple[Tensor, ...]: ...
# fmt: on
def mla_preprocess(
    x: Tensor,
    w_down: Tensor,
    q_norm_weight: Tensor | None,
    w_uq: Tensor,
    kv_norm_weight: Tensor,
    w_uk: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    slot_mapping: Tensor,
    kv_cache: Tensor,
    rope_cache: Tensor | None = None,
    *,
    eps: float = 1e-6,
    input_norm_weight: Tensor | None = None,
    input_norm_bias: Tensor | None = None,
    q_norm_bias: Tensor | None = None,
    quant_mode: MlaQuantMode = "none",
    input_scale: Tensor | None = None,
    input_offset: Tensor | None = None,
    down_descale: Tensor | None = None,
    down_bias: Tensor | None = None,
    q_scale: Tensor | None = None,
    q_offset: Tensor | None = None,
    uq_descale: Tensor | None = None,
    uq_bias: Tensor | None = None,
    cache_mode: MlaCacheMode = "split",
    kv_cache_scale: Tensor | None = None,
    q_nope_scale: Tensor | None = None,
    return_q_latent: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Return an MLA layer's queries with `w_uk` absorbed, and write each token's latent and rotary key to a cache.

    There are N tokens of size E and H heads. Lq is the queries' rank, Lkv the latent's width, and a head's query has
    Dn plain channels and R rotary ones. Float tensors have x's dtype unless stated.

    Args:
        x: (N, E); float16, bfloat16 or float32.
        w_down: (Lkv + R + Lq, E), plain or NZ; int8 if quantised. Its rows make the latent, the key and the query.
        q_norm_weight: (Lq,), or None without query compression: Lq is then 0, and `w_uq` has E columns.
        w_uq: (H * (Dn + R), Lq), plain or NZ; int8 if quantised.
        kv_norm_weight: (Lkv,), the weight of the latent's norm.
        w_uk: (H, Dn, Lkv), plain or NZ.
        cos: (N, R), also in float32; channel j pairs with j + R / 2. None for no rotation.
        sin: Like `cos`.
        slot_mapping: (N,) int32 or int64: block * block size + offset. A negative slot writes nothing.
        kv_cache: Changed in place. Its shape depends on `cache_mode`.
        rope_cache: The same for the rotary keys, or None in mode "combined".
        eps: For all three RMS norms.
        input_norm_weight: (E,), to normalise x first.
        input_norm_bias: (E,), added after that norm.
        q_norm_bias: (Lq,), added after the queries' norm.
        quant_mode: How both projections quantise their input: "per_tensor_asymm" (0), "per_token_symm" (1),
            "per_token_asymm" (2) or "none" (3). Arguments that a mode does not use are ignored.
        input_scale: (1,) in any float dtype. Mode 0 multiplies `w_down` by int8(x / input_scale + input_offset).
        input_offset: (1,) int8.
        down_descale: One for each row of `w_down`: float32, or its bits in an int64.
        down_bias: One int32 for each row, added in mode 0 before the descale.
        q_scale: As `input_scale`, for `w_uq`.
        q_offset: As `input_offset`, for `w_uq`.
        uq_descale: As `down_descale`, for `w_uq`.
        uq_bias: As `down_bias`, for `w_uq`.
        cache_mode: For B blocks of S slots, "combined" (0): (B, S, 1, Lkv + R); "split" (1): (B, S, 1, Lkv) and
            (B, S, 1, R); "int8_nz" (2): (B, Lkv / 32, S, 32) in int8 and (B, R / 16, S, 16); "nz" (3):
            (B, Lkv / 16, S, 16) and (B, R / 16, S, 16).
        kv_cache_scale: (1,) in any float dtype. Mode "int8_nz" caches int8(latent / kv_cache_scale).
        q_nope_scale: (H,) or (1,). That mode returns int8(q_nope * q_nope_scale).
        return_q_latent: Also return what `w_uq` multiplies, (N, Lq).

    Returns:
        `(q_nope, q_rope)`, of shapes (N, H, Lkv) and (N, H, R); in mode "combined", the two in one tensor. With
            `return_q_latent`, the query latent follows.

    Example:
        ```python
        N, E, H, Dn, Lkv, R = 10, 256, 4, 32, 128, 16
        w_down, w_uq, w_uk = torch.randn(Lkv + R, E), torch.randn(H * (Dn + R), E), torch.randn(H, Dn, Lkv)
        x, cos, sin, slots = torch.randn(N, E), torch.ones(N, R), torch.zeros(N, R), torch.arange(N)
        caches = torch.zeros(8, 16, 1, Lkv), torch.zeros(8, 16, 1, R)  # 8 pages of 16 slots
        q_nope, q_rope = attnkit.mla_preprocess(x, w_down, None, w_uq, torch.ones(Lkv), w_uk, cos, sin, slots, *caches)
        ```
    """
    given = (
        *(x, cos, sin, slot_mapping, kv_cache, rope_cache, w_down, w_uq, kv_norm_weight, w_uk),
        *(input_norm_weight, input_norm_bias, q_norm_weight, q_norm_bias, down_descale, uq_descale),
        *(input_scale, input_offset, down_bias, q_scale, q_offset, uq_bias, kv_cache_scale, q_nope_scale),
    )
    options = checked_options(eps, quant_mode, cache_mode, return_q_latent)
    return call(used_tensors(dict(zip(_NAMES, given, strict=True)), options), options)


def used_tensors(given: dict[str, Any], options: MlaPreprocessOptions) -> dict[str, Any]:
    """Drop the tensors that are None, and those that the modes ignore."""
    ignored = [f"{norm}_bias" for norm in ("input_norm", "q_norm") if given.get(f"{norm}_weight") is None]
    if options.quant_mode != Activations.PER_TENSOR_ASYMM:
        ignored += _STATIC
    if options.quant_mode == Activations.NONE:
        ignored += _DESCALES
    if options.cache_mode != CacheMode.INT8_NZ:
        ignored += _CACHE_SCALES
    return {name: tensor for name, tensor in given.items() if tensor is not None and name not in ignored}


def call(tensors: dict[str, Any], options: MlaPreprocessOptions) -> Any:
    """Run a call whose options are checked. Return a tensor if there is one result, and else a tuple."""
    if direct := _prepare.unless_watched(tensors, (options,)):
        return direct(tensors)
    results = _run_registered(tensors, options)
    return results[0] if len(results) == 1 else tuple(results)


@Prepared
def _prepare(specs: Specs, choice: Choice, options: MlaPreprocessOptions) -> Direct:
    problem, results = lower(specs, options)
    run = choice.load(specs["x"].device).mla_preprocess(problem) if problem.tokens else lambda operands: None
    combined = options.cache_mode == CacheMode.COMBINED
    return direct_call(partial(_run_combined, run) if combined else run, specs, results, CACHES)


def _run_combined(run: Run, operands: Operands) -> None:
    """Run with the rotary parts behind the latents, in the same tensors."""
    check_stored("kv_cache", operands["kv_cache"])
    latent = len(operands["kv_norm_weight"])
    run({**operands, "q_rope": operands["q"][..., latent:], "rope_cache": operands["kv_cache"][..., latent:]})


def _run_registered(tensors: dict[str, Tensor], options: MlaPreprocessOptions) -> list[Tensor]:
    dispatch.check_tensors(tensors)
    check_not_negated(tensors, CACHES)
    if quantised := options.cache_mode == CacheMode.INT8_NZ:
        dispatch.check_no_gradient(tensors, "which int8 results cannot carry: use torch.no_grad(), or detach it")
    sources = [name for name, tensor in tensors.items() if may_need_gradient(tensor) and not quantised]
    caches = [name for name in CACHES if sources and name in tensors]
    for name in caches:
        dispatch.check_writable(name, tensors[name])
    with torch.no_grad():
        results = _operator(*[tensors.get(name) for name in _TENSORS], *options)
    results = list(results[: 1 + (options.cache_mode != CacheMode.COMBINED) + options.return_q_latent])
    for target in (*results, *[tensors[name] for name in caches]):
        for name in sources:
            dispatch.record_write(target, tensors[name])
    return results


def _padded(results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (*results, *(results[0].new_empty(0) for _ in range(_MOST_RESULTS - len(results))))


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = dispatch.split(_TENSORS, arguments)
    results = _prepare(tensors, (MlaPreprocessOptions(*options),))(tensors)
    return _padded(results if isinstance(results, tuple) else (results,))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = dispatch.split(_TENSORS, arguments)
    _, results = lower(dispatch.specs_of(tensors), MlaPreprocessOptions(*options))
    for name in CACHES:
        if name in tensors:
            pin_offset(tensors[name])
    return _padded(dispatch.fake_results(tensors["x"], results))


_operator = dispatch.define("mla_preprocess", _SCHEMA, _real, _fake)
