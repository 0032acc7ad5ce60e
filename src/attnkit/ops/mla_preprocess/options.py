"""The arguments of `mla_preprocess` that are not tensors, and which tensors they call for."""

from enum import IntEnum
from typing import Any, NamedTuple

from attnkit.ops.checks import checked_epsilon, flag, number_among, one_of
from attnkit.problem.mla_preprocess import Activations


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


SCHEMA = "float eps, int quant_mode, int cache_mode, bool return_q_latent"
_QUANT_MODES, _CACHE_MODES = ([mode.name.lower() for mode in modes] for modes in (Activations, CacheMode))

PER_TOKEN = ("x", "cos", "sin", "slot_mapping")
CACHES = ("kv_cache", "rope_cache")
DESCALES = ("down_descale", "uq_descale")
STATIC = ("input_scale", "input_offset", "down_bias", "q_scale", "q_offset", "uq_bias")
CACHE_SCALES = ("kv_cache_scale", "q_nope_scale")
REQUIRED_WEIGHTS = ("w_down", "w_uq", "kv_norm_weight", "w_uk")
NORMS = ("input_norm_weight", "input_norm_bias", "q_norm_weight", "q_norm_bias")
WEIGHTS = (*REQUIRED_WEIGHTS, *NORMS, *DESCALES, *STATIC, *CACHE_SCALES)
"""The tensors that do not depend on the tokens, and so that a module holds."""
SCALES = (*DESCALES, "input_scale", "q_scale", *CACHE_SCALES)


def checked_options(eps: Any, quant_mode: Any, cache_mode: Any, return_q_latent: Any) -> MlaPreprocessOptions:
    modes = _number("quant_mode", quant_mode, _QUANT_MODES), _number("cache_mode", cache_mode, _CACHE_MODES)
    return MlaPreprocessOptions(checked_epsilon("eps", eps), *modes, flag("return_q_latent", return_q_latent))


def _number(argument: str, value: Any, names: list[str]) -> int:
    if isinstance(value, str) and value in names:
        return names.index(value)
    if not isinstance(value, bool) and (number := number_among(value, range(len(names)))) is not None:
        return number
    raise ValueError(f"{argument} is {value!r}, but must be {one_of(map(repr, names))}, or its number from 0 to 3")


def used_tensors(given: dict[str, Any], options: MlaPreprocessOptions) -> dict[str, Any]:
    """Drop the tensors that are None, and those that the modes ignore."""
    ignored = [f"{norm}_bias" for norm in ("input_norm", "q_norm") if given.get(f"{norm}_weight") is None]
    if options.quant_mode != Activations.PER_TENSOR_ASYMM:
        ignored += STATIC
    if options.quant_mode == Activations.NONE:
        ignored += DESCALES
    if options.cache_mode != CacheMode.INT8_NZ:
        ignored += CACHE_SCALES
    return {name: tensor for name, tensor in given.items() if tensor is not None and name not in ignored}
