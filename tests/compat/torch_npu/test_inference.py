"""FusedInferAttentionScore, its preallocating forms and its two forerunners."""

import math

import numpy as np
import pytest
import torch

from attnkit.compat import _torch_npu as npu
from tests.compat.torch_npu import formulas as f
from tests.support.accuracy import assert_identical

HEADS = {"num_heads": 4, "num_key_value_heads": 2}
V2_NAMES = {"actual_seq_lengths": "actual_seq_qlen", "actual_seq_lengths_kv": "actual_seq_kvlen"}
V2_NAMES |= {"num_heads": "num_query_heads", "scale": "softmax_scale", "softmax_lse_flag": "return_softmax_lse"}
for side in ("key", "value"):
    V2_NAMES |= {f"{side}_antiquant_{kind}": f"dequant_{kind}_{side}" for kind in ("scale", "offset")}
ALL = 2**31 - 1


def for_v2(options):
    return {V2_NAMES.get(name, name): given for name, given in options.items()}


def qkv(*tensors):
    return dict(zip(("query", "key", "value"), tensors, strict=True))


def infer(q, k, v, **options):
    """Both versions agree with each other, with their `.out` forms, and with the results that are foretold."""
    options = HEADS | {"softmax_lse_flag": True} | options
    result = f.both_ways(npu.npu_fused_infer_attention_score, qkv(q, k, v), **options)
    assert_identical(f.both_ways(npu.npu_fused_infer_attention_score_v2, qkv(q, k, v), **for_v2(options)), result)
    told = {
        name: options[name] for name in options.keys() & {*HEADS, "input_layout", "block_table", "softmax_lse_flag"}
    }
    for version, rename in (("", dict), ("_v2", for_v2)):
        name = f"npu_fused_infer_attention_score{version}"
        targets = getattr(npu, f"_{name}_infer_output")(q, v, **rename(told))
        workspace = getattr(npu, f"_{name}_get_max_workspace")(q, k, v, **rename(options))
        returned = getattr(npu, name).out(q, key=k, value=v, **rename(options), workspace=workspace, out=list(targets))
        assert workspace.dtype == torch.uint8
        assert list(map(id, returned)) == list(map(id, targets))
        assert_identical(targets, result)
    assert all(x.is_contiguous() for x in result)
    return result


def padded(queries=5, keys=7):
    return torch.randn(2, queries, 4, 16), torch.randn(2, keys, 2, 16), torch.randn(2, keys, 2, 8)


def each(q, k, v, **per_sequence):
    results = [f.attention(q[b], k[b], v[b], **{n: x[b] for n, x in per_sequence.items()}) for b in range(len(q))]
    return torch.stack([out for out, _ in results]), torch.stack([lse.T[..., None] for _, lse in results])


@pytest.mark.parametrize(
    "layout", ["BSH", "BSND", "BNSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"]
)
def test_padded_layouts_with_rope_and_bias(layout):
    (q, k, v), (q_rope, k_rope, _), pse = padded(), padded(), torch.randn(1, 4, 6, 9)
    inputs = [f.laid_out(x, layout.split("_")[0]) for x in (q, k, v, q_rope, k_rope)]
    ropes = {"query_rope": inputs[3], "key_rope": inputs[4]}
    out, lse = infer(*inputs[:3], **ropes, input_layout=layout, pse_shift=pse, scale=np.float32(0.25))
    expected = each(torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1), v, scale=[0.25] * 2, bias=[pse[0]] * 2)
    f.close(out, f.laid_out(expected[0], layout.split("_")[-1]))
    f.close(lse, expected[1])


def test_one_sequence_without_a_batch_axis():
    q, k, v = (x[:1].transpose(1, 2) for x in padded())
    out, lse = infer(q, k, v, input_layout="BNSD")
    assert_identical(infer(q[0], k[0], v[0], input_layout="NSD"), (out[0], lse))
    assert_identical(npu.npu_prompt_flash_attention(q[0], k[0], v[0], input_layout="NSD", **HEADS), out[0])


