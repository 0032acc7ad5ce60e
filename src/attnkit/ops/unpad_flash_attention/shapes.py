"""The shapes that each type takes, and how they become views."""

from attnkit.ops.checks import bad_shape, one_of
from attnkit.ops.unpad_flash_attention.enums import DECODERS, LATENT, ONE_QUERY, Shape, Type, setting
from attnkit.ops.unpad_flash_attention.options import Options
from attnkit.problem.view import Addressing, Spec, View

Forms = tuple[str, ...]
"""The shapes that a tensor may have, one for each rank, as a letter for each axis. T counts packed tokens, P pages and
L layers, and X is N and D in one axis."""
_PACKED: Forms = ("TX", "TND")
_PADDED: Forms = ("BSX", "LBSX")
_PAGED: Forms = ("PSX", "PSND")
NEVER_PADDED = (Type.ENCODER, Type.RAZOR_FUSION, Type.PREFIX_CACHE)


def query_forms(options: Options) -> Forms:
    if options.data_shape_type == Shape.BSND or options.type in DECODERS:
        return _PACKED
    return ("BNSD", *_PACKED) if options.type in ONE_QUERY else ("BNSD",)


def cache_forms(options: Options, has_layer_id: bool) -> Forms:
    if options.data_shape_type == Shape.BNSD:
        return ("BNSD",) if options.type in NEVER_PADDED else ("BNSD", "LBNSD")
    if options.type in LATENT or options.type == Type.FP32:
        return (*_PACKED, "LBSX" if has_layer_id or options.type == Type.FP32 else "BSND")
    return _PAGED if options.type == Type.PREFIX_CACHE else _PACKED if options.type in NEVER_PADDED else _PADDED


def segment_forms(options: Options) -> Forms:
    return ("NSD",) if options.data_shape_type == Shape.BNSD else ("SX", "SND")


def axes_of(spec: Spec, forms: Forms, options: Options) -> str:
    for axes in forms:
        if len(axes) == len(spec.shape):
            return axes
    shapes = one_of(f"({', '.join(axes).replace('X', 'N * D')})" for axes in forms)
    layout = setting("data_shape_type", options.data_shape_type)
    raise bad_shape(spec, f"{shapes} when {setting('type', options.type)} and {layout}")


def view_of(spec: Spec, axes: str, heads: int, channels: int, why: str) -> View:
    """`heads` or `channels` may be 0, for any."""
    shape, strides, wanted = tuple(spec.shape), spec.strides, f"({', '.join(axes).replace('X', 'N * D')}) {why}"
    if "X" in axes:
        count = heads or shape[-1] // channels
        if count == 0 or shape[-1] % count:
            raise bad_shape(spec, wanted)
        size = shape[-1] // count
        axes, shape = axes[:-1] + "ND", (*shape[:-1], count, size)
        strides = (*strides[:-1], size * strides[-1], strides[-1])
    if "L" in axes:
        axes, shape, strides = axes[1:], shape[1:], strides[1:]
    addressing = Addressing.PACKED if "T" in axes else Addressing.PAGED if "P" in axes else Addressing.PADDED
    view = View.of(spec._replace(shape=shape, strides=strides), axes.replace("T", "S").replace("P", "B"), addressing)
    if view.shape.head == 0 or (heads and view.shape.head != heads) or (channels and view.channels != channels):
        raise bad_shape(spec, wanted)
    return view
