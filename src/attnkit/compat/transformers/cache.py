"""Appending to a KV cache in place, where transformers' own copies itself for every token.

A layer that grows keeps its exact class, as export and some models require. It has a few methods of its own, as
attributes, which its copies and pickles leave out. A sliding-window layer grows until its window is full.
"""

import weakref
from functools import lru_cache
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.compiler import is_compiling
from transformers import DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.cache_utils import DynamicCompressedLayer, DynamicSlidingWindowLayer

GROWING = (DynamicLayer, DynamicSlidingWindowLayer, DynamicCompressedLayer)
_SMALL_BYTES = 1 << 16  # `cat` copies this much in the time that writing through views takes
_LEAST_CAPACITY = 64  # tokens. Kernels are set up again for each new capacity
_UPDATES = {
    kind.update
    for kind in (DynamicCache, *GROWING)
    if hasattr(kind.update, "__code__") and kind.update.__code__.co_filename.startswith(transformers.__path__[0])
}
"""The methods that a write may stand in for. A program may replace them, as to try out a quantised cache."""
_METHODS = ("update", "reorder_cache", "reset", "__getstate__")
"""The methods that every growing layer has as attributes."""
_ALL_METHODS = ("crop", *_METHODS)


def let_grow(cache: Any, *, crops_in_place: bool = False) -> None:
    """Make the cache's plain layers append in place.

    After a crop in place, new tokens overwrite the cropped ones, so nobody else may hold the layers' tensors then.
    """
    for layer in _plain_layers(cache):
        if "crop" not in vars(layer) and (buffers := _buffers_of(layer) or _adopt(layer)) and crops_in_place:
            vars(layer)["crop"] = buffers.crop


def grows(cache: Any) -> bool:
    return any(map(_buffers_of, _plain_layers(cache)))


def settle(cache: Any, *, keeps_growing: bool) -> None:
    """Give the layers contiguous tensors of their own, as the stock ones have."""
    for layer in _plain_layers(cache):
        if buffers := _buffers_of(layer):
            layer.keys, layer.values = buffers.compacted()
            vars(layer).update(_compacted_streams(layer))
            buffers.release()
            for name in ("crop",) if keeps_growing else _ALL_METHODS:
                vars(layer).pop(name, None)


def give_up(layer: DynamicLayer) -> bool:
    """Stop growing a layer, and say whether it then has all its stock methods."""
    if _buffers_of(layer):
        for name in _ALL_METHODS:
            vars(layer).pop(name, None)
    return type(layer).update in _UPDATES and vars(layer).keys().isdisjoint(_METHODS)


def growing_layer(cache: Any, index: int, count: int) -> "GrowingKV | None":
    """Return the buffers of a layer that has tokens, if writing so many more does all that `cache.update` would."""
    layer = direct_layer(cache, index)
    has_tokens = type(layer) in GROWING and layer.is_initialized and getattr(layer.keys, "ndim", 0) == 4
    return _buffers_of(layer) if has_tokens and _only_appends(layer, count) else None


def lengthen_indexer_keys(cache: Any, index: int, length: int) -> None:
    """Give the indexer's keys in a growing layer so many rows, or `update_compressed_states` would pad a copy."""
    layer = direct_layer(cache, index)
    if type(layer) is DynamicCompressedLayer and (buffers := _buffers_of(layer)):
        buffers.lengthen_indexer_keys(length)


def direct_layer(cache: Any, index: int) -> Any:
    """Return a layer, if `cache.update` would do nothing but call its `update`, and autograd is off."""
    if type(cache) is not DynamicCache or DynamicCache.update not in _UPDATES or "update" in cache.__dict__:
        return None
    return None if torch.is_grad_enabled() or cache.offloading or index >= len(cache.layers) else cache.layers[index]


def _only_appends(layer: Any, count: int) -> bool:
    """Whether the layer's own `update` would do nothing else with so many tokens."""
    if type(layer).update not in _UPDATES:
        return False
    return not layer.is_sliding or layer.keys.shape[-2] == layer.cumulative_length < layer.sliding_window - count


