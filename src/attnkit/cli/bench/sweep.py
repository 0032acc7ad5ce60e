"""Attention calls of real models, drawn at random, so that shapes are timed that nobody tuned for."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import NamedTuple

import torch

from attnkit.cli.bench.attention import Attention

NAME = "sweep"
_PAGE_SIZES = (16, 32, 64, 128)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SECONDS = (0.002, 0.05)
"""The range of a case's time on a nominal machine, so that all machines draw the same cases."""
_NOMINAL_FLOPS, _NOMINAL_BYTES = 100e9, 15e9


class Case(NamedTuple):
    model: str
    workload: Attention


def _between(draw: Random, least: int, most: int) -> int:
    """Small numbers are as well covered as large ones."""
    return round(math.exp(draw.uniform(math.log(least), math.log(most))))


def _lengths(draw: Random, most_sequences: int, least: int, most: int) -> tuple[int, ...]:
    """In one batch of three they are all equal."""
    batch, longest = _between(draw, 1, most_sequences), _between(draw, least, most)
    if draw.random() < 1 / 3:
        return (longest,) * batch
    return tuple(draw.randint(longest // 4, longest) for _ in range(batch))


def _prefill(draw: Random, layer: Attention) -> Attention:
    return replace(layer, keys=_lengths(draw, 16, 32, 4096), causal=True, page_size=None)


def _decode(draw: Random, layer: Attention) -> Attention:
    keys = _lengths(draw, 64, 128, 32768)
    return replace(layer, keys=keys, decode=True, causal=bool(layer.window))


def _mixed(draw: Random, layer: Attention) -> Attention:
    """A step of a server: a chunk of one prompt, beside other sequences' next tokens."""
    decode, chunk = _decode(draw, layer), _between(draw, 16, 512)
    keys = (chunk + draw.randint(0, max(decode.keys)), *decode.keys)
    return replace(decode, keys=keys, decode=False, causal=True, new_tokens=(chunk, *decode.queries))


def _speculate(draw: Random, layer: Attention) -> Attention:
    """A few drafted tokens of each sequence are checked at once."""
    decode = _decode(draw, layer)
    return replace(decode, decode=False, causal=True, new_tokens=(draw.randint(2, 6),) * decode.batch)


def _encode_texts(draw: Random, layer: Attention) -> Attention:
    return replace(layer, keys=_lengths(draw, 64, 32, 512), page_size=None)


def _encode(tokens: int, draw: Random, layer: Attention) -> Attention:
    return replace(layer, keys=(tokens,) * _between(draw, 1, 32), page_size=None)


def _cross(tokens: int, draw: Random, layer: Attention) -> Attention:
    """A decoder looks at the encoder's tokens, for its next token or for a prompt."""
    encoded = _encode(tokens, draw, layer)
    if draw.random() < 1 / 2:
        return replace(encoded, decode=True)
    return replace(encoded, new_tokens=(_between(draw, 4, 224),) * encoded.batch)


_GENERATE = (_prefill, _prefill, _decode, _decode, _mixed, _speculate)
_TRANSCRIBE = (partial(_encode, 1500), partial(_cross, 1500), partial(_cross, 1500))
_layer = partial(Attention, ())

# Neighbours differ in family, as a short sweep takes the first few.
_MODELS: tuple[tuple[str, Attention, tuple[Callable[[Random, Attention], Attention], ...]], ...] = (
    ("Llama-3.1-8B", _layer(32, 8, 128), _GENERATE),
    ("Qwen2.5-7B", _layer(28, 4, 128), _GENERATE),
    ("Gemma-3-4B", _layer(8, 4, 256, window=1024), _GENERATE),
    ("Phi-3-mini", _layer(32, 32, 96, window=2047), _GENERATE),
    ("BERT-base", _layer(12, 12, 64), (_encode_texts,)),
    ("SigLIP-so400m", _layer(16, 16, 72), (partial(_encode, 256), partial(_encode, 729))),
    ("Whisper-base", _layer(8, 8, 64), _TRANSCRIBE),
    ("DeepSeek-V2-Lite", _layer(16, 1, 576, latent_size=512), (_decode, _decode, _speculate)),
    ("Llama-3.2-1B", _layer(32, 8, 64), _GENERATE),
    ("Qwen2.5-0.5B", _layer(14, 2, 64), _GENERATE),
    ("Gemma-3-1B", _layer(4, 1, 256, window=512), _GENERATE),
    ("Phi-4-mini", _layer(24, 8, 128), _GENERATE),
    ("MiniLM-L6", _layer(12, 12, 32), (_encode_texts,)),
    ("SigLIP-base", _layer(12, 12, 64), (partial(_encode, 196), partial(_encode, 576))),
    ("Whisper-large", _layer(20, 20, 64), _TRANSCRIBE),
    ("DeepSeek-V2-Lite", _layer(16, 16, 192, latent_size=128), (_prefill,)),  # a prompt's latents are expanded
    ("Llama-2-7B", _layer(32, 32, 128), _GENERATE),
    ("Qwen3-14B", _layer(40, 8, 128), _GENERATE),
    ("Gemma-2B", _layer(8, 1, 256), _GENERATE),
    ("Phi-2", _layer(32, 32, 80), _GENERATE),
    ("Llama-3.1-70B", _layer(64, 8, 128), _GENERATE),
    ("Qwen2.5-1.5B", _layer(12, 2, 128), _GENERATE),
    ("Qwen3-0.6B", _layer(16, 8, 128), _GENERATE),
    ("DeepSeek-V3", _layer(128, 1, 576, latent_size=512), (_decode,)),
)
CASES = len(_MODELS)


def names(count: int) -> list[str]:
    return [f"S{number}" for number in range(1, count + 1)]


def is_case(name: str) -> bool:
    return bool(re.fullmatch("S[1-9][0-9]*", name))


def case(name: str, seed: int) -> Case:
    """It depends on nothing else, so it can be run alone."""
    index, draw = int(name[1:]) - 1, Random(f"{seed} {name}")
    lap, place = divmod(index, len(_MODELS))
    model, layer, phases = _MODELS[place]
    turn = index + lap + seed  # dtypes and page sizes take turns, so that a short sweep has them all
    layer = replace(layer, dtype=_DTYPES[turn % len(_DTYPES)], page_size=_PAGE_SIZES[turn % len(_PAGE_SIZES)])
    while True:
        work = draw.choice(phases)(draw, layer)
        if _SECONDS[0] <= work.flops / _NOMINAL_FLOPS + work.streamed_bytes / _NOMINAL_BYTES <= _SECONDS[1]:
            return Case(model, work)
