"""`npu_fusion_attention`."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from attnkit.compat._torch_npu import npu_fusion_attention, npu_fusion_attention_v3
from tests.compat.torch_npu import formulas as f
from tests.support.accuracy import assert_identical
from tests.support.tracing import Recorder

DEFAULTS = {"pse": None, "padding_mask": None, "atten_mask": None, "scale": 1.0, "keep_prob": 1.0}
DEFAULTS |= {"pre_tockens": 2**31 - 1, "next_tockens": 2**31 - 1, "inner_precise": 0, "prefix": None}
DEFAULTS |= {"actual_seq_qlen": None, "actual_seq_kvlen": None, "sparse_mode": 0, "gen_mask_parallel": True}
DEFAULTS |= {"sync": False, "softmax_layout": "", "sink": None, "dropout_mask": None, "seed": 0, "offset": 0}


def fuse(q, k, v, layout, **options):
    tensors = {"query": q, "key": k, "value": v, "head_num": 4, "input_layout": layout}
    return f.both_ways(npu_fusion_attention, tensors | DEFAULTS | options)


def statistics(scores):
    """The maximum and the sum of each row, 8 times over."""
    expected_max = scores.amax(-1, keepdim=True)
    return [
        x.expand(*x.shape[:-1], 8)
        for x in (expected_max, (scores - expected_max).exp().nan_to_num(0).sum(-1, keepdim=True))
    ]


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "BNSD"])
def test_bias_before_the_scale_with_a_mask_for_each_head_and_sinks(layout, queries):
    q, k, v = torch.randn(2, queries, 4, 16), torch.randn(2, 300, 2, 16), torch.randn(2, 300, 2, 8)
    pse, mask, sink = torch.randn(2, 4, queries, 300), torch.rand(2, 4, queries, 300) < 0.3, torch.arange(4.0) * 2
    inputs = (f.laid_out(x, layout) for x in (q, k, v))
    out, *rows, empty, seed, offset, count = fuse(*inputs, layout, pse=pse, atten_mask=mask, scale=0.3, sink=sink)
    parts = [(q[b], k[b], v[b], 0.3, mask[b], 0.3 * pse[b]) for b in range(2)]
    f.close(out, f.laid_out(torch.stack([f.attention(*part, sink)[0] for part in parts]), layout))
    scores = torch.stack([f.scores(*part[:2], *part[3:]) for part in parts])
    with_sinks = torch.cat([scores, sink.view(4, 1, 1).expand(2, 4, queries, 1)], -1)
    for actual, expected in zip(rows, statistics(with_sinks), strict=True):
        f.close(actual, expected)
    assert (empty.shape, seed, offset, count) == ((0,), 0, 0, 0)


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
@pytest.mark.parametrize("mode", range(5))
def test_packed_sequences(mode, softmax_layout):
    q, k, v = f.sequences([2, 0, 5], 4, 16), f.sequences([4, 0, 3], 2, 16), f.sequences([4, 0, 3], 2, 16)
    options = {"actual_seq_qlen": [2, 2, 7, 0, 0], "actual_seq_kvlen": (4, 4, 7, 0, 0), "sparse_mode": mode}
    options |= {"pre_tockens": 1, "next_tockens": 1, "softmax_layout": softmax_layout}
    inputs, full = [torch.cat(x) for x in (q, k, v)], torch.rand(5, 4) < 0.3
    f.close(fuse(*inputs, "TND", **options)[0], f.joined(map(f.attention, q, k, v))[0])

    def hidden(queries, keys):
        window = f.outside(queries, keys, *((math.inf, 0) if mode in (2, 3) else (1, 1)), bottom_right=mode > 2)
        return window if mode > 1 else full[:queries, :keys] | window & (mode == 0)

    out, *rows = fuse(*inputs, "TND", atten_mask=f.TRIANGLE if mode > 1 else full, **options)[:3]
    masks = [hidden(len(a), len(b)) for a, b in zip(q, k, strict=True)]
    f.close(out, f.joined(map(f.attention, q, k, v, [1.0] * 3, masks))[0])
    by_sequence = [statistics(f.scores(q[b], k[b], hidden=masks[b])) for b in (0, 2)]
    for actual, blocks in zip(rows, zip(*by_sequence, strict=True), strict=True):
        memory = torch.cat([(block.transpose(0, 1) if softmax_layout else block).flatten() for block in blocks])
        f.close(actual, memory.view(7, 4, 8))
        assert actual.is_contiguous()


def test_gradients():
    q, k, v, pse = leaves = [torch.randn(1, 4, 6, 6, requires_grad=True) for _ in range(4)]
    out = npu_fusion_attention(q, k, v, 4, "BNSD", pse, atten_mask=f.TRIANGLE, scale=0.5, sparse_mode=2)[0]
    expected = (0.5 * (q @ k.mT + pse)).masked_fill(f.TRIANGLE[:6, :6], -math.inf).softmax(-1) @ v
    for pair in zip(*(torch.autograd.grad(x.square().sum(), leaves) for x in (out, expected)), strict=True):
        f.close(*pair)


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "BNSD", "TND"])
def test_dropout_is_replayed_by_its_seed_and_offset(layout):
    tensors = torch.randn(2, 24, 4, 8), torch.randn(2, 16, 2, 8), torch.eye(16)[:, None].expand(2, 16, 2, 16)
    q, k, v = (x.flatten(0, 1) if layout == "TND" else f.laid_out(x, layout) for x in tensors)
    lengths = {"actual_seq_qlen": [24, 48, 0], "actual_seq_kvlen": [16, 32, 0]} if layout == "TND" else {}
    run = partial(npu_fusion_attention, q.requires_grad_(), k, v, 4, layout, **lengths)
    (p, *plain_rows), (out, *rows, _, seed, offset, count) = run()[:3], run(keep_prob=0.75)
    results = out, p * (out != 0) / 0.75
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.square().sum(), q)) for x in results))
    torch.testing.assert_close(rows, plain_rows)
    assert (out != 0).float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert count == 2 * 4 * 24 * 16
    again = run(keep_prob=0.75, seed=seed, offset=offset)
    assert again[0].equal(out)
    assert again[4:] == (seed, offset, count)
    for other in ({}, {"seed": seed, "offset": 4}, {"seed": 2**64 - 1}):
        assert not run(keep_prob=0.75, **other)[0].equal(out)


@pytest.mark.parametrize("seed", [0, 7])
def test_dropout_compiles_into_one_graph(seed):
    def step(x, seed):
        return npu_fusion_attention(x, x, x, 4, "BSND", keep_prob=0.5, seed=seed)

    torch.compiler.reset()
    x = torch.randn(1, 5, 4, 16)
    out, *_, used, _, _ = torch.compile(step, fullgraph=True, backend="aot_eager")(x, seed)
    assert out.equal(step(x, used)[0])


@pytest.mark.parametrize("option", [{"keep_prob": 0.0}, {"keep_prob": 1.5}, {"seed": 0.5}, {"offset": None}], ids=str)
def test_bad_dropout_is_named(option):
    x = torch.randn(1, 5, 4, 16)
    with pytest.raises(ValueError, match=f"{next(iter(option))} is"):
        npu_fusion_attention(x, x, x, 4, "BSND", **{"keep_prob": 0.5} | option)


def test_row_statistics_of_large_bfloat16_scores():
    q, k, v = (torch.randn(3, 1, 70, 4, 16) * 30).bfloat16()
    _, row_max, row_sum, *_ = fuse(q, k, v, "BSND")
    expected_max, expected_sum = statistics(f.scores(q[0], k[0]))
    f.close(row_max[0], expected_max)
    torch.testing.assert_close(
        row_sum[0].double(), expected_sum, atol=0, rtol=expected_max.max().item() * 2**-21
    )  # both are float32


def test_lengths_that_were_first_seen_in_inference_mode_serve_a_backward_pass():
    q, lengths = torch.randn(11, 4, 8, requires_grad=True), {"actual_seq_qlen": [4, 11], "actual_seq_kvlen": [4, 11]}
    with torch.inference_mode():
        npu_fusion_attention(*[q.detach()] * 3, 4, "TND", **lengths)
    npu_fusion_attention(q, q, q, 4, "TND", **lengths)[0].sum().backward()
    assert q.grad.all()


def test_tokens_after_the_last_sequence_are_padding():
    x, lengths = torch.randn(5, 4, 16), {"actual_seq_qlen": [2, 4, 0], "actual_seq_kvlen": [2, 4, 0]}
    (out, row_max, *_), expected = (npu_fusion_attention(y, y, y, 4, "TND", **lengths) for y in (x, x[:4]))
    f.close(out[:4], expected[0])
    f.close(row_max[:4], expected[1])
    assert not out[4].any()


def test_the_maximum_of_a_row_under_the_lowest_bias():
    x, lowest = torch.randn(1, 5, 4, 16), torch.finfo(torch.float32).min
    assert (npu_fusion_attention(x, x, x, 4, "BSND", torch.full((1, 4, 5, 5), lowest))[1] == lowest).all()


@pytest.mark.parametrize("layout", ["BSH", "BNSD", "TND"])
def test_a_given_dropout_mask_and_its_gradients(layout):
    q_lengths, kv_lengths = ([3, 5], [6, 3]) if layout == "TND" else ([3, 3], [5, 5])
    q, k, v = f.sequences(q_lengths, 4, 8), f.sequences(kv_lengths, 2, 8), f.sequences(kv_lengths, 2, 8)
    leaves, pse = [x.requires_grad_() for x in (*q, *k, *v)], torch.randn(2, 4, 5, 6)
    keep = [torch.rand(4, len(a), len(b)) < 0.7 for a, b in zip(q, k, strict=True)]
    keep[0][1, 2] = False
    mask = torch.from_numpy(np.packbits(torch.cat([x.flatten() for x in keep]).numpy(), bitorder="little"))
    join = torch.cat if layout == "TND" else lambda batch: f.laid_out(torch.stack(batch), layout)
    options = {"actual_seq_qlen": f.totals(q), "actual_seq_kvlen": f.totals(k)} if layout == "TND" else {}
    options |= {"atten_mask": f.TRIANGLE, "sparse_mode": 2, "keep_prob": 0.7}
    run = partial(npu_fusion_attention, join(q), join(k), join(v), 4, layout, pse, **options)
    p = [f.scores(q[b], k[b], 1.0, f.TRIANGLE, pse[b]).softmax(-1) * keep[b] / 0.7 for b in range(2)]
    expected = join([torch.einsum("nij,jnd->ind", p[b], v[b].double().repeat_interleave(2, 1)) for b in range(2)])
    results = [(x, *torch.autograd.grad(x.square().sum(), leaves)) for x in (run(dropout_mask=mask)[0], expected)]
    for pair in zip(*results, strict=True):
        f.close(*pair)
    with pytest.raises(ValueError, match="dropout_mask has shape"):
        run(dropout_mask=mask[:-1])


def test_v3_takes_and_returns_tensors():
    x, ends = torch.randn(5, 4, 16), torch.tensor([2, 5])
    options = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends, "keep_prob": 0.5, "scale": 0.3}
    *results, seed, offset = npu_fusion_attention_v3(x, x, x, 4, "TND", **options)
    assert (seed.shape, seed.dtype) == (offset.shape, offset.dtype) == ((1,), torch.int64)
    again = npu_fusion_attention(x, x, x, 4, "TND", **options, seed=seed.item(), offset=offset.item())
    assert_identical(results, list(again[:4]))


def test_the_statistics_come_from_the_only_pass_and_have_no_gradient():
    x = torch.randn(1, 5, 4, 16, requires_grad=True)
    with Recorder() as recorder:
        watched = npu_fusion_attention(x, x, x, 4, "BSND")
    assert [function.namespace for function, _ in recorder.calls].count("attnkit") == 1
    for results in (watched, npu_fusion_attention(x, x, x, 4, "BSND")):
        assert [result.requires_grad for result in results[:3]] == [True, False, False]
