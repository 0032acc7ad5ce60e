"""A KV cache of int8, with a scale for each token and head. `write_kv_cache` fills it and `flash_attn` reads it.

Attention gets stand-ins for the keys and values. Any other code that uses one turns its layer back into a stock layer
of floats, so what reads or edits a cache works as it did.
"""

import warnings
import weakref
from functools import lru_cache, partial
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import Module
from transformers import DynamicCache, DynamicLayer, EncoderDecoderCache

from attnkit.compat.modules.calls import is_compiled
from attnkit.compat.modules.linear import REFUSALS
from attnkit.compat.transformers import cache as growing
from attnkit.ops.checks import FLOATS
from attnkit.ops.direct import cast
from attnkit.ops.write_kv_cache import write_kv_cache
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.runtime.torch_internals import is_watched

_STAYS_FLOAT = "_stays_float"
_LARGEST_KEY = 64.0  # beside a larger channel, the others would be rounded to multiples of more than a half
_LEAST_SPARE, _SPARE_SHARE = 64, 8  # buffers that doubled would take as much memory as 16-bit floats do
_BY_SLOT: Final = 5
_BY_POSITION: Final = 3  # the same layout of scales, as each sequence is one page
_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "is_cpu", "is_cuda", "is_meta", "requires_grad", "layout")
_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}
_METADATA |= {getattr(Tensor, name).__get__ for name in _ATTRIBUTES}


def is_compiled_anywhere(model: Module) -> bool:
    """Whether other code runs some block's `forward`. That may be `torch.compile`, which follows no int8 cache."""
    return any(block._modules and ("forward" in vars(block) or is_compiled(block)) for block in model.modules())


