"""Calls of `flash_attn`, described in a few numbers and filled from a seed."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

import torch

from tests.support import quantisation

PAGED = ("PA_BBND", "PA_BNBD", "PA_NZ")
LAYOUTS = [(q, kv) for q in ("BSND", "BNSD", "TND") for kv in (q, *PAGED)]
EXTRAS = ("sinks", "alibi_slopes", "attn_bias", "attn_mask", "key_ranges")

_SPREADS = {"int8": 74, "int4": 4.6, "fp8": 64}  # standard deviations


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


@dataclass(frozen=True)
class Case:
    q_lengths: tuple[int, ...]
    kv_lengths: tuple[int, ...]
    kv_heads: int = 2
    group: int = 2
    head_size: int = 32
    value_size: int | None = None
    dtype: torch.dtype = torch.float32
    layout_q: str = "BSND"
    layout_kv: str | None = None
    page_size: int = 16
    spare: int = 0
    """Unused tokens after every sequence, or unused pages."""
    padding: float = math.nan
    """What all unused storage holds. Integers hold their largest value in place of any but 0."""
    index_dtype: torch.dtype = torch.int32
    extras: tuple[str, ...] = ()
    """Optional tensors to make up, of `EXTRAS`. The seed picks their dtypes and the axes that they broadcast along."""
    scheme: quantisation.Scheme | None = None
    """If q is quantised too, `dtype` is that of the result."""
    rope_size: int = 0
    topk: int | None = None
    """If given, each query has a list of so many entries, or with `lists_by_head` one for each KV head."""
    lists_by_head: bool = False
    repeats: bool = True
    options: dict = field(default_factory=dict)
    seed: int = 0

    def but(self, **changes):
        return replace(self, **changes)

    def call(self, **changes):
        """The keyword arguments."""
        return _Builder(self.but(**changes)).call()


class _Builder:
    def __init__(self, case):
        self.case, self.generator = case, torch.Generator().manual_seed(case.seed)
        self.batch, self.heads = len(case.q_lengths), case.kv_heads * case.group
        self.rows, self.keys = max(case.q_lengths) + case.spare, max(case.kv_lengths) + case.spare

    def call(self):
        case = self.case
        scheme, value_size = case.scheme, case.value_size or case.head_size
        stored = scheme and scheme.stored
        q_stored = stored if scheme and scheme.q_mode is not None else None
        queries = {"q": [self.tokens(q_stored, n, self.heads, case.head_size) for n in case.q_lengths]}
        keys = {
            name: [self.tokens(stored, n, case.kv_heads, size) for n in case.kv_lengths]
            for name, size in (("k", case.head_size), ("v", value_size))
        }
        if case.rope_size:
            queries["q_rope"] = [self.tokens(None, n, self.heads, case.rope_size) for n in case.q_lengths]
            keys["k_rope"] = [self.tokens(None, n, case.kv_heads, case.rope_size) for n in case.kv_lengths]
        layout_kv = case.layout_kv or case.layout_q
        call = {"layout_q": case.layout_q, "layout_kv": layout_kv} | self.unpaged(case.layout_q, "q", **queries)
        call |= self.paged(layout_kv, **keys) if layout_kv in PAGED else self.unpaged(layout_kv, "kv", **keys)
        if scheme:
            call |= self.scales("k", scheme.k_mode, case.head_size) | self.scales("v", scheme.v_mode, value_size)
        if q_stored:
            call |= self.query_scales(scheme.q_mode)
        if case.topk is not None:
            lists = list(map(self.key_lists, case.q_lengths, case.kv_lengths))
            call |= self.unpaged(case.layout_q, "q", key_indices=lists)
        return call | {name: getattr(self, name)() for name in case.extras} | case.options

    def key_lists(self, queries, keys):
        """Half of the lists end early, some at once, and what follows the end is no valid index."""
        topk, shape = self.case.topk, (queries, self.case.kv_heads if self.case.lists_by_head else 1)
        ends = self.integers(-topk // 8, 2 * topk + 1, *shape, 1).clamp(min=0) * (keys > 0)
        lists, entry = self.integers(0, max(keys, 1), *shape, topk), torch.arange(topk)
        if not self.case.repeats:
            lists, ends = self.normal(*shape, keys).argsort(-1)[..., :topk], ends.clamp(max=keys)
            lists = torch.nn.functional.pad(lists, (0, topk - lists.shape[-1]))
        return lists.masked_fill(entry == ends, -1).masked_fill(entry > ends, 999_999).to(self.case.index_dtype)

    def tokens(self, stored, *shape):
        if stored is None:
            return self.normal(*shape).to(self.case.dtype)
        if stored == "fp8":
            return (self.normal(*shape) * _SPREADS[stored]).clamp(-448, 448).to(quantisation.DTYPES[stored])
        if stored == "int8":
            return self.integers(-128, 128, *shape).to(torch.int8)
        return quantisation.packed(self.integers(0, 16, *shape), quantisation.DTYPES[stored])

    def scale(self, *shape):
        """Takes quantised values to about 1. It differs enough from its neighbours for the wrong one to show."""
        return 2 ** (self.normal(*shape) / 2).clamp(-1, 1) / _SPREADS[self.case.scheme.stored]

    def offset(self, *shape):
        return self.normal(*shape) * _SPREADS[self.case.scheme.stored] / 2

    def scales(self, side, mode, channels):
        scheme, heads, lengths = self.case.scheme, self.case.kv_heads, self.case.kv_lengths
        dtype, leading = self.pick(self.case.dtype, torch.float32), self.pick((), (None,))
        per_channel = self.pick((heads, channels), (heads * channels,), (1, heads, 1, channels), (1, heads * channels))

        def made(draw):
            if mode in (0, 2):
                return draw(*(heads,) if mode == 2 else (1,) if scheme.per_tensor else per_channel).to(dtype)
            if mode == 6:
                return self.by_position(partial(self.exponents, heads, channels // 32), lengths, self.keys)[None]
            if mode == 7:
                return self.by_block(heads, lengths, self.keys, 256)
            if mode in (4, 5):
                per_head = self.in_pages([draw(n, heads) for n in lengths]).transpose(1, 2)
            else:
                per_head = self.by_position(lambda n: draw(n, heads), lengths, self.keys)
            return (per_head if mode in (3, 5) else per_head[:, 0][leading if mode == 1 else ()]).contiguous()

        offset = {f"{side}_offset": made(self.offset)} if scheme.offsets else {}
        return {f"{side}_quant_mode": mode, f"{side}_scale": made(self.scale), **offset}

    def query_scales(self, mode):
        lengths = self.case.q_lengths
        if mode == 3:
            scale = self.unpaged(self.case.layout_q, "q", scale=[self.scale(n, self.heads) for n in lengths])["scale"]
        else:
            scale = self.by_block(self.heads, lengths, self.rows, 128) if mode == 7 else self.scale(1)
        return {"q_quant_mode": mode, "q_scale": scale, "out_dtype": self.case.dtype}

    def exponents(self, heads, groups, length):
        return self.integers(124, 127, length, heads, groups).to(torch.uint8)

    def by_position(self, draw, lengths, capacity):
        """(sequences, heads, tokens, ...)"""
        return torch.stack([self.padded(draw(n), capacity) for n in lengths]).transpose(1, 2).contiguous()

    def by_block(self, heads, lengths, capacity, size):
        blocks = [math.ceil(n / size) for n in lengths]
        return self.by_position(lambda n: self.scale(n, heads, 1), blocks, math.ceil(capacity / size))

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def pick(self, *choices):
        return choices[self.integers(0, len(choices))]

    def index(self, values):
        return torch.tensor(values, dtype=self.case.index_dtype)

    def padded(self, tokens, capacity):
        value = self.case.padding
        if value and not tokens.is_floating_point():
            value = torch.iinfo(tokens.dtype).max
        return torch.cat([tokens, torch.full((capacity - len(tokens), *tokens.shape[1:]), value).to(tokens.dtype)])

    def unpaged(self, layout, side, **tensors):
        lengths = getattr(self.case, f"{side}_lengths")
        capacities = [(n if layout == "TND" else max(lengths)) + self.case.spare for n in lengths]
        call = {}
        for name, sequences in tensors.items():
            stored = (torch.cat if layout == "TND" else torch.stack)(list(map(self.padded, sequences, capacities)))
            call[name] = stored.transpose(1, 2).contiguous() if layout == "BNSD" else stored
        if layout == "TND":
            call[f"cu_seqlens_{side}"] = self.index([0, *accumulate(capacities)])
        if list(lengths) != capacities:
            call[f"seqused_{side}"] = self.index(lengths)
        return call

    def paged(self, layout, **tensors):
        size, spare = self.case.page_size, self.case.spare
        counts = [math.ceil(n / size) for n in self.case.kv_lengths]
        self.places = places = torch.randperm(sum(counts) + spare, generator=self.generator)
        table = self.index([[self.pick(-1, 999_999)] * (max(counts) + spare) for _ in counts])
        for row, pages in zip(table, places[: sum(counts)].split(counts), strict=True):
            row[: len(pages)] = pages
        call = {"block_table": table, "seqused_kv": self.index(self.case.kv_lengths)}
        for name, sequences in tensors.items():
            cache = self.in_pages(sequences)
            if layout != "PA_BBND":
                cache = cache.transpose(1, 2)
            if layout == "PA_NZ":
                group = 32 if cache.itemsize == 1 else 16
                cache = cache.unflatten(3, (cache.shape[3] // group, group)).transpose(2, 3)
            call[name] = cache.contiguous()
        return call

    def in_pages(self, sequences):
        """(pages, slots, ...), in the places that `paged` chose."""
        size, pages = self.case.page_size, len(self.places)
        tokens = torch.cat([self.padded(x, math.ceil(len(x) / size) * size) for x in sequences])
        in_order = self.padded(tokens, pages * size).unflatten(0, (pages, size))
        return in_order.view(torch.uint8)[self.places.argsort()].view(in_order.dtype)  # PyTorch 2.6 cannot index float8

    def per_pair(self):
        return self.pick(self.batch, 1), self.pick(self.heads, 1), self.pick(self.rows, self.rows, 1), self.keys

    def sinks(self):
        """About as large as the log of a row's sum, or they would hardly show in the result."""
        return self.normal(self.heads) + math.log(self.keys + 1)

    def alibi_slopes(self):
        return 2.0 ** (self.normal(*self.pick((self.heads,), (self.batch, self.heads))) - 5)

    def attn_bias(self):
        bias = self.normal(*self.per_pair())
        dtype = self.pick(self.case.dtype, torch.float16, torch.bfloat16, torch.float32, torch.float64)
        return bias.masked_fill(bias < -1.5, -math.inf).to(dtype)

    def attn_mask(self):
        batch, heads, *pairs = self.per_pair()
        shape = self.pick(pairs, (batch, *pairs), (batch, heads, *pairs))
        mask = self.integers(0, 256, *shape) * (self.normal(*shape) > self.pick(-1, 0.5))
        return mask.to(self.pick(torch.bool, torch.int8, torch.uint8))

    def key_ranges(self):
        """Some are empty or reversed, and some pass either end of the keys."""
        shape = self.pick(self.batch, 1), self.pick(self.rows, self.rows, 1)
        first = self.integers(-3, self.keys // 2 + 1, *shape)
        return torch.stack([first, first + self.integers(-2, self.keys + 3, *shape)], -1).to(self.case.index_dtype)


FEW_ROWS = Case(q_lengths=(2, 1, 3, 2), kv_lengths=(131, 19, 70, 64), kv_heads=3)
MANY_ROWS = Case(q_lengths=(141, 37), kv_lengths=(163, 19))
"""The CPU backend has a kernel for each, decode and prefill, and chooses by the query rows per KV head."""
FEW_ROWS_SPLIT = Case(q_lengths=(2,), kv_lengths=(9001,), kv_heads=1, group=4, head_size=64)
MANY_ROWS_SPLIT = Case(q_lengths=(7,), kv_lengths=(5001,), kv_heads=1, group=5, head_size=64)
"""So few rows and so many keys that threads share the keys."""


def probe(queries, keys, group, dtype=torch.float32):
    """q is 0 and v[j] is j, so a row's result is the mean index of the keys that it sees."""
    v = torch.arange(keys, dtype=dtype)[None, :, None, None].repeat(1, 1, 1, 16)
    return {"q": torch.zeros(1, queries, group, 16, dtype=dtype), "k": torch.randn_like(v), "v": v}
