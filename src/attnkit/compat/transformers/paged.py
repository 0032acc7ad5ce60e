"""Attention over the paged cache of transformers' continuous batching, where it lies.

A step packs its requests into one row. It names each new token's slot in `write_index`, and each key's in `read_index`,
from which the stock `update` gathers a copy. Here `update` only writes, and leaves `attend` a block table of the slots.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit.compat._shared import warn_once
from attnkit.compat.transformers.attention import PACKED_ATTENTION, precision_of
from attnkit.compat.transformers.families import NAME
from attnkit.compat.transformers.latent import AbsorbsLatents
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.write_kv_cache import write_kv_cache

Pair = tuple[Tensor, Tensor]
"""Keys and values."""

served: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The configurations, by id, whose layers hand `update`'s keywords on to `attend`."""
served_in_place: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Those whose layers also hand on the keys and values untouched, so that nothing needs a copy."""


class _Pages(NamedTuple):
    """A layer's part of the cache. Each of transformers' blocks has one page of it."""

    by_block: Pair
    by_slot: Pair
    """The same, as pages of one token."""


class Step:
    """The lengths of one step, for the layers of one type."""

    def __init__(self, cu_seqlens_q: Tensor, cu_seqlens_kv: Tensor, window: int | None) -> None:
        self.cu_seqlens_q, self.cu_seqlens_kv, self.window = cu_seqlens_q, cu_seqlens_kv, window
        self.queries, self.keys = int(cu_seqlens_q[-1]), int(cu_seqlens_kv[-1])
        self.lengths = cu_seqlens_kv.diff()
        self.longest = int(self.lengths.max())
        self.has_wrapped = self.longest == window
        """Whether a window's ring is full, so that a sequence may start anywhere in a page."""
        self.slots: Tensor | None = None
        self.table: Tensor | None = None

    def locate(self, allocator: Any, read_index: Tensor, write_index: Tensor) -> None:
        """Find the new tokens' slots and the block table, in the units of `_Pages`."""
        if self.window and self.longest > self.window:
            return  # the ring is about to overwrite keys that the first queries see
        page_size, stride = allocator.tokens_per_page, allocator.block_physical_stride
        self.slots = write_index // stride * page_size + write_index % stride
        if self.keys == self.queries:
            return  # every key is new
        if self.window:
            read_index = read_index.masked_scatter(read_index == allocator.sentinel_index, write_index)
        self.read_index = read_index
        columns = torch.arange(0, self.longest, 1 if self.has_wrapped else page_size)
        firsts = read_index[(self.cu_seqlens_kv[:-1, None] + columns).clamp(max=self.keys - 1)]
        self.table = firsts if self.has_wrapped else firsts // stride

    def attend(
        self,
        pages: _Pages | None,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        scores: dict[str, Any],
        options: dict[str, Any],
    ) -> Tensor:
        """Attend from (1, Nq, T, D) to the pages, or else to `key` and `value`. Return (1, T, Nq, Dv)."""
        sinks = scores["s_aux"]
        attention = partial(
            flash_attn,
            layout_q="TND",
            cu_seqlens_q=self.cu_seqlens_q,
            mask_mode="band" if self.window else "causal",
            win_left=self.window - 1 if self.window else -1,
            win_right=0 if self.window else -1,
            softmax_scale=scores["scaling"],
            softcap=scores["softcap"] or 0.0,
            sinks=None if sinks is None else sinks.float(),
            precision=precision_of(module, query, key, value),
        )

        def attend_to_pages(q: Tensor, k: Tensor, v: Tensor, **rotary: Tensor) -> Tensor:
            if rotary:
                rotary["q_rope"] = _packed(rotary["q_rope"], self.queries)
            out = attention(_packed(q, self.queries), k, v, block_table=self.table, seqused_kv=self.lengths, **rotary)
            return _padded(out, query)

        is_latent = isinstance(module, AbsorbsLatents)
        if pages:
            in_place = pages.by_slot if self.has_wrapped else pages.by_block
            if not is_latent:
                return attend_to_pages(query, *in_place)
            if module.absorbs(self.queries, self.keys, int((self.cu_seqlens_q.diff().long() * self.lengths).sum())):
                return module.attend_absorbed(attend_to_pages, query, *in_place)
            key, value = (part[self.read_index].permute(1, 2, 0, 3) for part in pages.by_slot)
        if is_latent:
            key, value = module.expand_now(key, value)
        q, k, v = _packed(query, self.queries), _packed(key, self.keys), _packed(value, self.keys)
        return _padded(attention(q, k, v, cu_seqlens_kv=self.cu_seqlens_kv), query)


