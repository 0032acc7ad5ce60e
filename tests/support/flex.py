"""FlexAttention's formula, with the user's functions called on whole tensors, and the usual patterns."""

import math

import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks, or_masks

import attnkit
from tests.support.accuracy import assert_accurate
from tests.support.process import threads


def grid(batch, heads, queries, keys):
    return [
        torch.arange(size).view(-1, *[1] * axis)
        for axis, size in zip((3, 2, 1, 0), (batch, heads, queries, keys), strict=True)
    ]


def block_mask(mask_mod, batch, heads, queries, keys, size=(32, 32)):
    """What `create_block_mask` gives, without its import of Dynamo."""
    seen = mask_mod(*grid(batch, heads, queries, keys)).expand(batch, heads, queries, keys)
    seen = torch.nn.functional.pad(seen, (0, -keys % size[1], 0, -queries % size[0]))
    counts = seen.unflatten(3, (-1, size[1])).unflatten(2, (-1, size[0])).sum((3, 5))
    lists = []
    for kind in ((counts > 0) & (counts < math.prod(size)), counts == math.prod(size)):
        lists += kind.sum(-1).int(), kind.int().argsort(dim=-1, descending=True, stable=True).int()
    return BlockMask((queries, keys), *lists, None, None, None, None, size, mask_mod)


def formula(query, key, value, score_mod=None, block_mask=None, scale=None, precision=torch.float64, **_):
    """`out` and the lse. As in PyTorch, the scores are at least float32."""
    wide, group = torch.promote_types(precision, torch.float32), query.shape[1] // key.shape[1]
    key, value = (x.to(precision).repeat_interleave(group, 1) for x in (key, value))
    scores = (query.to(precision) @ key.mT).to(wide) * (query.shape[-1] ** -0.5 if scale is None else scale)
    positions = grid(*scores.shape)
    if score_mod:
        scores = score_mod(scores, *positions).to(wide).expand(scores.shape)
    if block_mask is not None:
        scores = scores.where(block_mask.mask_mod(*positions), -math.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    return scores.softmax(-1).masked_fill(empty, 0).to(precision) @ value, lse


def tokens(batch=2, heads=4, kv_heads=2, queries=75, keys=150, dtype=torch.float32, size=24, value_size=20):
    shapes = (heads, queries, size), (kv_heads, keys, size), (kv_heads, keys, value_size)
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def check(inputs, make_score_mod=None, learned=(), mask=None):
    """Hold `out`, the lse and the gradients of the inputs and the `learned` tensors to the error rule."""
    weights = (
        torch.randn(*inputs[0].shape[:3], inputs[2].shape[3]).to(inputs[0].dtype),
        torch.randn(inputs[0].shape[:3]),
    )

    def results(function, convert=lambda x: x, **options):
        leaves = [convert(x).detach().requires_grad_() for x in (*inputs, *learned)]
        found = function(*leaves[:3], make_score_mod and make_score_mod(*leaves[3:]), mask, **options)
        return *found, *torch.autograd.grad(found, leaves, weights, materialize_grads=True)

    with threads(1):
        exact, plain = results(formula, torch.Tensor.double), results(formula, precision=inputs[0].dtype)
    actual = results(attnkit.flex_attention, enable_gqa=True, return_lse=True)
    names = "out", "lse", "dq", "dk", "dv", *(f"learned tensor {index}" for index in range(len(learned)))
    for name, *three in zip(names, actual, exact, plain, strict=True):
        assert_accurate(*(x.detach() for x in three), name)
    return actual


# The usual patterns


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def sliding_window(width):
    return and_masks(causal, lambda b, h, q_idx, kv_idx: q_idx - kv_idx < width)


def documents(ids):
    return lambda b, h, q_idx, kv_idx: ids[b, q_idx] == ids[b, kv_idx]


def prefix_lm(lengths):
    return or_masks(lambda b, h, q_idx, kv_idx: kv_idx < lengths[b], causal)


def neighbourhood(side, reach):
    def mask_mod(b, h, q_idx, kv_idx):
        row, column = ((x.clamp(reach, side - 1 - reach)) for x in (q_idx // side, q_idx % side))
        return ((row - kv_idx // side).abs() <= reach) & ((column - kv_idx % side).abs() <= reach)

    return mask_mod


def alibi(slopes):
    return lambda score, b, h, q_idx, kv_idx: score - slopes[h] * (q_idx - kv_idx).abs()


def softcap(cap):
    return lambda score, b, h, q_idx, kv_idx: cap * torch.tanh(score / cap)


def dense_bias(bias):
    return lambda score, b, h, q_idx, kv_idx: score + bias[b, h, q_idx, kv_idx]


def relative_table(table):
    return lambda score, b, h, q_idx, kv_idx: score + table[h, q_idx - kv_idx + table.shape[1] // 2]


def t5_buckets(table, farthest=128):
    def score_mod(score, b, h, q_idx, kv_idx):
        half, distance = len(table) // 2, (kv_idx - q_idx).abs()
        exact = half // 2
        far = exact + (torch.log(distance.float() / exact) / math.log(farthest / exact) * (half - exact)).to(torch.long)
        far = torch.min(far, torch.full_like(far, half - 1))
        return score + table[(kv_idx > q_idx).long() * half + torch.where(distance < exact, distance, far), h]

    return score_mod


def random_call(random, large):
    """For the fuzzer. It keeps to a few programs, as each takes a compile."""
    queries, keys = (300, 400) if large else (random.choice([1, 2, 5, 17, 40]), random.choice([1, 3, 16, 45, 140]))
    batch, kv_heads, dtype = (
        random.randint(1, 3),
        random.randint(1, 2),
        random.choice([torch.float32, torch.bfloat16, torch.float16]),
    )
    heads, sizes = kv_heads * random.choice([1, 3]), random.choices([1, 16, 24, 64], k=2)
    call = dict(
        zip(("query", "key", "value"), tokens(batch, heads, kv_heads, queries, keys, dtype, *sizes), strict=True)
    )
    call["score_mod"] = random.choice([None, alibi(torch.rand(heads) / 8), relative_table(torch.randn(heads, 800))])
    if mask_mod := random.choice(
        [None, sliding_window(random.randint(0, 50)), prefix_lm(torch.randint(keys, (batch,)))]
    ):
        size = random.choices([1, 7, 16, 32, 128], k=2)
        call["block_mask"] = block_mask(mask_mod, batch, random.choice([1, heads]), queries, keys, tuple(size))
    if mask_mod and random.random() < 0.2:
        call |= {name: call[name][:1] for name in ("key", "value")}
    return call | {"enable_gqa": True, "return_lse": random.random() < 0.5, "scale": random.choice([None, 0.1])}
