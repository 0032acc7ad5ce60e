"""The workloads, by name."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import torch

from attnkit.cli.bench.attention import Attention
from attnkit.cli.bench.mla import MlaPreprocess
from attnkit.cli.bench.mla_layer import MlaLayer
from attnkit.cli.bench.norm import Norm
from attnkit.cli.bench.quantised import QuantisedDecode
from attnkit.cli.bench.unpad import Int8Prefill, Razor, SharedPrefix, Unpad
from attnkit.cli.bench.workload import Workload
from attnkit.cli.quantised import FORMATS

_RAGGED = (37, 1024, 211, 64, 777, 128, 5, 450, 300, 96, 1500, 18, 640, 256, 81, 333)
_D1 = Attention((4096,) * 16, 32, 8, 128, decode=True, page_size=128)
_D2 = Attention((65536,), 8, 1, 128, decode=True, page_size=128)
_P2 = Attention(_RAGGED, 8, 2, 128, causal=True)
_P4 = Attention((4096,), 8, 2, 128, causal=True, window=512)
_N1 = Norm(4096, 4096)
_M1 = {f"M1-{tokens}": MlaPreprocess(tokens) for tokens in (1, 32, 512)}

WORKLOADS: dict[str, Workload] = {
    "P1": Attention((2048,), 32, 8, 128, causal=True),
    "P2": _P2,
    "P3": Attention((512,) * 8, 12, 12, 64),
    "P4": _P4,
    "D1": _D1,
    "D2": _D2,
    "D3a": Attention((4096,) * 4, 128, 1, 576, decode=True, page_size=128, latent_size=512),
    "D3b": Attention((4096,) * 4, 16, 1, 576, decode=True, page_size=128, latent_size=512),
    "D4": Attention((128,), 9, 3, 64, decode=True, page_size=128, resident=True),
    "N1": _N1,
    "N2": replace(_N1, quantised=True),
    "N3": Norm(1, 4096, residual=False, resident=True),
    **_M1,
    **({"M2": MlaLayer(2000)} if find_spec("transformers") else {}),
}

GROUPS = {"M1": list(_M1)}
"""Names that stand for several workloads."""

LONG_PREFILL = Attention((32768,), 2, 1, 64, causal=True)
"""Whose memory is measured."""


class Cliff(NamedTuple):
    """An awkward shape, and the round one nearest to it; or any workload, and the one to hold it against."""

    name: str
    nearest_name: str
    workload: Workload
    nearest: Workload
    nearest_threads: int | None = None
    """If not as many as everything else has."""


def _cliffs(base: Attention, kv_heads: int, like_float16: torch.dtype) -> Iterator[Cliff]:
    for size, nearest in ((72, 64), (80, 64), (96, 128)):
        awkward, rounded = (replace(base, head_size=n) for n in (size, nearest))
        yield Cliff(f"head size {size}", f"head size {nearest}", awkward, rounded)
    for group, nearest in ((1, 2), (3, 4), (7, 8)):
        awkward, rounded = (replace(base, heads=n * kv_heads, kv_heads=kv_heads) for n in (group, nearest))
        yield Cliff(f"group of {group}", f"group of {nearest}", awkward, rounded)
    odd = replace(base, keys=tuple(length + 37 for length in base.keys))
    yield Cliff(f"length {odd.keys[0]}", f"length {base.keys[0]}", odd, base)
    yield Cliff("pages of 16", "pages of 128", replace(base, page_size=16), replace(base, page_size=128))
    awkward, rounded = (replace(base, dtype=dtype) for dtype in (torch.float16, like_float16))
    yield Cliff("float16", str(like_float16).removeprefix("torch."), awkward, rounded)


# float16 is multiplied with float32's instructions, and read at bfloat16's width.
CLIFFS = {
    "prefill": list(_cliffs(Attention((1024,) * 2, 8, 2, 128, causal=True), 2, torch.float32)),
    "decode": list(_cliffs(_D1, 8, torch.bfloat16)),
    "norm": [
        Cliff(f"{rows} rows of {width}", "N1", Norm(rows, width), _N1)
        for rows, width in ((262144, 64), (131072, 128), (4096, 4093), (3, 1_000_000))
    ],
}


def _unpad_types() -> Iterator[Cliff]:
    equivalents = {
        "encoder": _P2,
        "decoder": replace(_D1, page_size=None),
        "prefix_cache": Attention((2048,) * 2, 8, 2, 128, new_tokens=(512, 512), causal=True, page_size=128),
        "mla": Attention((4096,) * 4, 16, 1, 576, decode=True, latent_size=512),
    }
    for kind, work in equivalents.items():
        yield Cliff(kind, "flash_attn", Unpad.like(work, kind), work)
    relay = SharedPrefix((4096 + 128,) * 32, 8, 8, 128, decode=True, shared=4096)
    yield Cliff("relay", "copies of the prefix", relay, replace(relay, copied=True))
    razor = Razor((4 * 1400 + 256,), 1, 1, 128, frame=1400, frames=4, reach=256)
    yield Cliff("razor_fusion", "no mask", razor, Unpad(razor.keys, 1, 1, 128))
    window = Unpad.like(_P4, "encoder")
    yield Cliff("window of 512", "causal", window, replace(window, window=None))
    prefill = Attention((2048,), 8, 2, 128, causal=True)
    for name, offline in (("int8, online", False), ("int8, offline", True)):
        yield Cliff(name, "bfloat16", Int8Prefill(**vars(prefill), offline=offline), Unpad.like(prefill, "encoder"))


SPEEDUPS = {
    "caches": [Cliff(f"D1, {stored.name}", "bfloat16", QuantisedDecode(_D1, stored), _D1) for stored in FORMATS],
    "scaling": [
        Cliff("D2 on all threads", "one thread", _D2, _D2, nearest_threads=1),
        Cliff("D2 with 655360 keys", "65536 keys", replace(_D2, keys=(655360,)), _D2),
    ],
    "unpad": list(_unpad_types()),
}
"""Pairs that are compared by their time per visible key, whatever bytes they read."""
