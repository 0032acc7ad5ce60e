"""A KV cache that appends in place, where transformers' own copies itself for every token."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from attnkit.compat.transformers.mixins import Mixin

_SMALL_BYTES = 1 << 16  # `cat` copies this much in the time that writing through views takes


class GrowingLayer(DynamicLayer):
    """`keys` and `values` are views of the filled part of two buffers, which double when they are full.

    Anyone may rebind the two, as `batch_select_indices` does: the next update then starts new buffers from them.
    """

    keys: Any
    values: Any
    _buffers: tuple[Tensor, ...] = ()
    _views: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self._can_append(key_states, value_states):
            self._buffers = self._views = ()
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self.keys, self.values = key_states[..., :0, :], value_states[..., :0, :]
        start, count = self.keys.shape[-2], key_states.shape[-2]
        if not self._has_room(start + count):
            self._buffers = _buffer_for(key_states, start + count), _buffer_for(value_states, start + count)
            self._write(0, self.keys, self.values)
        self._write(start, key_states, value_states)
        self._show(start + count)
        return self.keys, self.values

    def crop(self, tokens_to_remove: int) -> None:
        in_buffers = self._in_buffers()
        super().crop(tokens_to_remove)
        if in_buffers:
            self._show(self.keys.shape[-2])

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        """Straight into new buffers, so that a step of beam search copies once and not twice."""
        if torch.is_grad_enabled() or not self._in_buffers():
            return super().reorder_cache(beam_idx)
        rows, length = beam_idx.tolist(), self.keys.shape[-2]
        self._buffers = tuple(buffer.new_empty(len(rows), *buffer.shape[1:]) for buffer in self._buffers)
        for buffer, filled in zip(self._buffers, (self.keys, self.values), strict=True):
            for target, source in enumerate(rows):
                buffer[target, ..., :length, :] = filled[source]
        self._show(length)

    def reset(self) -> None:
        self._buffers = self._views = ()
        super().reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares no buffer, and a pickle holds no unused memory."""
        state = {name: value for name, value in vars(self).items() if name not in ("_buffers", "_views")}
        return state | ({"keys": self.keys.clone(), "values": self.values.clone()} if self._in_buffers() else {})

    def _can_append(self, keys: Tensor, values: Tensor) -> bool:
        # A graph cannot follow inputs that are views of each other, and a write would spoil what autograd has saved.
        if is_compiling() or torch.is_grad_enabled():
            return False
        held = (self.keys, self.values) if self.is_initialized else (keys, values)
        if held[0].nbytes <= _SMALL_BYTES:
            return False
        # Where `cat` promotes or raises, a write would round or broadcast.
        alike = (_kind(keys), _kind(values)) == (_kind(held[0]), _kind(held[1]))
        return alike and keys.shape[-2] == values.shape[-2]

    def _in_buffers(self) -> bool:
        return bool(self._buffers) and self.keys is self._views[0] and self.values is self._views[1]

    def _has_room(self, length: int) -> bool:
        if not self._in_buffers() or length > self._buffers[0].shape[-2]:
            return False
        return torch.is_inference_mode_enabled() or not self._buffers[0].is_inference()

    def _write(self, start: int, keys: Tensor, values: Tensor) -> None:
        for buffer, states in zip(self._buffers, (keys, values), strict=True):
            buffer.narrow(-2, start, states.shape[-2]).copy_(states)

    def _show(self, length: int) -> None:
        self._views = self.keys, self.values = tuple(buffer.narrow(-2, 0, length) for buffer in self._buffers)


def _buffer_for(states: Tensor, length: int) -> Tensor:
    return states.new_empty(*states.shape[:-2], 2 * length, states.shape[-1])


def _kind(states: Tensor) -> tuple[Any, ...]:
    return states.dtype, states.device, states.shape[:-2], states.shape[-1]


class GrowsItsCaches(Mixin):
    """For a model: the caches that it makes itself get growing layers. A caller's cache is left alone."""

    def _prepare_cache_for_generation(self, config: Any, model_kwargs: dict[str, Any], *args: Any, **more: Any) -> Any:
        given = model_kwargs.get("cache")
        result = super()._prepare_cache_for_generation(config, model_kwargs, *args, **more)  # type: ignore[misc]
        if given is None:
            _let_grow(model_kwargs.get("cache"))
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)  # type: ignore[misc]
        if not is_compiling() and not _caches_among([*args, *kwargs.values()]):
            parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else ()
            for cache in _caches_among(parts):
                _let_grow(cache)
        return output


def _caches_among(values: Iterable[Any]) -> list[Cache]:
    return [value for value in values if isinstance(value, Cache)]


def _let_grow(cache: Any) -> None:
    """Subclasses of `DynamicLayer` drop or compress tokens, and an offloaded layer moves at every step."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache  # the other is written once
    if isinstance(cache, DynamicCache) and not cache.offloading:
        for layer in cache.layers:
            if type(layer) is DynamicLayer:
                layer.__class__ = GrowingLayer
