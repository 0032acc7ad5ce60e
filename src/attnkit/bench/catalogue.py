"""The CPU workloads by name: single ones, pairs that are compared with each other, and the sweep.

The sweep draws attention calls of real models at random, so that shapes are timed that nobody tuned for.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from random import Random
from typing import Any, NamedTuple, get_args

import torch

from attnkit.bench.workloads import Workload, attention
from attnkit.bench.workloads.attention import AttentionWorkload, QuantisedDecode, SdpaCall, SharedPrefix, Unpad
from attnkit.bench.workloads.flex import FlexWorkload, Pattern
from attnkit.bench.workloads.indexer import IndexerWorkload
from attnkit.bench.workloads.key_lists import ListedAttention
from attnkit.bench.workloads.linear import LinearWorkload
from attnkit.bench.workloads.masks import MaskedAttention, MaskedTraining
from attnkit.bench.workloads.mla import MlaLayerWorkload, MlaPreprocessWorkload
from attnkit.bench.workloads.model import MINILM, RANDOM_QWEN, SMOLLM2, ModelWorkload
from attnkit.bench.workloads.norm import NormWorkload
from attnkit.bench.workloads.training import AttentionTraining, NormTraining
from attnkit.ops.quantisation import ScaleMode
from attnkit.samples import FORMATS, dtype_name


def _in_both_dtypes(workloads: dict[str, Any]) -> dict[str, Any]:
    """Return the workloads in float32 under their names, and then in bfloat16 with "-bf16" after those."""
    dtypes = {"": torch.float32, "-bf16": torch.bfloat16}
    return {name + end: replace(work, dtype=dtypes[end]) for end in dtypes for name, work in workloads.items()}


_RAGGED = (37, 1024, 211, 64, 777, 128, 5, 450, 300, 96, 1500, 18, 640, 256, 81, 333)
_D1 = AttentionWorkload((4096,) * 16, 32, 8, 128, decode=True, page_size=128)
_D2 = AttentionWorkload((65536,), 8, 1, 128, decode=True, page_size=128)
_P2 = AttentionWorkload(_RAGGED, 8, 2, 128, causal=True)
_P4 = AttentionWorkload((4096,), 8, 2, 128, causal=True, window=512)
_N1 = NormWorkload(4096, 4096)
_M1 = {f"M1-{tokens}": MlaPreprocessWorkload(tokens) for tokens in (1, 32, 512)}
_TRAINING: dict[str, AttentionTraining | NormTraining] = {
    "T1": AttentionTraining(1, 2048, 9, 3, 64, causal=True),
    "T2": AttentionTraining(2, 1024, 8, 2, 128, causal=True),
    "T3": AttentionTraining(16, 128, 12, 12, 64),
    "T4": AttentionTraining(8, 197, 12, 12, 64),
    "T5": AttentionTraining(12, 64, 4, 4, 32, causal=True),
    "T6": AttentionTraining(256, 49, 3, 3, 32),
    "T7": AttentionTraining(1000, 8, 4, 4, 64, packed=True),
    "T8": AttentionTraining(4, 512, 12, 12, 64, dropout=0.1),
    "T9": AttentionTraining(1, 1024, 12, 12, 64, causal=True, dropout=0.1),
    "T10": NormTraining(4096, 768, centred=True),
    "T11": NormTraining(256, 384, centred=True),
    "T12": NormTraining(2048, 2048, centred=False),
}
_TRAINING = _in_both_dtypes(_TRAINING)


def _linear_layers() -> Iterator[tuple[str, LinearWorkload]]:
    layers = {
        "L1": (LinearWorkload(1, 896, 4864), (1, 8, 256)),
        "L2": (LinearWorkload(1, 4096, 4096), (1, 16, 512)),
        "L3": (LinearWorkload(1, 1536, 576), (1, 2, 200)),
        "L4": (LinearWorkload(1, 768, 3072, transposed=True), (1, 4, 256)),
    }
    for name, (layer, counts) in layers.items():
        narrow = replace(layer, dtype=torch.bfloat16)
        precisions = {"": layer, "-bf16": narrow}
        if name == "L1":
            precisions |= {"-int8": replace(narrow, quantised="int8"), "-int4": replace(narrow, quantised="int4")}
        for suffix, work in precisions.items():
            yield from ((f"{name}-{rows}{suffix}", replace(work, rows=rows)) for rows in counts)


_LINEAR = dict(_linear_layers())


def _real_decode(batch: int, keys: int, heads: int, kv_heads: int, size: int, page_size: int) -> AttentionWorkload:
    return AttentionWorkload((keys,) * batch, heads, kv_heads, size, True, page_size=page_size, every_layout=True)


_DECODE = {
    "D5": _real_decode(2, 2000, 32, 32, 96, 64),
    "D6": _real_decode(16, 1000, 12, 12, 64, 32),
    "D7": _real_decode(4, 3000, 16, 8, 128, 128),
    "D8": _real_decode(1, 12000, 8, 4, 256, 128),
    "D9": _real_decode(8, 7500, 9, 3, 64, 64),
    "D10": _real_decode(6, 3300, 32, 8, 80, 16),
    "D11": _real_decode(8, 12000, 10, 2, 64, 128),
    "D12": _real_decode(5, 2500, 40, 8, 128, 32),
}
_SDPA = {
    "C1": SdpaCall((16,), 12, 12, 64, decode=True, resident=True),
    "C2": SdpaCall((128,), 9, 3, 64, decode=True, resident=True),
    "C3": SdpaCall((500,), 6, 6, 64, decode=True, resident=True),
    "C4": SdpaCall((77,) * 2, 8, 8, 40, new_tokens=(4, 4), resident=True),
    "C5": SdpaCall((16,), 4, 4, 32, causal=True, resident=True),
    "C6": SdpaCall((500,), 8, 8, 64, new_tokens=(16,), resident=True),
}
_SDPA = _in_both_dtypes(_SDPA)
_FLEX = {f"F{n}": FlexWorkload((2048,), 8, 8, 64, pattern=pattern) for n, pattern in enumerate(get_args(Pattern), 1)}
_FLEX["F8"] = FlexWorkload((4096,) * 4, 32, 8, 128, decode=True, pattern="ALiBi")
_FLEX = _in_both_dtypes(_FLEX)

WORKLOADS: dict[str, Workload] = {
    "P1": AttentionWorkload((2048,), 32, 8, 128, causal=True),
    "P2": _P2,
    "P3": AttentionWorkload((512,) * 8, 12, 12, 64),
    "P4": _P4,
    "D1": _D1,
    "D2": _D2,
    "D3a": AttentionWorkload((4096,) * 4, 128, 1, 576, decode=True, page_size=128, latent_size=512),
    "D3b": AttentionWorkload((4096,) * 4, 16, 1, 576, decode=True, page_size=128, latent_size=512),
    "D4": AttentionWorkload((128,), 9, 3, 64, decode=True, page_size=128, resident=True),
    **_DECODE,
    **_SDPA,
    **_FLEX,
    "N1": _N1,
    "N2": replace(_N1, quantised=True),
    "N3": NormWorkload(1, 4096, residual=False, resident=True),
    **_M1,
    **({"M2": MlaLayerWorkload(2000)} if find_spec("transformers") else {}),
    **_TRAINING,
    **_LINEAR,
}

MODELS = {
    "decode-smollm2": ModelWorkload(SMOLLM2, torch.bfloat16, "decode", 64, quantised_too=True),
    "first-token": ModelWorkload(SMOLLM2, torch.bfloat16, "first token", 512),
    "decode-qwen": ModelWorkload(RANDOM_QWEN, torch.bfloat16, "decode", 64, quantised_too=True),
    "minilm": ModelWorkload(MINILM, torch.float32, "encode", 100, texts=32),
    "minilm-query": ModelWorkload(MINILM, torch.float32, "encode", 12),
    "short-prompt": ModelWorkload(SMOLLM2, torch.float32, "first token", 24),
    "decode-batch": ModelWorkload(SMOLLM2, torch.float32, "decode", 24, texts=6),
    "decode-gpt2": ModelWorkload("openai-community/gpt2", torch.float32, "decode", 24),
}

GROUPS = {
    "DECODE": ["D1", *_DECODE],
    "SDPA": list(_SDPA),
    "FLEX": list(_FLEX),
    "SPARSE": ["sparse", *_FLEX],
    "M1": list(_M1),
    "TRAINING": list(_TRAINING),
    "LINEAR": list(_LINEAR),
    **{layer: [name for name in _LINEAR if name.startswith(layer)] for layer in ("L1", "L2", "L3", "L4")},
    "MODELS": list(MODELS),
}
"""Names that stand for several workloads."""

LONG_PREFILL = AttentionWorkload((32768,), 2, 1, 64, causal=True)
"""The workload whose memory is measured."""


class WorkloadPair(NamedTuple):
    """A workload and the baseline that attnkit runs it against, such as an awkward shape and the nearest round one."""

    name: str
    baseline_name: str
    workload: Workload
    baseline: Workload
    baseline_threads: int | None = None
    """The baseline's thread count, if it differs from the workload's."""


def _cliffs(base: AttentionWorkload, kv_heads: int, like_float16: torch.dtype) -> Iterator[WorkloadPair]:
    """Yield awkward variants of a workload, each beside a round shape that differs from it in one thing."""
    for size, baseline in ((72, 64), (80, 64), (96, 128)):
        awkward, rounded = (replace(base, head_size=n) for n in (size, baseline))
        yield WorkloadPair(f"head size {size}", f"head size {baseline}", awkward, rounded)
    for group, baseline in ((1, 2), (3, 4), (7, 8)):
        awkward, rounded = (replace(base, heads=n * kv_heads, kv_heads=kv_heads) for n in (group, baseline))
        yield WorkloadPair(f"group of {group}", f"group of {baseline}", awkward, rounded)
    odd = replace(base, keys=tuple(length + 37 for length in base.keys))
    yield WorkloadPair(f"length {odd.keys[0]}", f"length {base.keys[0]}", odd, base)
    yield WorkloadPair("pages of 16", "pages of 128", replace(base, page_size=16), replace(base, page_size=128))
    awkward, rounded = (replace(base, dtype=dtype) for dtype in (torch.float16, like_float16))
    yield WorkloadPair("float16", dtype_name(like_float16), awkward, rounded)


# float16 is multiplied with float32's instructions, and read at bfloat16's width.
CLIFFS = {
    "prefill": list(_cliffs(AttentionWorkload((1024,) * 2, 8, 2, 128, causal=True), 2, torch.float32)),
    "decode": list(_cliffs(_D1, 8, torch.bfloat16)),
    "norm": [
        WorkloadPair(f"{rows} rows of {width}", "N1", NormWorkload(rows, width), _N1)
        for rows, width in ((262144, 64), (131072, 128), (4096, 4093), (3, 1_000_000))
    ],
}


def _unpad_types() -> Iterator[WorkloadPair]:
    equivalents = {
        "encoder": _P2,
        "decoder": replace(_D1, page_size=None),
        "prefix_cache": AttentionWorkload((2048,) * 2, 8, 2, 128, new_tokens=(512, 512), causal=True, page_size=128),
        "mla": AttentionWorkload((4096,) * 4, 16, 1, 576, decode=True, latent_size=512),
    }
    for kind, work in equivalents.items():
        yield WorkloadPair(kind, "flash_attn", Unpad.like(work, type=kind), work)
    relay = SharedPrefix((4096 + 128,) * 32, 8, 8, 128, decode=True, shared=4096)
    yield WorkloadPair("relay", "copies of the prefix", relay, replace(relay, copied=True))
    razor = attention.Razor((4 * 1400 + 256,), 1, 1, 128, frame=1400, frames=4, reach=256)
    yield WorkloadPair("razor_fusion", "no mask", razor, Unpad(razor.keys, 1, 1, 128))
    window = Unpad.like(_P4, type="encoder")
    yield WorkloadPair("window of 512", "causal", window, replace(window, window=None))
    prefill = AttentionWorkload((2048,), 8, 2, 128, causal=True)
    for name, offline in (("int8, online", False), ("int8, offline", True)):
        quantised = attention.Int8Prefill.like(prefill, offline=offline)
        yield WorkloadPair(name, "bfloat16", quantised, Unpad.like(prefill, type="encoder"))


def _quantised_caches() -> Iterator[WorkloadPair]:
    by_token = [stored for stored in FORMATS if stored.mode is not ScaleMode.CHANNEL]
    for name, work, formats in (("D1", _D1, FORMATS), *((name, _DECODE[name], by_token) for name in ("D5", "D11"))):
        for stored in formats:
            yield WorkloadPair(f"{name}, {stored.name}", "bfloat16", QuantisedDecode.like(work, format=stored), work)


def _rounded_prefills() -> Iterator[WorkloadPair]:
    prefills = {name: WORKLOADS[name] for name in ("P1", "P2", "P3", "P4")}
    for name, work in (prefills | {"SmolLM2": AttentionWorkload((1000,), 9, 3, 64, causal=True)}).items():
        assert isinstance(work, AttentionWorkload)
        yield WorkloadPair(f"{name}, int8", "the default", attention.RoundedPrefill.like(work), work)


def _dense_masks() -> Iterator[WorkloadPair]:
    for dtype in (torch.float32, torch.bfloat16):
        plain, name = AttentionWorkload((3000,), 4, 4, 64, dtype=dtype), dtype_name(dtype)
        for pattern in ("documents", "nothing hidden", "random"):
            yield WorkloadPair(f"{pattern}, {name}", "no mask", MaskedAttention.like(plain, pattern=pattern), plain)
        yield WorkloadPair(f"documents as a bias, {name}", "no mask", MaskedAttention.like(plain, additive=True), plain)
        training = AttentionTraining(1, 3000, 4, 4, 64, dtype=dtype)
        yield WorkloadPair(f"documents, training, {name}", "no mask", MaskedTraining(**vars(training)), training)
    for name, plain in (
        ("encoder", AttentionWorkload((512,) * 8, 12, 12, 64)),
        ("decode", replace(_D1, page_size=None)),
    ):
        yield WorkloadPair(f"half padding, {name}", "no mask", MaskedAttention.like(plain, pattern="padding"), plain)


def _indexers() -> Iterator[WorkloadPair]:
    for phase, queries, keys in (("decode", 1, 65536), ("prefill", 4096, 4096)):
        for heads, dtype in ((64, torch.bfloat16), (4, torch.bfloat16), (4, torch.float32)):
            work, name = IndexerWorkload(queries, keys, heads, dtype=dtype), f"{heads} heads, {dtype_name(dtype)}"
            yield WorkloadPair(f"indexer, {phase}, {name}", "PyTorch", work, replace(work, plain=True))


def _key_lists() -> Iterator[WorkloadPair]:
    def pair(name: str, dense: AttentionWorkload, keys: int) -> WorkloadPair:
        listed = ListedAttention.like(replace(dense, keys=(keys,)), topk=dense.keys[0])
        return WorkloadPair(f"key lists, {name}", "as many keys, dense", listed, replace(dense, resident=True))

    for heads in (128, 16):
        latent = AttentionWorkload((2048,), heads, 1, 576, latent_size=512)
        yield pair(f"decode, {heads} heads", replace(latent, decode=True), 65536)
        yield pair(f"paged decode, {heads} heads", replace(latent, decode=True, page_size=128), 65536)
        yield pair(f"prefill, {heads} heads", replace(latent, new_tokens=(8192 // heads,)), 16384)
    yield pair("prefill, 16 KV heads", AttentionWorkload((2048,), 16, 16, 128, new_tokens=(512,)), 4096)


SPEEDUPS = {
    "caches": list(_quantised_caches()),
    "precision": list(_rounded_prefills()),
    "scaling": [
        WorkloadPair("D2 on all threads", "one thread", _D2, _D2, baseline_threads=1),
        WorkloadPair("D2 with 655360 keys", "65536 keys", replace(_D2, keys=(655360,)), _D2),
    ],
    "sparse": [
        *_dense_masks(),
        *_indexers(),
        *_key_lists(),
    ],
    "unpad": list(_unpad_types()),
}
"""Pairs that are compared by their time per visible key, whatever bytes they read."""


SWEEP = "sweep"
_PAGE_SIZES = (16, 32, 64, 128)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SECONDS = (0.002, 0.05)
"""The range of a case's time on a nominal machine, so that all machines draw the same cases."""
_NOMINAL_FLOPS, _NOMINAL_BYTES = 100e9, 15e9