def test_a_dtype_argument_may_restate_the_dtype_of_its_tensor():
    x, attend = torch.randn(1, 3, 8).half(), npu.npu_fused_infer_attention_score_v2
    assert_identical(attend(x, x, x, query_dtype=5, key_dtype=257, value_dtype=torch.float16), attend(x, x, x))
    with pytest.raises(NotImplementedError, match=r"key_dtype is torch\.uint8"):
        attend(x, x, x, key_dtype=0)


def test_the_defaults_are_one_head_in_bsh_with_a_scale_of_1_and_no_lse():
    q, k, v = torch.randn(3, 2, 5, 8)
    for operator in (npu.npu_fused_infer_attention_score, npu.npu_fused_infer_attention_score_v2):
        out, lse = operator(q, k, v, pre_tokens=0, next_tokens=0, block_size=128)
        f.close(out, (q @ k.mT).softmax(-1) @ v)
        assert (lse.shape, lse.dtype) == ((0,), torch.float32)
        dummy = torch.tensor([7])
        assert operator.out(q, k, v, out=[torch.empty_like(q), dummy])[1] is dummy
        assert dummy.tolist() == [7]
    f.close(npu.npu_prompt_flash_attention(q, k, v), out)


@pytest.mark.parametrize(("given", "meant"), [([3], [3, 3]), ((4, 0, 9), [4, 0]), (torch.tensor([2, 5]), [2, 5])])
def test_padded_lengths(given, meant):
    q, k, v = padded()
    out, lse = infer(q, k, v, input_layout="BSND", actual_seq_lengths=given, actual_seq_lengths_kv=given)
    for b, length in enumerate(meant):
        f.close(out[b, :length], f.attention(q[b, :length], k[b, :length], v[b, :length])[0])
        assert not out[b, length:].any()
        assert (lse[b, :, length:] == math.inf).all()


WINDOWS = [(2, ALL, 0, False), (3, ALL, 0, True), (4, 2, 1, True), (4, 3, -1, True), (4, -1, 2, True)]


@pytest.mark.parametrize(("mode", "before", "after", "bottom_right"), WINDOWS)
@pytest.mark.parametrize("layout", ["TND", "NTD", "TND_NTD", "NTD_TND", "BNSD"])
def test_sparse_modes(layout, mode, before, after, bottom_right):
    lengths = ([3, 1, 6, 2], [5, 4, 3, 0]) if "T" in layout else ([4, 4], [7, 7])
    q, k, v = f.sequences(lengths[0], 4, 16), f.sequences(lengths[1], 2, 16), f.sequences(lengths[1], 2, 8)
    options = {"pre_tokens": before, "next_tokens": after} if mode == 4 else {"pre_tokens": 0, "next_tokens": 5}
    if "T" in layout:
        options |= {"actual_seq_lengths": f.totals(q), "actual_seq_lengths_kv": f.totals(k)}
    join = torch.cat if "T" in layout else torch.stack
    inputs = [f.laid_out(join(x), layout.split("_")[0]) for x in (q, k, v)]
    out, lse = infer(*inputs, input_layout=layout, sparse_mode=mode, atten_mask=f.TRIANGLE, **options)
    hidden = [f.outside(*pair, before, after, bottom_right) for pair in zip(*lengths, strict=True)]
    outs, lses = zip(*map(f.attention, q, k, v, [1.0] * 4, hidden), strict=True)
    f.close(out, f.laid_out(join(outs), layout.split("_")[-1]))
    f.close(lse[..., 0], join(lses) if "T" in layout else join(lses).mT)


@pytest.mark.parametrize("shape", [(5, 7), (8, 9), (1, 5, 7), (3, 5, 7), (2, 1, 6, 8)])
@pytest.mark.parametrize("mode", [0, 1])
def test_a_full_mask_meets_the_window_only_in_mode_0(mode, shape):
    (q, k, v), mask = padded(), (torch.rand(shape) < 0.3).to(torch.int8)
    options = {"input_layout": "BSND", "atten_mask": mask, "sparse_mode": mode, "pre_tokens": 2}
    hidden = mask.reshape(-1, *shape[-2:])[:2, :5, :7].expand(2, 5, 7) | f.outside(5, 7, 2, 0) * (mode == 0)
    expected = each(q, k, v, hidden=hidden)
    for actual, exact in zip(infer(q, k, v, **options, next_tokens=0), expected, strict=True):
        f.close(actual, exact)
    f.close(f.both_ways(npu.npu_prompt_flash_attention, qkv(q, k, v), **HEADS, **options), expected[0])