def quantise(cache: Any, model: Any) -> None:
    """Put an `Int8Layer` in place of each plain layer of a dynamic cache."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    if type(cache) is not DynamicCache or cache.offloading or torch.is_grad_enabled() or is_watched():
        return
    plain: list[Any] = [each for each in cache.layers if type(each) is DynamicLayer and _STAYS_FLOAT not in vars(each)]
    if plain and not is_compiled_anywhere(model):
        for layer in filter(growing.give_up, plain):
            keys, values = vars(layer).pop("keys"), vars(layer).pop("values")
            layer.__class__ = Int8Layer
            layer.reset()
            if keys is not None and keys.numel():
                layer.update(keys, values)


def int8_layer(cache: Any, index: int) -> "Int8Layer | None":
    """Return an int8 layer that has tokens, if writing into its buffers does all that `cache.update` would."""
    layer = growing.direct_layer(cache, index)
    return layer if type(layer) is Int8Layer and layer.whole and "update" not in vars(layer) else None


class Int8Layer(DynamicLayer):
    """A layer whose tokens lie at the start of buffers with some room to spare."""

    whole: tuple[Tensor, ...]
    """Keys and values, each (B, N, capacity, D), and their scales, each (B, N, capacity). Empty before any token."""
    length: int
    float_dtype: torch.dtype
    _stand_ins: "list[weakref.ref[Int8States]]"
    """Those that have been given out. What they stand for must not be overwritten."""

    def reset(self) -> None:
        self.whole, self.length, self.is_initialized, self._stand_ins = (), 0, False, []

    def get_seq_length(self) -> int:
        return self.length

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.whole)

    @property
    def keys(self) -> Tensor | None:
        return self._lend(0)

    @keys.setter
    def keys(self, keys: Tensor | None) -> None:
        self.to_float().keys = keys

    @property
    def values(self) -> Tensor | None:
        return self._lend(1)

    @values.setter
    def values(self, values: Tensor | None) -> None:
        self.to_float().values = values

    def _lend(self, side: int) -> Any:
        if not self.whole:
            return None
        states = Int8States.of(self, side)
        self._stand_ins = [*self._held(), weakref.ref(states)]
        return states

    def _held(self) -> "list[weakref.ref[Int8States]]":
        return [reference for reference in self._stand_ins if reference() is not None]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The first tokens attend to their own floats, which is exact and as fast as without the cache."""
        is_first = not self.whole
        if why := self._obstacle(key_states, value_states) or self._append(key_states, value_states):
            return self.to_float(why).update(key_states, value_states, *args, **kwargs)
        return (key_states, value_states) if is_first else (self._lend(0), self._lend(1))

    def _obstacle(self, keys: Tensor, values: Tensor) -> str | None:
        if is_watched() or keys.requires_grad or values.requires_grad:
            return "autograd or a tracer follows it"
        dtype = self.float_dtype if self.whole else keys.dtype
        if not (keys.is_cpu and dtype in FLOATS and keys.dtype is values.dtype is dtype):
            return "its tokens are not on a CPU, or not of one float dtype"
        heads = (self.whole[0] if self.whole else keys).shape[:2]
        if not all(x.ndim == 4 and x.shape[:2] == heads and x.shape[3] <= MAX_HEAD_SIZE for x in (keys, values)):
            return "its keys and values are not heads that attention takes"
        if not self.whole and not (keys.numel() and values.numel() and keys.abs().amax() <= _LARGEST_KEY):
            return f"its first keys are empty, or exceed {_LARGEST_KEY:g}"
        return None

    def _append(self, keys: Tensor, values: Tensor) -> str | None:
        """Append, or say why the tokens were refused."""
        batch, heads, count, _ = keys.shape
        if not self.whole:
            empty = [states.new_empty(batch, heads, 0, states.shape[3], dtype=torch.int8) for states in (keys, values)]
            self.whole = *empty, *keys.new_empty(2, batch, heads, 0, dtype=torch.float32)
            self.float_dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self.make_room(count)
        try:
            write_kv_cache(
                keys.transpose(1, 2).flatten(0, 1),
                values.transpose(1, 2).flatten(0, 1),
                layout_kv="PA_BNBD",
                k_quant_mode=_BY_SLOT,
                v_quant_mode=_BY_SLOT,
                **self.to_write(count),
            )
        except REFUSALS as refusal:
            return str(refusal)
        self.length += count
        return None

    def to_write(self, count: int) -> dict[str, Any]:
        """Return the arguments of `write_kv_cache` that say where so many more tokens go."""
        keys, values, k_scale, v_scale = self.whole
        slots = _slots(keys.shape[0], keys.shape[2], self.length, count)
        return {"k_cache": keys, "v_cache": values, "k_scale": k_scale, "v_scale": v_scale, "slots": slots}

    def to_read(self) -> dict[str, Any]:
        """Return the cache as arguments of `flash_attn`. No shape changes with a step."""
        keys, values, k_scale, v_scale = self.whole
        lengths = growing.lengths_of(keys.shape[0], self.length)
        return {"k": keys, "v": values, "k_scale": k_scale, "v_scale": v_scale, "seqused_kv": lengths}

    def make_room(self, count: int) -> int:
        """See that so many more tokens fit in the buffers, and return where they go."""
        length, buffer = self.length + count, self.whole[0]
        if length > buffer.shape[2] or (buffer.is_inference() and not torch.is_inference_mode_enabled()):
            self._move(length + max(_LEAST_SPARE, length // _SPARE_SHARE))
        return self.length

    def _move(self, capacity: int) -> None:
        moved = [buffer.new_empty(*buffer.shape[:2], capacity, *buffer.shape[3:]) for buffer in self.whole]
        for new, old in zip(moved, self.whole, strict=True):
            new[:, :, : self.length] = old[:, :, : self.length]
        self.whole = tuple(moved)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:  # the stock layer knows what that means, or refuses it
            return self.to_float("it is cropped to a length").crop(tokens_to_remove)
        self.length = max(self.length + int(tokens_to_remove), 0)
        if tokens_to_remove and self.whole and self._held():
            self._move(self.whole[0].shape[2])

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.whole = tuple(buffer.index_select(0, beam_idx.to(buffer.device)) for buffer in self.whole)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.whole = tuple(buffer.repeat_interleave(repeats, dim=0) for buffer in self.whole)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.whole = tuple(buffer[indices, ...].clone() for buffer in self.whole)

    @torch.compiler.disable
    def to_float(self, why: str = "code other than attention uses its keys or values") -> Any:
        """Become a stock layer for good, and return that. A model that reads its cache would do so at each step."""
        warnings.warn(f"attnkit leaves a layer of this cache in floats: {why}", stacklevel=1)
        layer: Any = self
        state = self._float_state()
        for reference in self._stand_ins:
            if (states := reference()) is not None and states.layer() is self:
                states._floats = state[("keys", "values")[states._side]]
        layer.__dict__, layer.__class__ = state | {_STAYS_FLOAT: True}, DynamicLayer
        return layer

    def _float_state(self) -> dict[str, Any]:
        own = ("whole", "length", "float_dtype", "_stand_ins")
        state = {name: value for name, value in vars(self).items() if name not in own}
        keys, values = (Int8States.of(self, side).dequantised() if self.whole else None for side in (0, 1))
        return state | {"keys": keys, "values": values}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.__copy__()

    def __copy__(self) -> Any:
        """Both would append to the same place, so even a shallow copy has buffers of its own."""
        copied = object.__new__(Int8Layer)
        vars(copied).update(vars(self), whole=tuple(buffer.clone() for buffer in self.whole), _stand_ins=[])
        return copied

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds a stock layer, and so names nothing that a later release must keep."""
        return DynamicLayer, (), self._float_state()


class Int8States(Tensor):
    """Stands for a layer's keys or values as they were at one time. Only its shape, dtype and device are real."""

    _layer: "weakref.ref[Any]"
    _buffers: tuple[Tensor, ...]
    _side: int
    _length: int
    _floats: Tensor | None = None

    @staticmethod
    def of(layer: Int8Layer, side: int) -> "Int8States":
        batch, heads, _, channels = layer.whole[side].shape
        states = _blank(layer.float_dtype, batch, heads, layer.length, channels).as_subclass(Int8States)
        vars(states).update(_layer=weakref.ref(layer), _buffers=layer.whole, _side=side, _length=layer.length)
        return states

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA:
            return super().__torch_function__(function, types, args, kwargs)
        return function(*_as_floats(args), **_as_floats(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.floats().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.floats().__reduce_ex__(protocol)

    def dequantised(self) -> Tensor:
        quantised, scales = (buffer[:, :, : self._length] for buffer in self._buffers[self._side :: 2])
        return (quantised * scales[..., None]).to(self.dtype)

    def floats(self) -> Tensor:
        """Return the real tensor. If it is still the layer's, an edit of it must reach the layer."""
        if (layer := self.layer()) is not None:
            layer.to_float()
        if self._floats is None:
            self._floats = self.dequantised()
        return self._floats

    def layer(self) -> Int8Layer | None:
        """Return the layer, if it has not changed since."""
        layer = self._layer()
        is_current = type(layer) is Int8Layer and layer.whole is self._buffers and layer.length == self._length
        return layer if is_current else None


def layer_behind(key: Tensor, value: Tensor) -> Int8Layer | None:
    """Return the layer, if these are just its keys and values."""
    if type(key) is not Int8States or type(value) is not Int8States or (key._side, value._side) != (0, 1):
        return None
    return layer if (layer := key.layer()) is value.layer() else None


def attend_to_int8(attention: "partial[Tensor]", query: Tensor, layer: Int8Layer) -> Tensor:
    """Finish a call of `flash_attn` on (B, N, S, D) queries, which takes only 16-bit ones with a quantised cache."""
    cache = layer.to_read()
    if any(attention.keywords[name] is not None for name in ("attn_mask", "attn_bias")):  # an entry for each key
        cache = {name: buffer[:, :, : layer.length] for name, buffer in cache.items() if name != "seqused_kv"}
    narrow = cast(query, torch.bfloat16) if query.dtype is torch.float32 else query
    out = attention(narrow, **cache, k_quant_mode=_BY_POSITION, v_quant_mode=_BY_POSITION, precision=None)
    return cast(out, query.dtype)


def _as_floats(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_as_floats, value))
    if type(value) is dict:
        return {name: _as_floats(part) for name, part in value.items()}
    return value.floats() if isinstance(value, Int8States) else value


@lru_cache(4)
def _blank(dtype: torch.dtype, *shape: int) -> Tensor:
    """Return a stand-in's tensor, which takes no memory. Code that gets round `__torch_function__` reads NaN."""
    with torch.inference_mode(False):
        return torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)


@lru_cache(4)
def _slots(batch: int, capacity: int, start: int, count: int) -> Tensor:
    """Return the slots of each sequence's next `count` tokens, which all the layers of a step share."""
    pages = torch.arange(batch, device="cpu")[:, None]
    return (pages * capacity + torch.arange(start, start + count, device="cpu")).flatten()
