"""Upstream's enums, with its numbers. A member's name in lower case is our string for it."""

from enum import IntEnum
from typing import Any

from attnkit.ops.checks import number_among, one_of


class Type(IntEnum):
    ND = 1
    DYNAMIC_BATCH = 4
    ENCODER = 10
    ALIBI = 11
    DECODER = 12
    DYNAMIC_BATCH_DECODER = 13
    RELAY = 14
    FP32 = 2001
    MLA = 2008
    MLA_HIGH_PRECISION = 2010
    PREFIX_CACHE = 2012
    RAZOR_FUSION = 2014


class Mask(IntEnum):
    NONE = 0
    NORM = 1
    ALIBI = 2
    LOOK_AHEAD = 3
    SWA_NORM = 4
    SWA_COMPRESS = 5
    ALIBI_COMPRESS = 6
    ALIBI_COMPRESS_SQRT = 7
    ALIBI_COMPRESS_LEFT_ALIGN = 8
    ALIBI_COMPRESS_128 = 9
    CAUSAL_MASK = 10


class Scale(IntEnum):
    TOR = 0
    LOGN = 1
    LOGN_FP32 = 2


class Quant(IntEnum):
    UNDEFINED = 0
    DEQUANT_FUSION = 1
    QKV_OFFLINE = 2
    QKV_ONLINE = 3


class Cache(IntEnum):
    NORM = 0
    CYCLE = 1


class Shape(IntEnum):
    BSND = 0
    BNSD = 1


DECODERS = (Type.DECODER, Type.DYNAMIC_BATCH_DECODER)
ONE_QUERY = (*DECODERS, Type.RELAY)
LATENT = (Type.MLA, Type.MLA_HIGH_PRECISION)
WINDOWS = (Mask.SWA_NORM, Mask.SWA_COMPRESS)
ALL_INT8 = (Quant.QKV_OFFLINE, Quant.QKV_ONLINE)

_ENUMS: dict[str, type[IntEnum]] = {
    "type": Type,
    "mask_type": Mask,
    "scale_type": Scale,
    "quant_type": Quant,
    "cache_type": Cache,
    "data_shape_type": Shape,
}
_UPSTREAM_NAMES: dict[str, dict[str, int]] = {
    "type": {
        "unpad_flash_attention_nd": Type.ND,
        "unpad_dynamic_batch_flash_attention": Type.DYNAMIC_BATCH,
        "unpad_flash_attention_encoder_nd": Type.ENCODER,
        "unpad_alibi_flash_attention_nd": Type.ALIBI,
        "unpad_flash_attention_decoder_nd": Type.DECODER,
        "unpad_dynamic_batch_flash_attention_decoder": Type.DYNAMIC_BATCH_DECODER,
        "relay_attention_decoder_nd": Type.RELAY,
        "unpad_flash_attention_fp32_nd": Type.FP32,
        "multi_latent_attention_combine_cache": Type.MLA,
        "multi_latent_attention_high_precision_combine_cache": Type.MLA_HIGH_PRECISION,
        "unpad_flash_attention_encoder_prefix_cache_nd": Type.PREFIX_CACHE,
        "unpad_flash_attention_razor_fusion": Type.RAZOR_FUSION,
    },
    "mask_type": {f"mask_type_{member.name.lower()}": member for member in Mask},
    "scale_type": {f"scale_{member.name.lower()}": member for member in Scale},
    "quant_type": {
        "type_quant_undefined": Quant.UNDEFINED,
        "type_dequant_fusion": Quant.DEQUANT_FUSION,
        "type_quant_qkv_offline": Quant.QKV_OFFLINE,
        "type_quant_qkv_online": Quant.QKV_ONLINE,
    },
    "cache_type": {f"cache_type_{member.name.lower()}": member for member in Cache},
    "data_shape_type": {f"type_{member.name.lower()}": member for member in Shape},
}
_NUMBERS = {argument: {member.name.lower(): member.value for member in enum} for argument, enum in _ENUMS.items()}


def number_of(argument: str, given: Any) -> int:
    """`given` is our string, upstream's name or upstream's number."""
    numbers = _NUMBERS[argument]
    if isinstance(given, str):
        if (number := numbers.get(given.lower(), _UPSTREAM_NAMES[argument].get(given.lower()))) is not None:
            return int(number)
    elif (number := number_among(given, numbers.values())) is not None:
        return number
    choices = one_of(f"{name!r} ({number})" for name, number in numbers.items())
    raise ValueError(f"{argument} is {given!r}, but must be {choices}")


def setting(argument: str, number: int) -> str:
    """For a message: "type is 'relay'"."""
    return f"{argument} is {next(name for name, value in _NUMBERS[argument].items() if value == number)!r}"