def test_one_padded_query_knows_only_full_masks_unless_it_has_rope():
    (q, k, v), mask = padded(queries=1), torch.rand(2, 7) < 0.4
    window = {"input_layout": "BSND", "sparse_mode": 4, "pre_tokens": 1, "next_tokens": 0, "actual_seq_lengths": [0]}
    f.close(infer(q, k, v, **window)[0], each(q, k, v)[0])
    f.close(infer(q, k, v, **window, atten_mask=f.TRIANGLE)[0], each(q, k, v)[0])
    f.close(infer(q, k, v, **window, atten_mask=mask)[0], each(q, k, v, hidden=mask[:, None])[0])
    with_rope = infer(q, k, v, **window, atten_mask=f.TRIANGLE, query_rope=q * 0, key_rope=k)
    f.close(with_rope[0], each(q, k[:, -2:], v[:, -2:])[0])


def in_rank(cache, rank):
    return {3: cache.flatten(2), 4: cache.transpose(1, 2), 5: f.nz(cache).unflatten(1, (cache.shape[2], -1))}[rank]


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_pages_with_rope_and_sinks(rank):
    q, k, sink = f.sequences([3, 1], 4, 48), f.sequences([6, 9], 2, 48), torch.randn(4).bfloat16()
    (cache, table), queries = f.paged(k), torch.cat(q)
    latents, ropes = in_rank(cache[..., :32], rank), in_rank(cache[..., 32:], rank)
    options = {"actual_seq_lengths": f.totals(q), "actual_seq_lengths_kv": f.lengths_of(k), "block_table": table}
    options |= {"input_layout": "TND", "block_size": 4, "sparse_mode": 3, "atten_mask": f.TRIANGLE, "scale": 0.2}
    options |= {"query_rope": queries[..., 32:], "key_rope": ropes}

    def expected(sink):
        causal = [f.outside(len(a), len(b), ALL, 0, True) for a, b in zip(q, k, strict=True)]
        return f.joined(f.attention(q[b], k[b], k[b][..., :32], 0.2, causal[b], sink=sink) for b in range(2))[0]

    tensors = queries[..., :32], latents, latents
    f.close(infer(*tensors, **options)[0], expected(None))
    out, _ = npu.npu_fused_infer_attention_score_v2(*tensors, **for_v2(HEADS | options), learnable_sink=sink)
    f.close(out, expected(sink))


def test_an_int8_cache_by_separate_and_by_joint_scales():
    q, quantised = torch.randn(2, 1, 4, 32).bfloat16(), torch.randint(-128, 128, (2, 2, 8, 2, 32), dtype=torch.int8)
    scales, offsets = (torch.rand(2, 2, 1, 32) / 100).bfloat16(), torch.randn(2, 2, 1, 32).bfloat16() * 9
    k, v = (quantised + offsets.double().view(2, 1, 1, 2, 32)) * scales.view(2, 1, 1, 2, 32)
    expected = each(q, k[:, :7], v[:, :7], scale=[0.2] * 2)[0]
    (k_cache, table), (v_cache, _) = f.paged(quantised[0]), f.paged(quantised[1])
    tensors, options = (q, in_rank(k_cache, 5), in_rank(v_cache, 5)), {"input_layout": "BSND", "block_table": table}
    separate = {"key_antiquant_scale": scales[0], "value_antiquant_scale": scales[1]}
    separate |= {"key_antiquant_offset": offsets[0], "value_antiquant_offset": offsets[1]}
    out, _ = infer(*tensors, **options, **separate, scale=0.2, actual_seq_lengths_kv=[7])
    f.close(out, expected, torch.bfloat16)
    options |= HEADS | {"antiquant_scale": scales, "antiquant_offset": offsets}
    assert_identical(
        npu.npu_fused_infer_attention_score(*tensors, **options, scale=0.2, actual_seq_lengths_kv=[7])[0], out
    )
    assert_identical(npu.npu_incre_flash_attention(*tensors, **options, scale_value=0.2, actual_seq_lengths=[7]), out)


