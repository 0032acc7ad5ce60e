"""References for the int8 paths that quantise as a kernel does.

A kernel has some freedom: where its blocks of keys end, and how it rounds a number that float32 cannot tell from a
tie. So the reference backend runs once for each choice, and each row of a result must be that of one of them.
"""

import math
from contextlib import ExitStack
from functools import partial
from itertools import product
from unittest.mock import patch

import torch

from attnkit.backends.reference import attention, mla_preprocess

_NUDGES = (0, 3e-7, -3e-7, 3e-6, -3e-6)  # relative errors of float32 arithmetic, which decide a near tie
_STEP = 1 / 127
_TWO_BLOCKS = 64
"""Up to this many keys are at most two blocks, or a shared prefix and the rest."""


def multiplies_in_int8(name, call):
    quantised = call.get("w_down" if name == "mla_preprocess" else "q")
    return name in ("mla_preprocess", "unpad_flash_attention") and quantised.dtype == torch.int8


def references(name, run):
    """Pairs of results and a slack. `run` makes the call on the reference backend."""
    return _of_mla(run) if name == "mla_preprocess" else _of_attention(run)


def _of_attention(run):
    def rounded(cut, first, second, nudge):
        def probs(scores, step):
            keys.append(scores.shape[-1])
            return _quantised_probs(scores, step, cut, (first, second), nudge)

        with ExitStack() as stack:
            stack.enter_context(patch.object(attention, "_quantised_probs", probs))
            stack.enter_context(patch.object(attention, "_softmax", lambda x, *_: (probs(x, _STEP), None)))
            return run()

    keys = [0]
    yield (one_block := rounded(0, "own", "own", 0)), 0
    yield run(), 0
    if max(keys) > _TWO_BLOCKS:  # the plan decides their blocks, so the error rule holds, with one block's error
        exact = rounded(0, "exact", "exact", 0)
        error, largest = ((x.double().nan_to_num(0, 0, 0).abs().max()) for x in (one_block[0] - exact[0], exact[0]))
        yield exact, float(2 * error / largest.clamp(min=1))
        return
    for nudge in _NUDGES:
        for cut in sorted(range(max(keys)), key=lambda cut: cut % 32):
            for maxima in [("own", "running"), ("own", "own"), ("own", "exact"), ("exact", "own")][: 4 if cut else 1]:
                yield rounded(cut, *maxima, nudge), 0


def _quantised_probs(scores, step, cut, maxima, nudge):
    """Each of two blocks is rounded against its "own" maximum or the "running" one, or stays "exact"."""
    parts = []
    for block, kind in zip(scores.tensor_split([cut], -1), maxima, strict=True):
        if block.shape[-1]:
            row_max = (scores if kind == "running" else block).amax(-1, keepdim=True)
            quantised = (block - row_max).exp() / step
            quantised = quantised if kind == "exact" else (quantised * (1 + nudge)).round().clamp(max=127)
            parts.append(quantised * step * (row_max - scores.logsumexp(-1, keepdim=True)).exp())
    return torch.cat(parts, -1).masked_fill(scores == -math.inf, 0)


def _of_mla(run):
    """Activations are quantised twice, and between those they are rounded to x's dtype."""
    to_element, rounded = mla_preprocess.to_element, mla_preprocess._MlaSteps.rounded

    def to_int8(nudges, values, element):
        moved = values + values.abs().clamp(min=64) * next(nudges, 0)  # an offset brings its own rounding
        return to_element(moved.where(values != -127.5, values), element)  # a token's least number is that tie exactly

    def to_dtype(nudges, steps, values):
        return rounded(steps, values * (1 + next(nudges, 0)))

    for first, between, second in sorted(product(_NUDGES, repeat=3), key=lambda nudges: sum(map(abs, nudges))):
        to_x = partial(to_dtype, iter([between]))
        with ExitStack() as stack:
            stack.enter_context(patch.object(mla_preprocess, "to_element", partial(to_int8, iter([first, second]))))
            stack.enter_context(patch.object(mla_preprocess._MlaSteps, "rounded", lambda *given, f=to_x: f(*given)))
            results = run()
        yield results, 0
