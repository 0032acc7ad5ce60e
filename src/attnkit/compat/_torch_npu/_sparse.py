"""torch_npu's operators for DeepSeek's sparse attention: one selects each query's keys, and one attends to them."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit.compat._shared import unimplemented, wrong_shape
from attnkit.compat._torch_npu._operator import OPERATORS, can_read, first_rows, operator
from attnkit.compat._torch_npu._translate import BOTTOM_RIGHT, NAMES, Keywords, length_names
from attnkit.ops import checks
from attnkit.ops.checks import check_choice
from attnkit.ops.flash_attn import flash_attn, flash_attn_with_statistics
from attnkit.ops.lightning_indexer import lightning_indexer
from attnkit.problem.attention import END_OF_LIST

BIG = 2**63 - 1

_PAGED = "PA_BSND"
_MASK_MODES = {0: "none", BOTTOM_RIGHT: "causal"}
_OWN_VALUES, _ABSORBED = _ATTENTION_MODES = 0, 2
_INTEGERS = (torch.int32, torch.int64)
_INDEXER_NAMES = NAMES | length_names("actual_seq_lengths_query", "actual_seq_lengths_key")
_INDEXER_NAMES |= {"topk": "sparse_count", "layout_kv": "layout_key"}
_ATTENTION_NAMES = NAMES | length_names("actual_seq_lengths_query", "actual_seq_lengths_kv")
_ATTENTION_NAMES |= {"key_indices": "sparse_indices", "softmax_scale": "scale_value"}


@operator("npu", names=_INDEXER_NAMES)
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = BIG,
    next_tokens: int = BIG,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the positions of each query's best keys, filled up with -1, and their scores if `return_value`."""
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    call = _sequence_keywords(query, key, (layout_query, layout_key), lengths, block_table)
    call.update(mask_mode=_mask_mode(sparse_mode, pre_tokens, next_tokens), topk=sparse_count)
    if not return_value:
        return lightning_indexer(query, key, weights, **call), query.new_empty(0)
    indices, scores = lightning_indexer(query, key, weights, return_scores=True, **call)
    return indices, scores.to(query.dtype)