def test_incre_flash_attention_counts_keys():
    (q, k, v), mask, pse = padded(queries=1), torch.rand(2, 7) < 0.3, torch.randn(2, 4, 1, 7)
    tensors = qkv(*(f.laid_out(x, "BSH") for x in (q, k, v)))
    out = f.both_ways(
        npu.npu_incre_flash_attention, tensors, **HEADS, atten_mask=mask, pse_shift=pse, actual_seq_lengths=[6, 3]
    )
    hidden = mask | (torch.arange(7) >= torch.tensor([[6], [3]]))
    f.close(out, each(q, k, v, hidden=hidden[:, None], bias=pse)[0].flatten(2))


def test_a_decode_mask_with_spare_rows_has_one_for_each_sequence():
    q, k, mask = torch.randn(2, 1, 4, 16), torch.randn(2, 8, 4, 16), torch.eye(8, dtype=torch.bool)
    options = {"num_heads": 4, "input_layout": "BSND"}
    f.close(*(npu.npu_incre_flash_attention(q, k, k, atten_mask=mask[:rows], **options) for rows in (3, 2)))


def _int8_qkv(queries):
    return [
        torch.randint(-128, 128, (2, heads, n, 16), dtype=torch.int8) for heads, n in ((4, queries), (2, 9), (2, 9))
    ]


def _dequantised_attention(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), scale=1, enable_gqa=True
    )


@pytest.mark.parametrize("packed", [False, True])
def test_int8_queries_with_a_scale_for_each_product(packed):
    (q, k, v), scales = _int8_qkv(1), torch.tensor([[2.0**-14], [127], [0.01 / 127]])
    expected = _dequantised_attention(q * scales[0], k, v * 0.01).half()
    first, probs, second = scales
    if packed:
        first, second = (x.view(torch.int32).long().view(torch.uint64) for x in (first, second))
    options = HEADS | {"input_layout": "BNSD", "quant_scale1": probs}
    named = options | {"dequant_scale1": first, "dequant_scale2": second}
    torch.testing.assert_close(npu.npu_fused_infer_attention_score(q, k, v, **named)[0], expected)
    torch.testing.assert_close(npu.npu_incre_flash_attention(q, k, v, **named), expected)
    out = npu.npu_prompt_flash_attention(q, k, v, deq_scale1=first, deq_scale2=second, **options)
    torch.testing.assert_close(out, expected)
    assert npu._npu_fused_infer_attention_score_infer_output(q, v, input_layout="BNSD", **HEADS)[0].dtype == out.dtype
    with pytest.raises(ValueError, match="dequant_scale2 is None"):
        npu.npu_fused_infer_attention_score(q, k, v, **named | {"dequant_scale2": None})


@pytest.mark.parametrize("layout", ["BNSD", "BSH"])
def test_int8_queries_with_a_scale_for_each_token_and_head(layout):
    (q, k, v), q_scale, scale = _int8_qkv(3), torch.rand(2, 4, 3) / 100, torch.tensor([0.01])
    expected = _dequantised_attention(q * q_scale[..., None], k * scale, v * scale).half()
    if layout == "BSH":
        q, k, v, expected, q_scale = (x.transpose(1, 2).flatten(2) for x in (q, k, v, expected, q_scale))
    scales = {"dequant_scale_query": q_scale, "dequant_scale_key": scale, "dequant_scale_value": scale}
    out, _ = npu.npu_fused_infer_attention_score_v2(
        q, k, v, input_layout=layout, query_quant_mode=3, **scales, **for_v2(HEADS)
    )
    torch.testing.assert_close(out, expected)
