"""Calls of `lightning_indexer`, and its results as its manual states them."""

import math

import torch

from tests.support import strategies
from tests.support.formula import _tokens, sides

_OPTIONS = ("mask_mode", "win_left", "win_right")


def call_of(case, topk, exact=True):
    """From a case of attention. If `exact`, every number is a small integer: no sum rounds, and many scores tie."""
    extras = tuple(name for name in case.extras if name == "key_ranges")
    options = {name: case.options[name] for name in _OPTIONS if name in case.options}
    call = case.call(kv_heads=1, group=case.kv_heads * case.group, extras=extras, options=options)
    call["weights"] = torch.randn(call["q"].shape[:-1], generator=torch.Generator().manual_seed(case.seed))
    call["weights"] = call["weights"].to(case.dtype if case.seed % 2 else torch.float32)
    del call["v"]
    return call | {name: call[name].round() for name in ("q", "k", "weights") if exact} | {"topk": topk}


def random_call(random, large):
    shape = random.choice(list(strategies.SHAPES.values())) if large else strategies.tiny
    case = strategies.random_case(random, shape, random.choice([torch.float16, torch.bfloat16, torch.float32]))
    topk = random.choice([1, 2, 16, random.randint(1, max(case.kv_lengths) + 5)])
    return call_of(case, topk) | {"return_scores": random.random() < 0.6}


def all_scores(call, precision=torch.float64):
    """Yield each sequence's scores and which of them are visible, both as (queries, keys)."""
    given = call.get
    queries, keys = sides(given)
    for b in range(len(queries.starts) - 1 if queries.layout == "TND" else len(call["q"])):
        q, weights = (_tokens(x, queries, b).to(precision) for x in (call["q"], call["weights"][..., None]))
        scores = ((q @ _tokens(call["k"], keys, b).to(precision).mT).relu() * weights).sum(0)
        rows, columns = scores.shape
        j, diagonal = torch.arange(columns), torch.arange(rows)[:, None] + columns - rows
        left, right = given("win_left", -1), 0 if given("mask_mode") in (3, "causal") else given("win_right", -1)
        visible = ((j >= diagonal - left) | (left < 0)) & ((j <= diagonal + right) | (right < 0))
        if (ranges := given("key_ranges")) is not None:
            first, end = ranges[b if len(ranges) > 1 else 0, :rows].split(1, -1)
            visible &= (first <= j) & (j < end)
        yield scores, visible


def lightning_indexer(call):
    """`indices`, and `scores` if the call asks for them."""
    q, topk, starts = call["q"], call["topk"], call.get("cu_seqlens_q")
    rows = q.transpose(1, 2).shape[:-2] if call.get("layout_q") == "BNSD" else q.shape[:-2]
    indices, best = torch.full((*rows, 1, topk), -1, dtype=torch.int32), torch.full((*rows, 1, topk), -math.inf)
    for b, (scores, visible) in enumerate(all_scores(call)):
        for i, (row, seen) in enumerate(zip(scores.float(), visible, strict=True)):
            keys = seen.nonzero()[:, 0]
            keys = keys[row[keys].argsort(descending=True, stable=True)[:topk]]
            place = (b, i) if starts is None else int(starts[b]) + i
            indices[place][0, : len(keys)], best[place][0, : len(keys)] = keys, row[keys]
    return (indices, best) if call.get("return_scores") else (indices,)
