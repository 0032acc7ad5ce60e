"""Requests for plans, and the pairs of a query and a key that they must cover. Nothing here asks the planner."""

import numpy as np


def random_request(random):
    """Arguments of `attnkit.plan`, small enough to list every pair."""

    def length(most):
        return random.choice([0, 1, random.randint(1, 20), random.randint(1, most), random.randint(1, most)])

    def reach():
        return random.choice([None, 0, random.randint(-20, 20), random.randint(-300, 600), 2**32 - 1])

    batch, kv_heads, group = random.randint(1, 4), random.choice([1, 2, 3, 9]), random.choice([1, 2, 3, 7])
    return {
        "q_lens": [length(900 // group) for _ in range(batch)],
        "kv_lens": [length(1200) for _ in range(batch)],
        "num_heads": kv_heads * group,
        "num_kv_heads": kv_heads,
        "head_dim": random.choice([16, 128, 576]),
        "sparse_mode": random.choice([None, 0, 1, 2, 3, 4, 4]),
        "pre_tokens": reach(),
        "next_tokens": reach(),
        "layout_q": random.choice(["BSND", "BNSD", "BSH", "NBSD", "TND", "NTD"]),
    }


def visible(request, sequence):
    """(packed rows, keys) of booleans."""
    queries, keys = request["q_lens"][sequence], request["kv_lens"][sequence]
    mode, group = request.get("sparse_mode"), request["num_heads"] // request["num_kv_heads"]
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries if mode in (3, 4) else 0)
    seen = ahead <= 0 if mode in (2, 3) else np.ones(ahead.shape, bool)
    if mode in (0, 4) and request.get("pre_tokens") is not None:
        seen &= ahead >= -request["pre_tokens"]
    if mode in (0, 4) and request.get("next_tokens") is not None:
        seen &= ahead <= request["next_tokens"]
    by_position = request.get("layout_q", "BSND") in ("BSND", "BSH", "TND")
    return seen.repeat(group, 0) if by_position else np.tile(seen, (group, 1))


def check_coverage(plan, request):
    """Each visible pair is in one piece, and no piece passes the lengths or what its rows see."""
    masks = [visible(request, sequence) for sequence in range(len(request["q_lens"]))]
    counts = [np.zeros((request["num_kv_heads"], *mask.shape), np.int8) for mask in masks]
    for piece in plan.pieces():
        mask, rows = masks[piece.sequence], slice(piece.row_start, piece.row_stop)
        assert min(piece) >= 0
        assert piece.worker < plan.workers
        assert piece.row_start < piece.row_stop <= len(mask)
        seen = np.flatnonzero(mask[rows].any(0))
        assert seen[0] <= piece.key_start < piece.key_stop <= seen[-1] + 1, (piece, request)
        counts[piece.sequence][piece.kv_head, rows, piece.key_start : piece.key_stop] += 1
    for mask, count in zip(masks, counts, strict=True):
        assert (count >= mask).all(), request
        assert count.max(initial=0) <= 1, request


def covered_pairs(plan):
    """For each worker."""
    pairs = np.zeros(plan.workers, np.int64)
    for piece in plan.pieces():
        pairs[piece.worker] += (piece.row_stop - piece.row_start) * (piece.key_stop - piece.key_start)
    return pairs
