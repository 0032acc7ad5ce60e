"""The arguments of `unpad_flash_attention` that are neither tensors nor lengths, and their checks.

The enums are upstream's, with its numbers. A member has two names: ours (in lower case), and then upstream's.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from attnkit.ops.checks import HALVES, dtype_named, finite, flag, integer, is_integer, number_among, one_of
from attnkit.problem.attention import MAX_HEAD_SIZE, MAX_LENGTH


class Type(IntEnum):
    ND = UNPAD_FLASH_ATTENTION_ND = 1
    DYNAMIC_BATCH = UNPAD_DYNAMIC_BATCH_FLASH_ATTENTION = 4
    ENCODER = UNPAD_FLASH_ATTENTION_ENCODER_ND = 10
    ALIBI = UNPAD_ALIBI_FLASH_ATTENTION_ND = 11
    DECODER = UNPAD_FLASH_ATTENTION_DECODER_ND = 12
    DYNAMIC_BATCH_DECODER = UNPAD_DYNAMIC_BATCH_FLASH_ATTENTION_DECODER = 13
    RELAY = RELAY_ATTENTION_DECODER_ND = 14
    FP32 = UNPAD_FLASH_ATTENTION_FP32_ND = 2001
    MLA = MULTI_LATENT_ATTENTION_COMBINE_CACHE = 2008
    MLA_HIGH_PRECISION = MULTI_LATENT_ATTENTION_HIGH_PRECISION_COMBINE_CACHE = 2010
    PREFIX_CACHE = UNPAD_FLASH_ATTENTION_ENCODER_PREFIX_CACHE_ND = 2012
    RAZOR_FUSION = UNPAD_FLASH_ATTENTION_RAZOR_FUSION = 2014


class Mask(IntEnum):
    NONE = MASK_TYPE_NONE = 0
    NORM = MASK_TYPE_NORM = 1
    ALIBI = MASK_TYPE_ALIBI = 2
    LOOK_AHEAD = MASK_TYPE_LOOK_AHEAD = 3
    SWA_NORM = MASK_TYPE_SWA_NORM = 4
    SWA_COMPRESS = MASK_TYPE_SWA_COMPRESS = 5
    ALIBI_COMPRESS = MASK_TYPE_ALIBI_COMPRESS = 6
    ALIBI_COMPRESS_SQRT = MASK_TYPE_ALIBI_COMPRESS_SQRT = 7
    ALIBI_COMPRESS_LEFT_ALIGN = MASK_TYPE_ALIBI_COMPRESS_LEFT_ALIGN = 8
    ALIBI_COMPRESS_128 = MASK_TYPE_ALIBI_COMPRESS_128 = 9
    CAUSAL_MASK = MASK_TYPE_CAUSAL_MASK = 10


class Scale(IntEnum):
    TOR = SCALE_TOR = 0
    LOGN = SCALE_LOGN = 1
    LOGN_FP32 = SCALE_LOGN_FP32 = 2


class Quant(IntEnum):
    UNDEFINED = TYPE_QUANT_UNDEFINED = 0
    DEQUANT_FUSION = TYPE_DEQUANT_FUSION = 1
    QKV_OFFLINE = TYPE_QUANT_QKV_OFFLINE = 2
    QKV_ONLINE = TYPE_QUANT_QKV_ONLINE = 3


class CacheType(IntEnum):
    NORM = CACHE_TYPE_NORM = 0
    CYCLE = CACHE_TYPE_CYCLE = 1


class ShapeType(IntEnum):
    BSND = TYPE_BSND = 0
    BNSD = TYPE_BNSD = 1


_WINDOWS = (Mask.SWA_NORM, Mask.SWA_COMPRESS)
_ALL_INT8 = (Quant.QKV_OFFLINE, Quant.QKV_ONLINE)
_ENUMS: dict[str, type[IntEnum]] = {
    "type": Type,
    "mask_type": Mask,
    "scale_type": Scale,
    "quant_type": Quant,
    "cache_type": CacheType,
    "data_shape_type": ShapeType,
}
_NUMBERS = {argument: {member.name.lower(): member.value for member in enum} for argument, enum in _ENUMS.items()}
_SPELLINGS = {
    argument: {name.lower(): member.value for name, member in enum.__members__.items()}
    for argument, enum in _ENUMS.items()
}
RAZOR_TILE = 128
_UPSTREAM_DTYPES = {1: torch.float16, 27: torch.bfloat16}


class UnpadOptions(NamedTuple):
    """The options of a call, checked and with the defaults filled in. Enums are numbers."""

    type: int
    mask_type: int
    scale_type: int
    quant_type: int
    cache_type: int
    data_shape_type: int
    out_data_type: torch.dtype
    tor: float | None
    clamp_min: float
    clamp_max: float
    is_clamp: bool
    is_triu_mask: bool
    is_alibi_mask_sqrt: bool
    alibi_left_align: bool
    compress_head: bool
    head_size: int
    kv_head: int
    head_dim_v: int
    window_size: int
    razor_len: int
    pre_tokens: int
    next_tokens: int
    tile_q: int
    tile_kv: int
    text_q_len: int
    text_kv_len: int

    @property
    def is_decoder(self) -> bool:
        return self.type in (Type.DECODER, Type.DYNAMIC_BATCH_DECODER)

    @property
    def has_one_query(self) -> bool:
        return self.is_decoder or self.type == Type.RELAY

    @property
    def is_latent(self) -> bool:
        return self.type in (Type.MLA, Type.MLA_HIGH_PRECISION)

    @property
    def has_window(self) -> bool:
        return self.mask_type in _WINDOWS

    @property
    def is_all_int8(self) -> bool:
        return self.quant_type in _ALL_INT8


def checked_options(given: tuple[Any, ...], has_mask: bool) -> UnpadOptions:
    """Check what the caller passed for the fields of `UnpadOptions`."""
    raw = UnpadOptions(*given)
    kind, quant_type = number_of("type", raw.type), number_of("quant_type", raw.quant_type)
    is_clamp = flag("is_clamp", raw.is_clamp)
    options = UnpadOptions(
        type=kind,
        mask_type=_mask_type(raw.mask_type, kind, has_mask),
        scale_type=number_of("scale_type", raw.scale_type),
        quant_type=quant_type,
        cache_type=number_of("cache_type", raw.cache_type),
        data_shape_type=number_of("data_shape_type", raw.data_shape_type),
        out_data_type=_out_dtype(raw.out_data_type) if quant_type in _ALL_INT8 else torch.float16,
        tor=None if raw.tor is None else finite("tor", raw.tor),
        clamp_min=_bound("clamp_min", raw.clamp_min, -math.inf) if is_clamp else 0.0,
        clamp_max=_bound("clamp_max", raw.clamp_max, math.inf) if is_clamp else 0.0,
        is_clamp=is_clamp,
        is_triu_mask=flag("is_triu_mask", raw.is_triu_mask),
        is_alibi_mask_sqrt=flag("is_alibi_mask_sqrt", raw.is_alibi_mask_sqrt),
        alibi_left_align=flag("alibi_left_align", raw.alibi_left_align),
        compress_head=flag("compress_head", raw.compress_head),
        head_size=integer("head_size", raw.head_size, 0, MAX_LENGTH),
        kv_head=integer("kv_head", raw.kv_head, 0, MAX_LENGTH),
        head_dim_v=integer("head_dim_v", raw.head_dim_v, 0, MAX_HEAD_SIZE),
        window_size=min(integer("window_size", raw.window_size, 0), MAX_LENGTH),
        razor_len=integer("razor_len", raw.razor_len, 0, MAX_LENGTH),
        pre_tokens=integer("pre_tokens", raw.pre_tokens, 0, 2**31),
        next_tokens=integer("next_tokens", raw.next_tokens, 0, 2**31),
        tile_q=integer("tile_q", raw.tile_q, 0, MAX_LENGTH),
        tile_kv=integer("tile_kv", raw.tile_kv, 0, MAX_LENGTH),
        text_q_len=integer("text_q_len", raw.text_q_len, 0, MAX_LENGTH),
        text_kv_len=integer("text_kv_len", raw.text_kv_len, 0, MAX_LENGTH),
    )
    _check_mask_options(options, has_mask)
    if kind == Type.PREFIX_CACHE and options.data_shape_type == ShapeType.BNSD:
        raise ValueError("data_shape_type is 'bnsd', but must be 'bsnd' when type is 'prefix_cache'")
    if options.clamp_min > options.clamp_max:
        raise ValueError(f"clamp_min is {options.clamp_min}, but must not be above clamp_max, {options.clamp_max}")
    for name, reach in (("pre_tokens", options.pre_tokens), ("next_tokens", options.next_tokens)):
        if kind == Type.RAZOR_FUSION and reach % RAZOR_TILE:
            raise ValueError(f"{name} is {reach}, but must be a multiple of {RAZOR_TILE}")
    return options


def _mask_type(given: Any, kind: int, has_mask: bool) -> int:
    asked = number_of("mask_type", ("norm" if has_mask else "none") if given is None else given)
    return Mask.ALIBI.value if kind == Type.ALIBI else asked


def _out_dtype(given: Any) -> torch.dtype:
    dtype = _UPSTREAM_DTYPES.get(int(given)) if is_integer(given) else dtype_named("out_data_type", given)
    if dtype is None or dtype not in HALVES:
        raise ValueError(f"out_data_type is {given!r}, but must be {one_of(HALVES)}, or their numbers 1 or 27")
    return dtype


def _bound(name: str, given: Any, unbounded: float) -> float:
    return unbounded if isinstance(given, float) and given == unbounded else finite(name, given)


def _check_mask_options(options: UnpadOptions, has_mask: bool) -> None:
    mask_type, when = options.mask_type, f"when {setting('mask_type', options.mask_type)}"
    if options.type == Type.RAZOR_FUSION and mask_type != Mask.NONE:
        raise ValueError(f"{setting('mask_type', mask_type)}, but must be 'none', with no mask, for 'razor_fusion'")
    if has_mask and mask_type in (Mask.NONE, Mask.CAUSAL_MASK):
        raise ValueError(f"mask is given, but must be None {when}")
    if options.is_triu_mask and mask_type == Mask.NONE:
        raise ValueError(f"is_triu_mask is True, but must be False {when}; 'causal_mask' needs no mask")
    if options.window_size == 0 if mask_type in _WINDOWS else options.window_size > 0:
        wanted = "above 0" if mask_type in _WINDOWS else "0"
        raise ValueError(f"window_size is {options.window_size}, but must be {wanted} {when}")
    if options.is_alibi_mask_sqrt and options.alibi_left_align:
        raise ValueError("is_alibi_mask_sqrt and alibi_left_align are both True, but at most one may be")


def number_of(argument: str, given: Any) -> int:
    """Return the number of an enum that is given as our string, upstream's name or upstream's number."""
    numbers = _NUMBERS[argument]
    if isinstance(given, str) and given.lower() in _SPELLINGS[argument]:
        return _SPELLINGS[argument][given.lower()]
    if (number := number_among(given, numbers.values())) is not None:
        return number
    choices = one_of(f"{name!r} ({number})" for name, number in numbers.items())
    raise ValueError(f"{argument} is {given!r}, but must be {choices}")


def setting(argument: str, number: int) -> str:
    """Word an enum's value for a message, as in "type is 'relay'"."""
    return f"{argument} is {next(name for name, value in _NUMBERS[argument].items() if value == number)!r}"