class SweepCase(NamedTuple):
    model: str
    workload: AttentionWorkload


def sweep_names(count: int) -> list[str]:
    return [f"S{number}" for number in range(1, count + 1)]


def is_sweep_case(name: str) -> bool:
    return bool(re.fullmatch("S[1-9][0-9]*", name))


def sweep_case(name: str, seed: int) -> SweepCase:
    """Draw the case of this name, such as "S7". It depends only on the name and the seed, so it can be run alone."""
    index, draw = int(name[1:]) - 1, Random(f"{seed} {name}")
    lap, place = divmod(index, len(_MODELS))
    model, layer, phases = _MODELS[place]
    turn = index + lap + seed  # dtypes and page sizes take turns, so that a short sweep has them all
    layer = replace(layer, dtype=_DTYPES[turn % len(_DTYPES)], page_size=_PAGE_SIZES[turn % len(_PAGE_SIZES)])
    while True:
        work = draw.choice(phases)(draw, layer)
        if _SECONDS[0] <= work.flops / _NOMINAL_FLOPS + work.streamed_bytes / _NOMINAL_BYTES <= _SECONDS[1]:
            return SweepCase(model, work)


def _between(draw: Random, least: int, most: int) -> int:
    """Draw log-uniformly, so that small numbers are as well covered as large ones."""
    return round(math.exp(draw.uniform(math.log(least), math.log(most))))


