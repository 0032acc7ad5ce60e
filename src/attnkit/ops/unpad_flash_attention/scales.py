"""logN's factors, and the scales of the three int8 modes."""

import torch

from attnkit.ops.checks import FLOATS, Specs, bad_shape, check_dtype, check_shape, expect
from attnkit.ops.quantisation import channel_view
from attnkit.ops.unpad_flash_attention.enums import ALL_INT8, ONE_QUERY, Quant, Scale, setting
from attnkit.ops.unpad_flash_attention.masks import row_addressing
from attnkit.ops.unpad_flash_attention.options import Options
from attnkit.problem.attention import Int8Gemms
from attnkit.problem.view import Quantisation, Varies, View


def lower_logn(specs: Specs, options: Options, batch: int, out_dtype: torch.dtype) -> View | None:
    if options.scale_type == Scale.TOR:
        return None
    why = setting("scale_type", options.scale_type)
    expect(specs, "logn", True, why)
    logn, per_sequence = specs["logn"], options.type in ONE_QUERY
    check_dtype(logn, [torch.float32 if options.scale_type == Scale.LOGN_FP32 else out_dtype], f" when {why}")
    if len(logn.shape) != 1 or (per_sequence and logn.shape[0] < batch):
        raise bad_shape(logn, f"a factor for each of {batch} sequences" if per_sequence else "a factor for each row")
    return View.of(logn, "B") if per_sequence else View.of(logn, "S", row_addressing(options))


def lower_integer_products(specs: Specs, options: Options, heads: int) -> Int8Gemms | None:
    if options.quant_type not in ALL_INT8:
        return None
    why = setting("quant_type", options.quant_type)

    def per_head(name: str) -> View:
        expect(specs, name, True, why)
        check_dtype(specs[name], [torch.float32])
        check_shape(specs[name], (heads,), why=", with a scale for each query head")
        return View.of(specs[name], "N")

    for name in ("qk_offset", "pv_offset"):
        expect(specs, name, False, why)
    steps = per_head("p_scale") if options.quant_type == Quant.QKV_OFFLINE else None
    return Int8Gemms(per_head("qk_descale"), per_head("pv_descale"), steps)


def lower_cache_scales(specs: Specs, options: Options, product: str, cache: View) -> Quantisation | None:
    """`product` is "qk" for the keys and "pv" for the values."""
    if options.quant_type != Quant.DEQUANT_FUSION:
        return None
    heads, channels = cache.shape.head, cache.channels

    def per_channel(name: str, dtypes: tuple[torch.dtype, ...]) -> View:
        spec = specs[name]
        check_dtype(spec, dtypes)
        check_shape(spec, (heads * channels,), why=", with an entry for each channel of each KV head")
        return channel_view(spec, heads, channels)

    expect(specs, f"{product}_descale", True, setting("quant_type", options.quant_type))
    offset = per_channel(f"{product}_offset", (torch.int32,)) if f"{product}_offset" in specs else None
    return Quantisation(Varies.BY_CHANNEL, per_channel(f"{product}_descale", FLOATS), offset)
