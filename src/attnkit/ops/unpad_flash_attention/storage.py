"""The shapes that q, k and v may have in each attention type, and the views that describe them."""

from typing import NamedTuple

import torch

from attnkit.ops.checks import FLOATS, bad_shape, check_dtype, expect, one_of
from attnkit.ops.layouts import check_head_size, check_same_tokens
from attnkit.ops.unpad_flash_attention.options import Quant, ShapeType, Type, UnpadOptions, setting
from attnkit.problem.attention import Segment
from attnkit.problem.view import Addressing, Spec, Specs, View

_Forms = tuple[str, ...]
"""The shapes that a tensor may have, one for each rank, as a letter for each axis. T counts packed tokens, P pages and
L layers, and X is N and D in one axis."""
_PACKED: _Forms = ("TX", "TND")
_PADDED: _Forms = ("BSX", "LBSX")
_PAGED: _Forms = ("PSX", "PSND")
_NEVER_PADDED = (Type.ENCODER, Type.RAZOR_FUSION, Type.PREFIX_CACHE)


class KeyStorage(NamedTuple):
    whole: Segment
    """k and v; or, beside `listed`, a segment of no tokens."""
    listed: tuple[Segment, ...] | None
    shared: tuple[Segment, ...]
    layers: int | None
    """The size of the layer axis, if there is one. The views are then of one layer."""


def query_view(specs: Specs, options: UnpadOptions) -> View:
    q, why = specs["q"], f" when {setting('quant_type', options.quant_type)}"
    check_dtype(q, [torch.int8] if options.is_all_int8 else FLOATS, why)
    axes = _axes_of(q, _query_forms(options), options)
    if "X" in axes and options.head_size == 0:
        raise ValueError("head_size is 0, but must be the number of query heads when q has two dimensions")
    view = _view_of(q, axes, options.head_size, 0, f"for a head_size of {options.head_size} heads")
    check_head_size(view)
    return view


def result(specs: Specs, options: UnpadOptions, q: View, channels: int) -> tuple[Spec, View]:
    spec = specs["q"]
    axes, heads = _axes_of(spec, _query_forms(options), options), q.shape.head
    shape = (*spec.shape[:-1], channels * (heads if "X" in axes else 1))
    out = Spec.dense("out", options.out_data_type if spec.dtype == torch.int8 else spec.dtype, shape, spec.device)
    return out, _view_of(out, axes, heads, channels, "")


def lower_keys(specs: Specs, options: UnpadOptions, q: View, has_layer_id: bool) -> KeyStorage:
    kind, why = options.type, setting("type", options.type)
    for side in "kv":
        if kind in _NEVER_PADDED:
            expect(specs, f"{side}_tensor_list[0]", False, why)
        if kind != Type.RELAY:
            expect(specs, f"{side}_share_tensor_list[0]", False, why)
    reader, no_sequences = _Reader(specs, options, q), 0 in specs["q"].shape and kind not in _NEVER_PADDED
    if "k_tensor_list[0]" in specs or ("k" not in specs and no_sequences):
        for name in "kv":
            expect(specs, name, False, "k_tensor_list is given")
        listed, shared = reader.lists()
        return KeyStorage(reader.no_tokens("q"), listed, shared, None)

    expect(specs, "k", True, why if kind in _NEVER_PADDED else "k_tensor_list is not given")
    expect(specs, "v_tensor_list[0]", False, "k is given")
    forms = _cache_forms(options, has_layer_id)
    whole = reader.segment("k", "v", forms)
    layers = [specs[x.name].shape[0] if "L" in _axes_of(specs[x.name], forms, options) else None for x in whole]
    if layers[0] != layers[1]:
        raise bad_shape(specs["v"], f"k's shape, {tuple(specs['k'].shape)}, in all but the head size")
    return KeyStorage(whole, None, reader.lists()[1], layers[0])