@operator("npu", names=_ATTENTION_NAMES)
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = BIG,
    next_tokens: int = BIG,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend to the listed blocks of keys, and return `(out, row_max, row_sum)`. In mode 2 the value is the key."""
    if attention_mode not in _ATTENTION_MODES:
        raise unimplemented("attention_mode", attention_mode)
    if attention_mode == _ABSORBED and value.shape != key.shape:
        raise wrong_shape("value", value, f"{tuple(key.shape)} when attention_mode is 2")
    size = checks.integer("sparse_block_size", sparse_block_size, least=1)
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    call = _sequence_keywords(query, key, (layout_query, layout_kv), lengths, block_table)
    call.update(q=query, k=key, v=key if attention_mode == _ABSORBED else value, softmax_scale=scale_value)
    call["mask_mode"] = _mask_mode(sparse_mode, pre_tokens, next_tokens)
    if sparse_indices.dtype not in _INTEGERS or sparse_indices.shape[:-1] != (*query.shape[:-2], 1):
        raise wrong_shape("sparse_indices", sparse_indices, f"integers of {(*query.shape[:-2], 1, 'count')}")

    def attend(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        options: Keywords = {"q_rope": query_rope, "k_rope": key_rope, "sinks": sinks}
        if return_softmax_lse:
            return _with_statistics(call | {"key_indices": keys}, options)
        out = flash_attn(**call, **options, key_indices=keys)
        return out, out.new_empty(0, dtype=torch.float32), out.new_empty(0, dtype=torch.float32)

    if size == 1 and can_read(sparse_indices):
        with suppress(ValueError):  # as for an entry beyond the keys, which is rare. Any other error comes again
            return attend(sparse_indices)
    return attend(_keys_of_blocks(sparse_indices, size, _key_counts(call)))


def _attention_of_vllm_ascend(*arguments: Any, attention_mode: int = _ABSORBED, **keywords: Any) -> Any:
    return npu_sparse_flash_attention(*arguments, attention_mode=attention_mode, **keywords)


def _signature_of_vllm_ascend() -> inspect.Signature:
    signature = inspect.signature(npu_sparse_flash_attention)
    parameters = {name: parameter for name, parameter in signature.parameters.items() if name != "sinks"}
    parameters["attention_mode"] = parameters["attention_mode"].replace(default=_ABSORBED)
    return signature.replace(parameters=list(parameters.values()))


vars(_attention_of_vllm_ascend)["__signature__"] = _signature_of_vllm_ascend()
OPERATORS["_C_ascend", "npu_lightning_indexer"] = npu_lightning_indexer
OPERATORS["_C_ascend", "npu_sparse_flash_attention"] = _attention_of_vllm_ascend


def _mask_mode(sparse_mode: int, pre_tokens: int, next_tokens: int) -> str:
    if sparse_mode not in _MASK_MODES:
        raise unimplemented("sparse_mode", sparse_mode)
    for name, tokens in (("pre_tokens", pre_tokens), ("next_tokens", next_tokens)):
        if tokens != BIG:
            raise unimplemented(name, tokens)
    return _MASK_MODES[sparse_mode]


def _sequence_keywords(
    query: Tensor, key: Tensor, layouts: tuple[str, str], lengths: tuple[Tensor | None, ...], table: Tensor | None
) -> Keywords:
    """Return the keywords for layouts, lengths and pages. In each pair, the queries' entry comes before the keys'."""
    check_choice("layout_query", layouts[0], ("BSND", "TND"))
    check_choice("layout_kv", layouts[1], (layouts[0], _PAGED))
    if query.dim() != len(layouts[0]):
        raise wrong_shape("query", query, f"({', '.join(layouts[0])})")
    if key.dim() != len(axes := layouts[1].removeprefix("PA_")) or key.shape[-2] != 1:
        raise wrong_shape("key", key, f"({', '.join(axes)}) with 1 head")
    if (table is not None) != (layouts[1] == _PAGED):
        raise ValueError(f"block_table must be given just if layout_kv is {_PAGED!r}, and that is {layouts[1]!r}")

    call: Keywords = {"layout_q": layouts[0], "layout_kv": layouts[1] if table is None else "PA_BBND"}
    batch = None if layouts[0] == "TND" else query.shape[0]
    for side, tokens, layout, given in zip(("q", "kv"), (query, key), layouts, lengths, strict=True):
        if given is None:
            if layout != "BSND":
                raise ValueError(f"seqused_{side} is None, but is required for the layout {layout!r}")
            continue
        if given.dtype not in _INTEGERS or given.dim() != 1 or not len(given) or batch not in (None, len(given)):
            raise wrong_shape(f"seqused_{side}", given, f"integers of ({batch or 'B'},)")
        given, batch = given.to(query.device), len(given)
        if layout == "TND":  # the tokens after the last sequence become its padding
            starts = pad(given[:-1], (1, 0))
            call[f"cu_seqlens_{side}"], given = pad(starts, (0, 1), value=tokens.shape[0]), given - starts
        call[f"seqused_{side}"] = given
    return call if table is None or batch is None else call | {"block_table": first_rows(table, batch)}


def _key_counts(call: Keywords) -> Tensor | int:
    """Return how many keys each query's sequence has, to broadcast against the lists."""
    if (counts := call.get("seqused_kv")) is None:
        return call["k"].shape[1]
    if call["layout_q"] != "TND":
        return counts[:, None, None, None]
    tokens = torch.arange(call["q"].shape[0], device=counts.device)
    return counts[torch.searchsorted(call["cu_seqlens_q"][1:-1], tokens, right=True), None, None]


def _keys_of_blocks(blocks: Tensor, size: int, counts: Tensor | int) -> Tensor:
    """List the keys of each block. Those beyond the sequence are cut out, as a -1 in their place would end the list."""
    has_ended = (blocks == END_OF_LIST).cumsum(-1) > 0
    keys = blocks.long()[..., None] * size + torch.arange(size, device=blocks.device)
    keys = keys.where(blocks[..., None] >= 0, blocks[..., None])  # a bad entry stays, for `flash_attn` to refuse
    keys = keys.masked_fill(has_ended[..., None], BIG).flatten(-2)
    is_kept, spare = keys < counts, keys.shape[-1]
    places = (is_kept.cumsum(-1) - 1).where(is_kept, spare)
    return keys.new_full((*keys.shape[:-1], spare + 1), END_OF_LIST).scatter(-1, places, keys)[..., :spare]


def _with_statistics(call: Keywords, options: Keywords) -> tuple[Tensor, Tensor, Tensor]:
    """Return `out`, and `row_max` and `row_sum` as ([B,] 1, S, N), which are 0 for a row without keys."""
    out, statistics = flash_attn_with_statistics(**call, **options)
    if options["sinks"] is None:
        is_empty = statistics[..., 1] == 0
    else:  # a sink hides that, so ask again without it, for one channel of one head
        q, k = torch.zeros_like(call["q"][..., :1, :1]), call["k"][..., :1].detach()
        probe: Keywords = call | {"q": q, "k": k, "v": k}
        is_empty = flash_attn(**probe, return_softmax_lse=True)[1].isinf()
    row_max, row_sum = statistics.masked_fill(is_empty[..., None], 0).transpose(-3, -2).unsqueeze(-4).unbind(-1)
    return out, row_max.contiguous(), row_sum.contiguous()
