"""`scaled_dot_product_attention` against PyTorch's."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attnkit
from attnkit.compat import _sdpa
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.memory import map_tensors

sdpa = attnkit.scaled_dot_product_attention


def with_gradients(function, call):
    floats = {name: x for name, x in call.items() if type(x) is torch.Tensor and x.is_floating_point()}
    leaves = {name: x.detach().requires_grad_() for name, x in floats.items()}
    out = function(**call | leaves)
    given = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out.dtype)
    return out, *torch.autograd.grad(out, leaves.values(), given)


def assert_like_torch(call):
    torch.testing.assert_close(
        with_gradients(sdpa, call), with_gradients(functional.scaled_dot_product_attention, call)
    )


def inputs(query, key, value=None, **options):
    return {"query": torch.randn(query), "key": torch.randn(key), "value": torch.randn(value or key), **options}


def test_the_samples_of_pytorchs_own_tests(dtype):
    from torch.testing._internal.common_methods_invocations import sample_inputs_scaled_dot_product_attention

    def plain(query, key, value, attn_mask=0, is_causal=False, dropout_p=0.0, enable_gqa=False):
        scores = query @ key.mT / math.sqrt(query.shape[-1]) + attn_mask
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1) & is_causal
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ value

    samples = list(sample_inputs_scaled_dot_product_attention(None, "cpu", dtype, requires_grad=False))
    results = []
    for sample in samples:
        call = dict(zip(("query", "key", "value"), (sample.input, *sample.args), strict=True)) | sample.kwargs
        if call["dropout_p"]:
            assert sdpa(**call).shape == functional.scaled_dot_product_attention(**call).shape
        else:
            exact = functional.scaled_dot_product_attention(**map_tensors(torch.Tensor.double, call))
            results.append((sdpa(**call), exact, plain(**call)))
            assert results[-1][0].shape == exact.shape
    assert len(results) > 10
    assert_accurate(*(torch.cat([x.flatten() for x in column]) for column in zip(*results, strict=True)))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 8), (7, 8), (7, 3)),
        ((3, 7, 8), (3, 5, 8)),
        ((2, 3, 4, 5, 8), (2, 3, 4, 7, 8)),
        ((2, 1, 4, 5, 8), (3, 4, 7, 8), (1, 1, 4, 7, 2)),
        ((1, 4, 5, 8), (2, 1, 7, 8)),
        ((2, 1, 5, 8), (4, 7, 8)),
        ((5, 8), (2, 4, 7, 8)),
    ],
    ids=str,
)
def test_ranks_and_broadcasting(shapes, is_causal):
    assert_like_torch(inputs(*shapes, is_causal=is_causal, scale=0.3))


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("shape", [(5, 7), (1, 7), (5, 1), (6, 5, 7), (2, 1, 1, 7), (2, 6, 5, 7)], ids=str)
def test_masks_with_grouped_heads_and_empty_rows(backend, shape, boolean):
    mask = torch.randn(shape)
    mask[..., 1:2, :] = -math.inf
    assert_like_torch(inputs((2, 6, 5, 8), (2, 2, 7, 8), attn_mask=mask > -1 if boolean else mask, enable_gqa=True))


def test_a_mask_over_several_batch_axes_and_an_expanded_one():
    assert_like_torch(inputs((2, 3, 4, 5, 8), (2, 3, 4, 7, 8), attn_mask=torch.randn(3, 1, 5, 7)))
    assert_like_torch(inputs((2, 4, 5, 8), (2, 4, 7, 8), attn_mask=(torch.randn(2, 1, 1, 7) > 0).expand(2, 4, 5, 7)))


@pytest.mark.parametrize(
    ("query", "key"), [((), ()), ((2, 4), (2, 2)), ((2, 1, 1), (3, 4)), ((1, 4), (3, 1)), ((2, 2), ())], ids=str
)
def test_dropout_has_a_mask_for_each_sequence_and_head(query, key):
    call = inputs((*query, 24, 8), (*key, 32, 8), enable_gqa=key == (2, 2)) | {
        "value": torch.eye(32).expand(*key, 32, 32)
    }
    leaves = [call[name].requires_grad_() for name in ("query", "key")]
    dropped, p = sdpa(**call, dropout_p=0.25), functional.scaled_dot_product_attention(**call)
    results = dropped, p * (dropped != 0) / 0.75
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.square().sum(), leaves)) for x in results))
    masks = (dropped == 0).reshape(-1, 24 * 32).float()
    assert masks.mean().item() == pytest.approx(0.25, abs=0.05)
    assert (masks.corrcoef() - torch.eye(len(masks))).abs().max() < 0.15


@pytest.mark.parametrize("rate", [1, torch.tensor(1.0)])
def test_dropout_of_everything(rate):
    assert not any(x.any() for x in with_gradients(partial(sdpa, dropout_p=rate), inputs((2, 4, 5, 8), (2, 4, 7, 8))))


def test_is_causal_is_top_left_and_combines_with_a_mask():
    q, k, v = torch.zeros(2, 1), torch.zeros(5, 1), torch.arange(5.0)[:, None]
    assert sdpa(q, k, v, is_causal=True).flatten().tolist() == [0, 0.5]
    assert sdpa(q, k, v, torch.arange(5) > 0, 0.0, True).flatten().tolist() == [0, 1]


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_causal_bias_objects(bias):
    assert_like_torch(inputs((2, 4, 5, 8), (2, 4, 7, 8), attn_mask=bias(5, 7)))


@pytest.mark.parametrize(
    "shapes", [((0, 4, 5, 8), (0, 4, 7, 8)), ((2, 0, 5, 8), (2, 0, 7, 8)), ((0, 8), (7, 8)), ((5, 8), (0, 8))], ids=str
)
def test_empty_tensors(shapes):
    call = inputs(*shapes, is_causal=True)
    assert_identical(sdpa(**call), torch.zeros(shapes[0]))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_the_result_is_laid_out_as_pytorchs_is(order):
    x = torch.randn(2, 5, 4, 8).permute(order)
    torch.testing.assert_close(sdpa(x, x, x), functional.scaled_dot_product_attention(x, x, x), check_stride=True)
    assert sdpa(*[x.to("meta")] * 3).stride() == x.stride()


def test_autocast_casts_mixed_dtypes():
    call = inputs((2, 4, 5, 8), (2, 4, 7, 8), attn_mask=torch.randn(5, 7))
    with torch.autocast("cpu"):
        out = sdpa(**call | {"value": call["value"].bfloat16()})
    assert_identical(out, sdpa(**map_tensors(torch.Tensor.bfloat16, call)))


def test_it_can_replace_pytorchs_function(monkeypatch):
    layer, x = torch.nn.TransformerEncoderLayer(16, 4, dropout=0.0, batch_first=True), torch.randn(2, 9, 16)
    padding, calls = torch.arange(9) >= torch.tensor([[9], [6]]), []
    expected = layer(x, src_key_padding_mask=padding)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *given: calls.append(1) or sdpa(*given))
    torch.testing.assert_close(layer(x, src_key_padding_mask=padding), expected)
    assert calls


@pytest.mark.usefixtures("compile_only_once")
@pytest.mark.parametrize("masked", [False, True])
def test_one_compiled_graph_serves_every_length(masked):
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries, keys in [(5, 7), (9, 9), (33, 20)]:
        options = {"attn_mask": torch.randn(queries, keys) > 0} if masked else {"is_causal": True, "dropout_p": 0.5}
        call = inputs((2, 6, queries, 8), (2, 3, keys, 8), enable_gqa=True, **options)
        with torch.random.fork_rng():
            wanted = with_gradients(sdpa, call)
        assert_identical(with_gradients(compiled, call), wanted)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"query": torch.ones(2, 4, 5, 8).double()}, NotImplementedError, "query has dtype float64"),
        ({"value": torch.ones(2, 2, 7, 8), "enable_gqa": True}, NotImplementedError, "value has 2 heads"),
        ({"query": torch.ones(2, 8, 5, 8)}, ValueError, "enable_gqa"),
        ({"query": torch.ones(3, 4, 5, 8)}, ValueError, "do not broadcast"),
        ({"query": torch.ones(8)}, ValueError, "query has shape"),
        ({"key": torch.ones(2, 4, 7, 8).half()}, ValueError, "key has dtype float16"),
        ({"key": None}, ValueError, "key is of type NoneType"),
        ({"attn_mask": torch.ones(5, 8)}, ValueError, "attn_mask has shape"),
        ({"attn_mask": torch.ones(1, 2, 4, 5, 7)}, ValueError, "attn_mask has shape"),
        ({"attn_mask": torch.ones(5, 7).int()}, ValueError, "attn_mask has dtype int32"),
        ({"attn_mask": causal_lower_right(5, 7), "is_causal": True}, ValueError, "is_causal"),
        ({"attn_mask": causal_lower_right(1, 7)}, ValueError, "attn_mask is a CausalBias for lengths"),
    ],
)
def test_what_is_refused_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        sdpa(**inputs((2, 4, 5, 8), (2, 4, 7, 8)) | changes)


@pytest.mark.parametrize("mask_shape", [None, (), (7,), (5, 1), (5, 7), (4, 1, 7), (2, 1, 5, 7)], ids=str)
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("by_token", [False, True])
def test_a_call_that_is_translated_once_equals_one_translated_each_time(mask_shape, mask_dtype, by_token, monkeypatch):
    q = torch.randn(2, 5, 4, 16).transpose(1, 2) if by_token else torch.randn(2, 4, 5, 16)
    k, v = torch.randn(2, 2, 7, 16), torch.randn(2, 2, 7, 24)
    masks = [None]
    if mask_shape is not None:
        mask = torch.randn(mask_shape).clamp(min=0).to(mask_dtype)
        masks = [mask, mask.expand(2, 4, 5, 7), mask.expand(2, 4, 5, 7).mT.contiguous().mT]
    calls = [(q, k, v, mask, 0.0, causal, None, True) for mask in masks for causal in (False, True)]
    expected = [_sdpa._translated(*call) for call in calls]
    monkeypatch.delattr(_sdpa, "_translated")
    for call, wanted in zip(calls, expected, strict=True):
        found = attnkit.scaled_dot_product_attention(*call)
        assert torch.equal(found, wanted)
        assert found.stride() == wanted.stride()