class _Reader:
    """Holds all keys and values of a call to one number of heads and one value size: as given, or as first seen."""

    def __init__(self, specs: Specs, options: UnpadOptions, q: View) -> None:
        self._specs, self._options, self._q = specs, options, q
        self._heads, self._value_size = options.kv_head, options.head_dim_v
        self._dtype = torch.int8 if options.quant_type == Quant.DEQUANT_FUSION else q.element.dtype
        self._check_heads(f"kv_head is {options.kv_head}", options.kv_head or 1)
        if options.is_latent:
            self._value_size = options.head_dim_v or q.channels
            if self._value_size > q.channels:
                raise ValueError(f"head_dim_v is {options.head_dim_v}, but must not pass k's head size, {q.channels}")

    def lists(self) -> list[tuple[Segment, ...]]:
        """Return the sequences' own segments, and the shared ones. A `torch.empty(0)` holds no tokens."""
        lists = self._names("tensor_list"), self._names("share_tensor_list")
        forms = _segment_forms(self._options)
        held = {k: self.segment(k, v, forms) for names in lists for k, v in names if self._specs[k].shape[-1:] != (0,)}
        return [tuple(held.get(k) or self.no_tokens(k) for k, _ in names) for names in lists]

    def segment(self, k_name: str, v_name: str, forms: _Forms) -> Segment:
        k = self._read(k_name, forms, self._q.channels, "like q")
        self._check_heads(f"{k_name} has {k.shape.head} heads (kv_head)", k.shape.head)
        self._heads, latent = k.shape.head, self._options.is_latent
        if v_name != k_name:
            expect(self._specs, v_name, not latent, setting("type", self._options.type))
        if latent:
            return Segment(k, k._replace(shape=k.shape._replace(channel=self._value_size)))
        v = self._read(v_name, forms, self._value_size, "head_dim_v")
        check_same_tokens(v, k, self._specs)
        check_head_size(v)
        self._value_size = v.channels
        return Segment(k, v)

    def no_tokens(self, name: str) -> Segment:
        """Return a segment of no tokens. Nothing is read through it, so it may name any operand."""
        heads, device = self._heads or self._q.shape.head, self._specs[name].device
        sizes = self._q.channels, self._value_size or self._q.channels
        return Segment(*(View.of(Spec.dense(name, self._dtype, (0, heads, size), device), "SND") for size in sizes))

    def _check_heads(self, held: str, heads: int) -> None:
        if self._q.shape.head % heads:
            raise ValueError(f"{held}, which must divide the {self._q.shape.head} heads of q")

    def _names(self, suffix: str) -> list[tuple[str, str]]:
        keys, values = ([name for name in self._specs if name.startswith(f"{side}_{suffix}[")] for side in "kv")
        if len(values) != (wanted := 0 if self._options.is_latent else len(keys)):
            raise ValueError(f"v_{suffix} has {len(values)} tensors, but must have {wanted} beside k_{suffix}")
        return list(zip(keys, values or keys, strict=True))

    def _read(self, name: str, forms: _Forms, channels: int, source: str) -> View:
        spec, options = self._specs[name], self._options
        check_dtype(spec, [self._dtype], f" beside this q when {setting('quant_type', options.quant_type)}")
        why = f"for {self._heads or 'any number of'} heads (kv_head) of size {channels or 'any'} ({source})"
        return _view_of(spec, _axes_of(spec, forms, options), self._heads, channels, why)


def _query_forms(options: UnpadOptions) -> _Forms:
    if options.data_shape_type == ShapeType.BSND or options.is_decoder:
        return _PACKED
    return ("BNSD", *_PACKED) if options.has_one_query else ("BNSD",)


def _cache_forms(options: UnpadOptions, has_layer_id: bool) -> _Forms:
    if options.data_shape_type == ShapeType.BNSD:
        return ("BNSD",) if options.type in _NEVER_PADDED else ("BNSD", "LBNSD")
    if options.is_latent or options.type == Type.FP32:
        return (*_PACKED, "LBSX" if has_layer_id or options.type == Type.FP32 else "BSND")
    return _PAGED if options.type == Type.PREFIX_CACHE else _PACKED if options.type in _NEVER_PADDED else _PADDED


def _segment_forms(options: UnpadOptions) -> _Forms:
    return ("NSD",) if options.data_shape_type == ShapeType.BNSD else ("SX", "SND")


def _axes_of(spec: Spec, forms: _Forms, options: UnpadOptions) -> str:
    for axes in forms:
        if len(axes) == len(spec.shape):
            return axes
    shapes = one_of(f"({', '.join(axes).replace('X', 'N * D')})" for axes in forms)
    layout = setting("data_shape_type", options.data_shape_type)
    raise bad_shape(spec, f"{shapes} when {setting('type', options.type)} and {layout}")


def _view_of(spec: Spec, axes: str, heads: int, channels: int, why: str) -> View:
    """View a tensor that has these `axes`. A `heads` or `channels` of 0 allows any number."""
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
