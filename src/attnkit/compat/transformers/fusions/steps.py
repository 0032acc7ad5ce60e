"""Repeating a Llama layer's decode step from a record of its six launches.

The weights that each launch streams push Python out of the caches, so finding a launch's problem and allocating its
results costs several times what it does in a loop. A record keeps both, and takes only what changes with a step.
"""

from typing import Any

import torch
from torch import Tensor

from attnkit.backends import current_choice
from attnkit.compat.transformers import keywords
from attnkit.compat.transformers.attention import layer_mask_of
from attnkit.compat.transformers.cache import GrowingKV, growing_layer
from attnkit.compat.transformers.fusions.module import Arguments, Run
from attnkit.ops.direct import Launch, recording
from attnkit.runtime.torch_internals import guard_of

_MOST_SEQUENCES = 16  # a record keeps the values between its launches, and a larger step hides its Python anyway
_SIGNS = ("norm_weight", "k_cache", "seqused_kv", "residual", "norm_weight", "residual")
"""An operand of each launch. One is missing if any module of the layer had to be called."""
_CHANGING = (
    ("x",),
    ("cos", "sin", "k_cache", "v_cache"),
    ("k", "v", "seqused_kv", "key_ranges"),
    ("residual",),
    (),
    ("out",),
)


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
        is_whole = len(launches) == len(_SIGNS) and all(
            sign in each[1] for sign, each in zip(_SIGNS, launches, strict=True)
        )
        self._record = _Record(launches, step[1], y) if is_whole else None
        return y

    def _step(self, x: Tensor, arguments: Arguments) -> tuple[GrowingKV, tuple[Tensor, ...], int] | None:
        """Return the cache, the tensors that may differ from the last step's, and where the token goes."""
        options = arguments.copy()
        mask, tables = options.pop("attention_mask", None), options.pop("position_embeddings")
        buffers = growing_layer(options.pop("cache", None), self._attention.layer_idx, 1)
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
    """It holds none of a step's own tensors, so the cache's buffers can be freed."""

    def __init__(self, launches: list[Launch], inputs: tuple[Tensor, ...], y: Tensor) -> None:
        self._runs = [run for run, _ in launches]
        self._kept = [
            {name: tensor for name, tensor in operands.items() if name not in changing}
            for (_, operands), changing in zip(launches, _CHANGING, strict=True)
        ]
        self._guard, self._conditions = guard_of(*inputs), (len(inputs), current_choice())
        self._like_y = torch.empty_like(y)

    def serves(self, inputs: tuple[Tensor, ...]) -> bool:
        return self._conditions == (len(inputs), current_choice()) and self._guard(*inputs)

    def play(self, buffers: GrowingKV, inputs: tuple[Tensor, ...], start: int) -> Tensor:
        x, cos, sin, keys, values, *ranges = inputs
        buffers.show(start + 1)
        k, v, lengths = buffers.for_attention()
        changing: tuple[dict[str, Tensor], ...] = (
            {"x": x},
            {"cos": cos, "sin": sin, "k_cache": keys.narrow(2, start, 1), "v_cache": values.narrow(2, start, 1)},
            {"k": k, "v": v, "seqused_kv": lengths, **({"key_ranges": ranges[0]} if ranges else {})},
            {"residual": x},
            {},
            {"out": (y := torch.empty_like(self._like_y))},
        )
        for run, operands in zip(self._runs, list(map(dict.__or__, self._kept, changing)), strict=True):
            run(operands)
        return y