def _plain_layers(cache: Any) -> list[Any]:
    """Return the layers that can grow. Other classes change their keys, and offloaded layers move at every step."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache  # the other is written once
    if not isinstance(cache, DynamicCache) or cache.offloading:
        return []
    return [layer for layer in cache.layers if type(layer) in GROWING]


def _buffers_of(layer: DynamicLayer) -> "GrowingKV | None":
    owner = getattr(vars(layer).get("update"), "__self__", None)
    return owner if isinstance(owner, GrowingKV) else None


def _adopt(layer: DynamicLayer) -> "GrowingKV | None":
    if not vars(layer).keys().isdisjoint(_METHODS):  # someone else has replaced one
        return None
    buffers = GrowingKV(layer)
    vars(layer).update({name: getattr(buffers, name.strip("_")) for name in _METHODS})
    return buffers


class GrowingKV:
    """The layer's `keys` and `values` are views of the filled part of two buffers, which double when they are full.

    Anyone may rebind the two, as `batch_select_indices` does: the next update then starts new buffers from them.
    """

    def __init__(self, layer: DynamicLayer) -> None:
        self._layer: Any = weakref.ref(layer)  # a cycle would keep a dropped cache until the next collection
        self.whole: tuple[Tensor, ...] = ()
        """The two buffers, (B, N, capacity, D)."""
        self.filled: tuple[Tensor, ...] = ()
        self._by_token: tuple[Tensor, ...] = ()
        self._indexer_keys: tuple[Tensor, ...] = ()
        """A buffer, and the view of it that the layer was last given."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        layer = self._layer()
        if (
            _is_worth_appending(layer)
            and _only_appends(layer, key_states.shape[-2])
            and self.append(key_states, value_states)
        ):
            return layer.keys, layer.values
        self.release()
        return type(layer).update(layer, key_states, value_states, *args, **kwargs)

    def append(self, keys: Tensor, values: Tensor) -> bool:
        """Append, unless `cat` would promote or raise, where a write would round or broadcast. Say which."""
        layer, count = self._layer(), keys.shape[-2]
        if (_kind(keys), _kind(values), count) != (_kind(layer.keys), _kind(layer.values), values.shape[-2]):
            return False
        start = self.make_room(count)
        self._write(start, keys, values)
        self.show(start + count)
        return True

    def make_room(self, count: int) -> int:
        """See that so many more tokens fit in the buffers, and return where they go."""
        layer = self._layer()
        start = layer.keys.shape[-2]
        if not self._have_room(start + count):
            self._replace(_buffer_for(layer.keys, start + count), _buffer_for(layer.values, start + count))
            self._write(0, layer.keys, layer.values)
            self.show(start)
        return start

    def show(self, length: int) -> None:
        """Make the layer's `keys` and `values` the first tokens of the buffers."""
        layer, (keys, values) = self._layer(), self.whole
        self.filled = layer.keys, layer.values = keys.narrow(-2, 0, length), values.narrow(-2, 0, length)
        if layer.is_sliding:
            layer.cumulative_length = length

    def lengthen_indexer_keys(self, length: int) -> None:
        streams = self._layer().compressed_states
        if not self._are_in_use() or (keys := streams.get("indexer")) is None or length <= keys.shape[1]:
            return
        if self._indexer_keys and keys is self._indexer_keys[1] and length <= self._indexer_keys[0].shape[1]:
            buffer = self._indexer_keys[0]
        else:
            buffer = _buffer_for(keys, length)
            buffer[:, : keys.shape[1]] = keys
        buffer[:, keys.shape[1] : length] = 0
        streams["indexer"] = buffer[:, :length]
        self._indexer_keys = buffer, streams["indexer"]

    def for_attention(self) -> tuple[Tensor, ...]:
        """Return the buffers as (B, capacity, N, D), and the tokens in each sequence. No shape changes with a step."""
        batch, _, length, _ = self.filled[0].shape
        self._by_token = self._by_token or tuple(buffer.transpose(1, 2) for buffer in self.whole)
        return *self._by_token, lengths_of(batch, length)

    def crop(self, tokens_to_remove: int) -> None:
        layer, in_use = self._layer(), self._are_in_use()
        type(layer).crop(layer, tokens_to_remove)
        if in_use:
            self.show(layer.keys.shape[-2])

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        """Reorder straight into new buffers, so that a step of beam search copies once and not twice."""
        layer = self._layer()
        if torch.is_grad_enabled() or not self._are_in_use() or type(layer) is DynamicCompressedLayer:
            return type(layer).reorder_cache(layer, beam_idx)
        rows, length = beam_idx.tolist(), layer.keys.shape[-2]
        self._replace(*(buffer.new_empty(len(rows), *buffer.shape[1:]) for buffer in self.whole))
        for buffer, filled in zip(self.whole, self.filled, strict=True):
            for target, source in enumerate(rows):
                buffer[target, ..., :length, :] = filled[source]
        self.show(length)

    def reset(self) -> None:
        self.release()
        type(layer := self._layer()).reset(layer)

    def getstate(self) -> dict[str, Any]:
        """Return a stock layer's state, so that a copy shares no buffer and a pickle holds no unused memory."""
        state = {name: value for name, value in vars(self._layer()).items() if name not in _ALL_METHODS}
        state["keys"], state["values"] = self.compacted()
        return state | _compacted_streams(self._layer())

    def compacted(self) -> tuple[Tensor, Tensor]:
        """The layer's keys and values, copied if they may lie in the buffers."""
        layer = self._layer()
        if not self.whole or layer.keys is None or layer.values is None:
            return layer.keys, layer.values
        contiguous = torch.contiguous_format
        return layer.keys.clone(memory_format=contiguous), layer.values.clone(memory_format=contiguous)

    def release(self) -> None:
        self.whole = self.filled = self._by_token = self._indexer_keys = ()

    def _are_in_use(self) -> bool:
        layer = self._layer()
        return bool(self.whole) and layer.keys is self.filled[0] and layer.values is self.filled[1]

    def _have_room(self, length: int) -> bool:
        if not self._are_in_use() or length > self.whole[0].shape[-2]:
            return False
        return torch.is_inference_mode_enabled() or not self.whole[0].is_inference()

    def _write(self, start: int, keys: Tensor, values: Tensor) -> None:
        for buffer, states in zip(self.whole, (keys, values), strict=True):
            buffer.narrow(-2, start, states.shape[-2]).copy_(states)

    def _replace(self, *buffers: Tensor) -> None:
        self.whole, self._by_token, self._indexer_keys = buffers, (), ()


def _compacted_streams(layer: Any) -> dict[str, Any]:
    """Return the attribute that holds an indexer's keys, if the layer has one, with copies that lie in no buffer."""
    if type(layer) is not DynamicCompressedLayer:
        return {}
    return {"compressed_states": {name: states.clone() for name, states in layer.compressed_states.items()}}


def _is_worth_appending(layer: Any) -> bool:
    # A graph cannot follow inputs that are views of each other, and a write would spoil what autograd has saved.
    if is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing():
        return False
    return layer.is_initialized and layer.keys.nbytes > _SMALL_BYTES


@lru_cache(4)
def lengths_of(batch: int, length: int) -> Tensor:
    """Return the `seqused_kv` of sequences of one length, which all the layers of a step share."""
    return torch.full((batch,), length, dtype=torch.int32, device="cpu")


def _buffer_for(states: Tensor, length: int) -> Tensor:
    return states.new_empty(*states.shape[:-2], max(2 * length, _LEAST_CAPACITY), states.shape[-1])


def _kind(states: Tensor) -> tuple[Any, ...]:
    return states.dtype, states.device, states.shape[:-2], states.shape[-1]
