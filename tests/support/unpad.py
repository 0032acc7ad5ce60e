"""Random calls of `unpad_flash_attention`. Memory that a call must not use holds NaN."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

import attnkit
from tests.support import unpad_formula
from tests.support.accuracy import assert_accurate
from tests.support.process import threads
from tests.support.unpad_formula import DECODERS, LATENT, ONE_QUERY

_PADDED = ("padded", "layers", "list")
STORAGES = {
    "nd": _PADDED,
    "dynamic_batch": _PADDED,
    "encoder": ("ragged",),
    "alibi": _PADDED,
    "decoder": _PADDED,
    "dynamic_batch_decoder": _PADDED,
    "relay": ("list",),
    "fp32": ("ragged", "layers", "list"),
    "mla": ("ragged", *_PADDED),
    "mla_high_precision": ("ragged", *_PADDED),
    "prefix_cache": ("paged",),
    "razor_fusion": ("ragged",),
}
_PAGE_SIZE = 24


@dataclass(frozen=True)
class Batch:
    type: str
    queries: tuple
    keys: tuple
    """For each sequence, or for each of its KV heads."""
    group: int = 2
    kv_heads: int = 2
    size: int = 24
    value_size: int = 16
    dtype: torch.dtype = torch.float32
    cache_dtype: torch.dtype | None = None
    storage: str | None = None
    bnsd: bool = False
    flat: bool = False
    """Heads and channels in one axis, where there is a choice."""
    prefixes: tuple = ()
    chosen: tuple = ()

    @property
    def heads(self):
        return self.group * self.kv_heads

    def call(self, **changes):
        return replace(self, **changes)._call()

    def _call(self):
        call = {"type": self.type, "q": self._q(), "q_seq_len": list(self.queries), "kv_seq_len": list(self.keys)}
        call |= {"head_size": self.heads, "kv_head": self.kv_heads, "data_shape_type": "bnsd" if self.bnsd else "bsnd"}
        call |= {"compress_head": len(self.keys) > len(self.queries)} | self._stored("k", self.size)
        if self.prefixes:
            call |= {"kv_share_map": list(self.chosen), "kv_share_len": list(self.prefixes)}
        return call | ({"head_dim_v": self.value_size} if self.type in LATENT else self._stored("v", self.value_size))

    def _q(self):
        rows = [_random((length, self.heads, self.size), self.dtype) for length in self.queries]
        if self.bnsd and self.type not in DECODERS:
            return torch.stack([_padded(x, max(self.queries) + 2) for x in rows]).transpose(1, 2).contiguous()
        return torch.cat(rows).flatten(1) if self.flat else torch.cat(rows)

    def _stored(self, side, size):
        storage, dtype = self.storage or STORAGES[self.type][0], self.cache_dtype or self.dtype
        lengths = torch.tensor(self.keys).view(len(self.queries), -1).expand(-1, self.kv_heads)
        shared = [self.prefixes[u] if u >= 0 else 0 for u in self.chosen] or [0] * len(self.queries)

        def entry(per_head, spare):
            tokens = torch.stack([_padded(_random((n, size), dtype), max(per_head) + spare) for n in per_head], dim=1)
            return tokens.transpose(0, 1).contiguous() if self.bnsd else tokens.flatten(1) if self.flat else tokens

        own = (lengths - torch.tensor(shared)[:, None]).tolist()
        if storage == "list":
            prefixes = [entry([length] * self.kv_heads, 2) for length in self.prefixes]
            listed = [entry(per_head, b % 3) for b, per_head in enumerate(own)]
            return {f"{side}_tensor_list": listed, f"{side}_share_tensor_list": prefixes or None}
        if storage == "ragged" and not self.bnsd:
            return {side: torch.cat([entry(per_head, 0) for per_head in own])}
        capacity = (max(self.keys) // _PAGE_SIZE + 1) * _PAGE_SIZE
        cache = torch.stack([entry(per_head, capacity - max(per_head)) for per_head in own])
        if storage == "paged":
            pages = cache.unflatten(1, (-1, _PAGE_SIZE)).flatten(0, 1).flip(0)
            table = torch.arange(len(pages) - 1, -1, -1, dtype=torch.int32).view(len(own), -1)
            unused = torch.arange(table.shape[1]) * _PAGE_SIZE >= lengths.amax(1, keepdim=True)
            return {side: pages, "block_table": table.masked_fill(unused, -1)}
        if storage == "layers":
            layers = _padded(cache[None] if self.bnsd else cache.flatten(2)[None], 3).roll(1, 0)
            return {side: layers, "layer_id": 1}
        if self.type in LATENT and not self.bnsd:
            return {side: cache.flatten(2).unflatten(2, (self.kv_heads, size))}
        return {side: cache if self.bnsd else cache.flatten(2)}

    def mask(self, form, dtype=torch.float32):
        """The arguments of a mask type that is read, or of an ALiBi form."""
        batch, keys = len(self.queries), max(self.keys) + 3
        rows = keys if self.type == "prefix_cache" else max(self.queries) + 1
        if form == "alibi_compress_128":
            table = torch.randn(self.heads, keys + 128).to(dtype)
            distance = torch.arange(keys)[:, None] - torch.arange(128)
            return {"mask_type": form, "mask": table[:, distance].masked_fill(distance < 0, math.nan)}
        if form.startswith("alibi_compress"):
            return {"mask_type": form, "alibi_coeff": torch.rand(self.heads) / (4 if "align" in form else -4)}
        shapes = {"norm": (batch, rows), "alibi": (batch, self.heads, rows), "look_ahead": (sum(self.queries) + 1,)}
        values = torch.randn(*shapes[form], keys + (keys == 128))
        values = values.masked_fill(values.abs() < 0.8, 0).masked_fill(values < -1.5, -math.inf)
        return {"mask_type": form, "mask": values.to(dtype)}

    def logn(self, scale_type="logn_fp32"):
        count = len(self.queries) if self.type in ONE_QUERY else max(*self.keys, *self.queries, 1)
        factors = torch.rand(count) + 0.5
        return {"scale_type": scale_type, "logn": factors.to(self.dtype) if scale_type == "logn" else factors}

    def dequant_fusion(self, offsets=("qk", "pv")):
        arguments = {"quant_type": "dequant_fusion"}
        for product, size in (("qk", self.size), ("pv", self.value_size)):
            arguments[f"{product}_descale"] = (torch.rand(self.kv_heads * size) + 0.5) / 64
            if product in offsets:
                arguments[f"{product}_offset"] = torch.randint(-20, 20, (self.kv_heads * size,), dtype=torch.int32)
        return arguments

    def int8(self, mode, p_scale=1 / 127):
        """Scores spread by about 2."""
        varied = torch.linspace(1, 1.5, self.heads)
        scales = {"qk_descale": varied / 3000, "pv_descale": varied.flip(0) / 64}
        return {"quant_type": mode, **scales} | ({"p_scale": varied * p_scale} if mode == "qkv_offline" else {})


def _random(shape, dtype):
    return torch.randint(-128, 128, shape, dtype=dtype) if dtype == torch.int8 else torch.randn(shape).to(dtype)


def _padded(tokens, length):
    unused = math.nan if tokens.is_floating_point() else 127
    return torch.cat([tokens, tokens.new_full((length - len(tokens), *tokens.shape[1:]), unused)])


def batch_of(kind, many_rows=True, **changes):
    """A small ragged batch that the type accepts, for one kernel or the other."""
    if kind in ONE_QUERY:
        shared = {"prefixes": (19, 0, 35), "chosen": (2, -1, 2)} if kind == "relay" else {}
        return replace(Batch(kind, (1, 1, 1), (70, 9, 35), group=24 if many_rows else 2, **shared), **changes)
    return replace(Batch(kind, (37, 0, 21) if many_rows else (2, 0, 1), (70, 9, 21)), **changes)


def razor_call(frame, frames, text, reaches, batch=1, **changes):
    """`frames`, `text` and `reaches` are pairs."""
    queries, keys = ((count * frame + extra,) * batch for count, extra in zip(frames, text, strict=True))
    names = ("razor_len", "tile_q", "tile_kv", "text_q_len", "text_kv_len", "pre_tokens", "next_tokens")
    sizes = dict(zip(names, (frame, *frames, *text, *reaches), strict=True))
    return Batch("razor_fusion", queries, keys).call(**changes) | sizes | {"q_seq_len": None, "kv_seq_len": None}


def starts(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def check_unpad(call):
    """Runs a call with a floating-point q, holds it to the error rule, and returns the result."""
    dtype = call["q"].dtype
    with threads(1):
        exact, plain = (unpad_formula.unpad_flash_attention(precision, **call) for precision in (torch.float64, dtype))
    out = attnkit.unpad_flash_attention(**call)
    assert out.dtype == dtype
    assert_accurate(out, exact, plain)
    return out
