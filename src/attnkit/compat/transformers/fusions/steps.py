"""Repeating a Llama layer's decode step from a record of its six launches.

The weights that each launch streams push Python out of the caches, so finding a launch's problem and allocating its
results costs several times what it does in a loop. A record keeps both, and takes only what changes with a step.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from attnkit.backends import current_choice
from attnkit.compat.transformers import keywords
from attnkit.compat.transformers.attention import layer_mask_of
from attnkit.compat.transformers.cache import GrowingKV, growing_layer
from attnkit.compat.transformers.fusions.module import Arguments, Run
from attnkit.compat.transformers.int8_cache import int8_layer
from attnkit.ops.direct import Launch, copy, recording
from attnkit.runtime.torch_internals import guard_of

_MOST_SEQUENCES = 16  # a record keeps the values between its launches, and a larger step hides its Python anyway


class Steps:
    """Calls a bound layer, until its steps repeat. It lasts as long as that binding, so no module or weight changes."""

    def __init__(self, attention: Any, run: Run) -> None:
        self._attention, self._run = attention, run
        self._has_stepped = False
        self._record: _Record | None = None

    def __call__(self, x: Tensor, arguments: Arguments) -> Tensor:
        if x.shape[1] != 1 or len(x) > _MOST_SEQUENCES:
            return self._run(x, arguments)
        if not self._has_stepped or not (step := self._step(x, arguments)):
            self._has_stepped = True
            return self._run(x, arguments)
        if (record := self._record) and record.serves(step[1]):
            return record.play(*step)
        with recording() as launches:
            y = self._run(x, arguments)
        kind = _Record if isinstance(step[0], GrowingKV) else _Int8Record
        self._record = kind(launches, step[1], y) if kind.is_whole(launches) else None
        return y

    def _step(self, x: Tensor, arguments: Arguments) -> tuple[Any, tuple[Tensor, ...], int] | None:
        """Return the cache, the tensors that may differ from the last step's, and where the token goes."""
        options = arguments.copy()
        mask, tables = options.pop("attention_mask", None), options.pop("position_embeddings")
        cache, index = options.pop("cache", None), self._attention.layer_idx
        buffers = growing_layer(cache, index, 1) or int8_layer(cache, index)
        if not buffers or not keywords.are_plain(self._attention, options):
            return None
        start = buffers.make_room(1)
        if mask is None:
            return buffers, (x, *tables, *buffers.whole), start
        try:
            _, ranges, hidden, dense = layer_mask_of(self._attention, mask, None, 1, start + 1)
        except NotImplementedError:
            return None
        inputs = (x, *tables, *buffers.whole) if ranges is None else (x, *tables, *buffers.whole, ranges)
        return (buffers, inputs, start) if hidden is dense is None else None


class _Record:
    """The launches of one decode step, without that step's own tensors, so that the cache's buffers can be freed."""

    _SIGNS: ClassVar[tuple[str, ...]] = ("norm_weight", "k_cache", "seqused_kv", "residual", "norm_weight", "residual")
    """An operand of each launch. One is missing if any module of the layer had to be called."""
    _CHANGING: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("x",),
        ("cos", "sin", "k_cache", "v_cache"),
        ("k", "v", "seqused_kv", "key_ranges"),
        ("residual",),
        (),
        ("out",),
    )

    def __init__(self, launches: list[Launch], inputs: tuple[Tensor, ...], y: Tensor) -> None:
        self._runs, self._kept, names = [run for run, _ in launches], [], iter(self._CHANGING)
        for run, operands in launches:
            changing = () if run is copy else next(names)
            self._kept.append({name: tensor for name, tensor in operands.items() if name not in changing})
        self._guard, self._conditions = guard_of(*inputs), (len(inputs), current_choice())
        self._like_y = torch.empty_like(y)

    @classmethod
    def is_whole(cls, launches: list[Launch]) -> bool:
        kernels = [operands for run, operands in launches if run is not copy]
        return len(kernels) == len(cls._SIGNS) and all(map(dict.__contains__, kernels, cls._SIGNS))

    def serves(self, inputs: tuple[Tensor, ...]) -> bool:
        return self._conditions == (len(inputs), current_choice()) and self._guard(*inputs)

    def play(self, buffers: Any, inputs: tuple[Tensor, ...], start: int) -> Tensor:
        x, y = inputs[0], torch.empty_like(self._like_y)
        changing = iter(({"x": x}, *self._attention(buffers, inputs, start), {"residual": x}, {}, {"out": y}))
        every = [
            kept if run is copy else kept | next(changing) for run, kept in zip(self._runs, self._kept, strict=True)
        ]
        for run, operands in zip(self._runs, every, strict=True):
            run(operands)
        return y

    def _attention(self, buffers: Any, inputs: tuple[Tensor, ...], start: int) -> tuple[dict[str, Tensor], ...]:
        """Lengthen the cache, and return what changes in the launches from the rotation to attention."""
        _, cos, sin, keys, values, *ranges = inputs
        buffers.show(start + 1)
        k, v, lengths = buffers.for_attention()
        return (
            {"cos": cos, "sin": sin, "k_cache": keys.narrow(2, start, 1), "v_cache": values.narrow(2, start, 1)},
            {"k": k, "v": v, "seqused_kv": lengths, **({"key_ranges": ranges[0]} if ranges else {})},
        )


class _Int8Record(_Record):
    """The record of a step over an int8 cache, which a launch of its own writes."""

    _SIGNS = ("norm_weight", "cos", "slots", "seqused_kv", *_Record._SIGNS[3:])
    _CHANGING = (
        ("x",),
        ("cos", "sin"),
        ("k_cache", "v_cache", "k_scale", "v_scale", "slots"),
        ("k", "v", "k_scale", "v_scale", "seqused_kv", "key_ranges"),
        *_Record._CHANGING[3:],
    )

    @classmethod
    def is_whole(cls, launches: list[Launch]) -> bool:
        """The rotation must take q as the projection left it. Otherwise the heads' norms have been called."""
        return super().is_whole(launches) and launches[1][1]["q"].ndim == 3

    def _attention(self, buffers: Any, inputs: tuple[Tensor, ...], start: int) -> tuple[dict[str, Tensor], ...]:
        _, cos, sin, _, _, _, _, *ranges = inputs
        written = buffers.to_write(1)
        buffers.length += 1
        return {"cos": cos, "sin": sin}, written, buffers.to_read() | ({"key_ranges": ranges[0]} if ranges else {})
