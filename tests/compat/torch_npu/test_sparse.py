"""The two operators of sparse attention, against formulas that go through each query's list in plain Python."""

import inspect
import math
from itertools import takewhile

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from attnkit.compat import _torch_npu as npu
from attnkit.compat._torch_npu._operator import OPERATORS
from tests.compat.torch_npu import formulas as f
from tests.support.accuracy import assert_identical

QUERIES, KEYS, HEADS, COUNT = (3, 1, 6), (11, 7, 4), 4, 5  # the last sequence has queries that see no key
LAYOUTS = [("BSND", "BSND"), ("TND", "TND"), ("BSND", "PA_BSND"), ("TND", "PA_BSND")]


def stored(batch, layout, padding=0):
    """Packed tokens end with two that belong to no sequence."""
    if layout == "TND":
        return torch.cat([*batch, batch[0].new_full((2, *batch[0].shape[1:]), padding)])
    return f.paged(batch)[0] if layout == "PA_BSND" else pad_sequence(batch, batch_first=True, padding_value=padding)


def sequence_keywords(q, k, layouts, side):
    def lengths(batch, layout):
        return f.lengths_of(batch).cumsum(0).int() if layout == "TND" else f.lengths_of(batch)

    keywords = {"layout_query": layouts[0], "actual_seq_lengths_query": lengths(q, layouts[0])}
    keywords |= {f"layout_{side}": layouts[1], f"actual_seq_lengths_{side}": lengths(k, layouts[1])}
    return keywords | {"block_table": f.paged(k)[1] if layouts[1] == "PA_BSND" else None}


def visible(row, queries, keys, mode):
    return range(keys if mode == 0 else row + keys - queries + 1)


def best_keys(q, k, weights, mode):
    scores = torch.einsum("in,nij->ij", weights.double(), f.scores(q, k).relu())
    indices, values = torch.full((len(q), 1, COUNT), -1, dtype=torch.int32), torch.full((len(q), 1, COUNT), -math.inf)
    for i, row in enumerate(scores.tolist()):
        for place, j in enumerate(sorted(visible(i, len(q), len(k), mode), key=lambda j, row=row: -row[j])[:COUNT]):
            indices[i, 0, place], values[i, 0, place] = j, row[j]
    return indices, values


def attended(q, k, v, blocks, size, mode, sinks):
    """out, row_max and row_sum of one sequence."""
    results = []
    for i, entries in enumerate(blocks[:, 0].tolist()):
        listed = [entry * size + j for entry in takewhile(lambda entry: entry != -1, entries) for j in range(size)]
        if not (keys := [j for j in listed if j in visible(i, len(q), len(k), mode)]):
            results.append((torch.zeros(1, HEADS, v.shape[-1]), torch.zeros(1, HEADS), torch.zeros(1, HEADS)))
            continue
        scores = f.scores(q[i : i + 1], k[keys], 0.3)[:, 0]
        logits = scores if sinks is None else torch.cat([scores, sinks[:, None]], dim=-1)
        row_max = logits.amax(-1)
        row_sum = (logits - row_max[:, None]).exp().sum(-1)
        out = logits.softmax(-1)[:, : len(keys)] @ v[keys, 0].double()
        results.append((out[None], row_max[None], row_sum[None]))
    return [part.double() for part in f.joined(results)]


@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
def test_indexer(layouts, mode):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if mode == 0 else torch.float32
    q, k = f.sequences(QUERIES, HEADS, 16, dtype), f.sequences(KEYS, 1, 16, dtype)
    weights = [torch.randn(length, HEADS).to(dtype) for length in QUERIES]
    tensors = {"query": stored(q, layouts[0]), "key": stored(k, layouts[1]), "weights": stored(weights, layouts[0])}
    options = sequence_keywords(q, k, layouts, "key") | {"sparse_count": COUNT, "sparse_mode": mode}

    indices, values = f.both_ways(npu.npu_lightning_indexer, tensors, **options, return_value=True)
    wanted = list(zip(*(best_keys(*sequence, mode) for sequence in zip(q, k, weights, strict=True)), strict=True))
    assert_identical(indices, stored(wanted[0], layouts[0], -1))
    f.close(values, stored(wanted[1], layouts[0], -math.inf), dtype)
    assert_identical(npu.npu_lightning_indexer(**tensors, **options), (indices, values.new_empty(0)))


@pytest.mark.parametrize(("size", "mode", "has_sinks"), [(1, 3, False), (1, 0, True), (3, 3, True), (2, 0, False)])
@pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
def test_attention(layouts, size, mode, has_sinks):
    """The lists have repeats, entries after a -1, and blocks that are partly or wholly beyond the keys."""
    torch.manual_seed(0)
    q, k = f.sequences(QUERIES, HEADS, 32), f.sequences(KEYS, 1, 32)
    blocks = [torch.randint(-1, keys // size + 2, (n, 1, COUNT)).int() for n, keys in zip(QUERIES, KEYS, strict=True)]
    blocks[0][1, 0, 0], sinks = -1, torch.randn(HEADS) if has_sinks else None
    (query, query_rope), (key, key_rope) = stored(q, layouts[0]).chunk(2, -1), stored(k, layouts[1]).chunk(2, -1)
    tensors = {"query": query, "key": key, "value": key, "sparse_indices": stored(blocks, layouts[0])}
    options = sequence_keywords(q, k, layouts, "kv") | {"query_rope": query_rope, "key_rope": key_rope}
    options |= {"sparse_block_size": size, "sparse_mode": mode, "attention_mode": 2, "sinks": sinks, "scale_value": 0.3}

    out, row_max, row_sum = f.both_ways(npu.npu_sparse_flash_attention, tensors, **options, return_softmax_lse=True)
    each = (attended(a, b, b[..., :16], c, size, mode, sinks) for a, b, c in zip(q, k, blocks, strict=True))
    wanted = [stored(part, layouts[0]) for part in zip(*each, strict=True)]
    f.close(out, wanted[0])
    f.close(row_max, wanted[1].unsqueeze(-3))
    f.close(row_sum, wanted[2].unsqueeze(-3))
    alone, *absent = npu.npu_sparse_flash_attention(**tensors, **options)
    f.close(alone, wanted[0])
    assert_identical(absent, [torch.empty(0)] * 2)


def test_the_indexers_lists_give_attention_and_its_gradients_without_lengths():
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, n, heads, 16, requires_grad=True) for n, heads in ((3, HEADS), (9, 1), (9, 1)))
    indices, _ = npu.npu_lightning_indexer(q, k, torch.randn(1, 3, HEADS), sparse_count=COUNT)
    out = npu.npu_sparse_flash_attention(q, k, v, indices, 0.3)[0]
    wanted = attended(q[0], k[0], v[0], indices[0], 1, 3, None)[0][None]
    f.close(out, wanted)
    for ours, theirs in zip(*(torch.autograd.grad(x.sin().sum(), (q, k, v)) for x in (out, wanted)), strict=True):
        f.close(ours, theirs)


def test_vllm_ascends_attention_takes_the_key_as_the_value_and_has_no_sinks():
    theirs = OPERATORS["_C_ascend", "npu_sparse_flash_attention"]
    q, (k, v), indices = torch.randn(1, 1, HEADS, 16), torch.randn(2, 1, 9, 1, 16), torch.tensor([[[[4, 2]]]]).int()
    assert_identical(theirs(q, k, v, indices, 0.3), npu.npu_sparse_flash_attention(q, k, k, indices, 0.3))
    assert "sinks" not in inspect.signature(theirs).parameters