def _packed(x: Tensor, tokens: int) -> Tensor:
    """From (1, N, T, D) to TND, without the padding of a compiled step."""
    x = x[0].transpose(0, 1)
    return x if x.shape[0] == tokens else x[:tokens]


def _padded(out: Tensor, query: Tensor) -> Tensor:
    missing = query.shape[2] - out.shape[0]
    return (pad(out, (0, 0, 0, 0, 0, missing)) if missing else out)[None]


class _Reader:
    """What is kept for one cache: its layers' pages, and the current step for each type of layer."""

    def __init__(self) -> None:
        self.pages: dict[int, _Pages | None] = {}
        self.steps: dict[str, Step] = {}


_readers: WeakKeyDictionary[Any, _Reader] = WeakKeyDictionary()


@torch.compiler.disable
def update(
    stock: Callable[..., Pair],
    cache: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    kwargs: dict[str, Any],
) -> Pair:
    """Stand in for `PagedAttentionCache.update`."""
    config = cache.config
    if id(config) not in served or config._attn_implementation != NAME:
        return stock(cache, key_states, value_states, layer_idx, kwargs)
    reader = _readers.get(cache) or _readers.setdefault(cache, _Reader())
    allocator = cache.layer_to_allocator[layer_idx]
    layer_type, pages = allocator.layer_type, reader.pages.get(layer_idx)

    step = reader.steps.get(layer_type)
    if step is None or step.cu_seqlens_q is not kwargs["cu_seq_lens_q"]:  # each step slices it anew
        window = config.sliding_window if layer_type == "sliding_attention" else None
        step = reader.steps[layer_type] = Step(kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"][layer_type], window)
        if pages:
            step.locate(allocator, kwargs["read_index"][allocator.index], kwargs["write_index"][allocator.index])

    if pages and step.slots is not None:
        write_kv_cache(key_states[0].transpose(0, 1), value_states[0].transpose(0, 1), *pages.by_block, step.slots)
        kwargs[PACKED_ATTENTION] = partial(step.attend, None if step.table is None else pages)
        return key_states, value_states

    if step.keys == step.queries:  # a padded step would read back what it has just written
        kwargs["read_index"] = [index[:0] for index in kwargs["read_index"]]
    gathered = stock(cache, key_states, value_states, layer_idx, kwargs)
    if layer_idx not in reader.pages and id(config) in served_in_place:
        reader.pages[layer_idx] = _find_pages(allocator, layer_idx, (key_states, value_states), kwargs)
        if reader.pages[layer_idx] is None:
            warn_once("attnkit attends to a copy of the paged cache, as transformers has changed its layout")
    kwargs[PACKED_ATTENTION] = partial(step.attend, None)
    return gathered


def _find_pages(allocator: Any, layer_idx: int, written: Pair, kwargs: dict[str, Any]) -> _Pages | None:
    """Return the layer's pages, if the first token that the stock `update` has kept is where we would have put it."""
    try:
        page_size, stride = allocator.tokens_per_page, allocator.block_physical_stride
        slots = kwargs["write_index"][allocator.index]
        token = int((slots != allocator.write_trash_index).int().argmax())
        block, offset = divmod(int(slots[token]), stride)
        views = getattr(allocator, "_latent_token_views", None) or allocator._kv_token_views
        # They overlap, and run on through the other layers' pages. Latents have no axis for their one head.
        keys, values = (view.view(len(view), -1, view.shape[-1]) for view in views[layer_idx])
        by_block = keys.unfold(0, page_size, stride).movedim(-1, 1), values.unfold(0, page_size, stride).movedim(-1, 1)
        for part, new in zip(by_block, written, strict=True):
            torch.testing.assert_close(part[block, offset], new[0, :, token], rtol=0, atol=0, equal_nan=True)
        end = (len(by_block[0]) - 1) * stride + page_size  # the same in all layers, which so share a lowered call
        by_slot = keys[:end, None], values[:end, None]
        return _Pages(by_block, by_slot) if hasattr(allocator, "sentinel_index") else None
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None