def _lengths(draw: Random, most_sequences: int, least: int, most: int) -> tuple[int, ...]:
    """Draw the lengths of a batch's sequences. In one batch of three they are all equal."""
    batch, longest = _between(draw, 1, most_sequences), _between(draw, least, most)
    if draw.random() < 1 / 3:
        return (longest,) * batch
    return tuple(draw.randint(longest // 4, longest) for _ in range(batch))


def _prefill(draw: Random, layer: AttentionWorkload) -> AttentionWorkload:
    return replace(layer, keys=_lengths(draw, 16, 32, 4096), causal=True, page_size=None)


def _decode(draw: Random, layer: AttentionWorkload) -> AttentionWorkload:
    keys = _lengths(draw, 64, 128, 32768)
    return replace(layer, keys=keys, decode=True, causal=bool(layer.window))


def _mixed(draw: Random, layer: AttentionWorkload) -> AttentionWorkload:
    """Draw a server's step: a chunk of one prompt, beside other sequences' next tokens."""
    decode, chunk = _decode(draw, layer), _between(draw, 16, 512)
    keys = (chunk + draw.randint(0, max(decode.keys)), *decode.keys)
    return replace(decode, keys=keys, decode=False, causal=True, new_tokens=(chunk, *decode.queries))


def _speculate(draw: Random, layer: AttentionWorkload) -> AttentionWorkload:
    """Draw a step of speculative decoding, which checks a few drafted tokens of each sequence at once."""
    decode = _decode(draw, layer)
    return replace(decode, decode=False, causal=True, new_tokens=(draw.randint(2, 6),) * decode.batch)


def _encode_texts(draw: Random, layer: AttentionWorkload) -> AttentionWorkload:
    return replace(layer, keys=_lengths(draw, 64, 32, 512), page_size=None)


def _encode(tokens: int, draw: Random, layer: AttentionWorkload) -> AttentionWorkload:
    return replace(layer, keys=(tokens,) * _between(draw, 1, 32), page_size=None)


def _cross(tokens: int, draw: Random, layer: AttentionWorkload) -> AttentionWorkload:
    """Draw cross-attention to an encoder's tokens, from a decoder's next token or from its prompt."""
    encoded = _encode(tokens, draw, layer)
    if draw.random() < 1 / 2:
        return replace(encoded, decode=True)
    return replace(encoded, new_tokens=(_between(draw, 4, 224),) * encoded.batch)


_Phase = Callable[[Random, AttentionWorkload], AttentionWorkload]
_GENERATE = (_prefill, _prefill, _decode, _decode, _mixed, _speculate)
_TRANSCRIBE = (partial(_encode, 1500), partial(_cross, 1500), partial(_cross, 1500))
_layer = partial(AttentionWorkload, ())

# Neighbours differ in family, as a short sweep takes the first few.
_MODELS: tuple[tuple[str, AttentionWorkload, tuple[_Phase, ...]], ...] = (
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
SWEEP_CASES = len(_MODELS)
