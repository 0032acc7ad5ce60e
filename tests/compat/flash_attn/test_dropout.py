"""Dropout in the drop-in's attention and norms, which warns of nothing."""

import pytest
import torch
from torch.nn import functional

from attnkit.compat import _shared
from attnkit.compat._flash_attn import flash_attn_interface as interface
from attnkit.compat._flash_attn.modules.mha import FlashSelfAttention
from attnkit.compat._flash_attn.ops import layer_norm, rms_norm
from attnkit.compat._flash_attn.ops.triton.layer_norm import layer_norm_fn
from tests.support.accuracy import assert_identical
from tests.support.cases import indices

pytestmark = pytest.mark.filterwarnings("error:attnkit", "ignore:attnkit has no kernel .* float64")
SCORES = {"softcap": 2.0, "alibi_slopes": torch.tensor([[0.5, 0.2, 0.1, 0.0], [0.1, 0.2, 0.3, 0.4]])}


@pytest.fixture(autouse=True)
def _nothing_was_said_yet(monkeypatch):
    monkeypatch.setattr(_shared, "WARNED", set())


def seeded(function, *arguments, **keywords):
    torch.manual_seed(1)
    return function(*arguments, **keywords)


def mixed(signed, v, rate):
    """The result that (N, Sq, Skv) signed probabilities give on one sequence's values."""
    values = v.repeat_interleave(len(signed) // v.shape[1], 1)
    return torch.einsum("nij,jnd->ind", signed.clamp(min=0), values) / (1 - rate)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (9, 3), **SCORES, "s_aux": torch.ones(4)}])
def test_the_probabilities_are_negative_where_the_kernel_dropped_them(options):
    q, k, identity = torch.randn(2, 37, 4, 8), torch.randn(2, 32, 2, 8), torch.eye(32)[:, None].expand(2, 32, 2, 32)
    p, plain_lse, _ = interface.flash_attn_func(q, k, identity, return_attn_probs=True, **options)
    out, lse, signed = seeded(interface.flash_attn_func, q, k, identity, 0.25, return_attn_probs=True, **options)
    torch.testing.assert_close((signed.abs(), lse), (p.transpose(1, 2), plain_lse))
    torch.testing.assert_close(out.transpose(1, 2), signed.clamp(min=0) / 0.75)
    assert (signed[signed != 0] < 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert_identical(seeded(interface.flash_attn_func, q, k, identity, 0.25, **options), out)
    assert not interface.flash_attn_func(q, k, identity, 0.25, **options).equal(out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("paged", [False, True])
def test_packed_sequences_have_padded_probabilities(paged, dtype):
    q, (k, v) = torch.randn(9, 4, 8, dtype=dtype), torch.randn(2, 2, 16, 2, 8, dtype=dtype)
    keys = (k, v) if paged else (torch.cat([x[1, :13], x[0, :6]]) for x in (k, v))
    place = {"block_table": indices(1, 0)[:, None]} if paged else {}
    lengths = indices(0, 3, 8), indices(0, 13, 19), 5, 14
    out, _, signed = interface.flash_attn_varlen_func(
        q, *keys, *lengths, 0.5, causal=True, return_attn_probs=True, **SCORES, **place
    )
    assert signed.shape == (2, 4, 5, 14)
    wanted = torch.cat([mixed(signed[0, :, :3], v[1, :14], 0.5), mixed(signed[1], v[0, :14], 0.5), 0 * q[8:]])
    torch.testing.assert_close(out, wanted)
    assert not signed[0, :, 3:].any()


def test_keys_are_counted_from_before_their_left_padding():
    q, (k, v) = torch.randn(3, 2, 8), torch.randn(2, 20, 2, 8)
    lengths, used = (indices(0, 3), indices(0, 20), 3, 20), {"leftpad_k": indices(3), "seqused_k": indices(17)}
    out, _, signed, _ = interface._flash_attn_varlen_forward(
        q, k, v, *lengths, 0.5, None, True, return_softmax=True, **used
    )
    torch.testing.assert_close(out, mixed(signed[0], v, 0.5))


@pytest.mark.parametrize("packed", [False, True])
def test_the_separate_passes_make_a_ring_with_a_mask_for_each_block(packed):
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 1, 10, 2, 8))
    forward, backward = (getattr(interface, f"_flash_attn_{'varlen_' * packed}{x}") for x in ("forward", "backward"))
    tail = *((indices(0, 10), indices(0, 5), 10, 5) if packed else ()), 0.5, 0.3, False, -1, -1, 0.0, None, True
    blocks = slice(5), slice(5, 10)

    def given(*tensors):
        return [x.detach()[0] if packed else x.detach() for x in tensors]

    results = [forward(*given(q, k[:, block], v[:, block]), *tail) for block in blocks]
    scores, kept = 0.3 * torch.einsum("bind,bjnd->bnij", q, k), torch.cat([x[2] for x in results], -1) > 0
    out, dout = torch.einsum("bnij,bjnd->bind", 2 * scores.softmax(-1) * kept, v), torch.randn(q.shape)
    got = torch.zeros(3, *q.shape).unbind()
    for block, (*_, rng_state) in zip(blocks, results, strict=True):
        dq = torch.empty_like(q)
        tensors = dout, q, k[:, block], v[:, block], out, scores.logsumexp(-1), dq, got[1][:, block], got[2][:, block]
        backward(*given(*tensors), *tail, rng_state)
        got[0].add_(dq)
    torch.testing.assert_close(got, torch.autograd.grad(out, (q, k, v), dout))
    with pytest.raises(ValueError, match="rng_state is None"):
        backward(*given(*tensors), *tail)


def test_a_module_drops_only_in_training():
    layer, qkv = FlashSelfAttention(attention_dropout=0.5), torch.randn(2, 9, 3, 2, 8)
    assert_identical(seeded(layer, qkv), seeded(interface.flash_attn_func, *qkv.unbind(2), 0.5))
    assert_identical(layer.eval()(qkv), interface.flash_attn_qkvpacked_func(qkv))


@pytest.mark.parametrize("rate", [-0.1, 1.0, "0.1"])
def test_a_bad_rate_is_refused(rate):
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(ValueError, match="dropout_p is"):
        interface.flash_attn_func(x, x, x, rate)
    with pytest.raises(ValueError, match="dropout_p is"):
        layer_norm_fn(x, torch.ones(8), None, dropout_p=rate)


@pytest.mark.usefixtures("compile_only_once")
def test_one_compiled_graph_serves_every_length():
    def step(qkv, starts, weight):
        out = interface.flash_attn_varlen_qkvpacked_func(qkv, starts, qkv.shape[0], 0.5, causal=True)
        padded, _, signed = interface.flash_attn_qkvpacked_func(qkv[None], 0.5, return_attn_probs=True)
        return layer_norm.dropout_add_layer_norm(out, padded[0], weight, None, 0.5, 1e-5), signed

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for starts in [(0, 7, 9, 10, 19), (0, 20, 25, 31, 37)]:
        arguments = torch.randn(starts[-1], 3, 4, 8), indices(*starts), torch.randn(8)
        assert_identical(seeded(compiled, *arguments), seeded(step, *arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_norm_with_dropout_and_scales(dtype):
    x, residual = torch.randn(2, 4, 8, 64, dtype=dtype, requires_grad=True)
    rows, (weight, channels) = torch.rand(4, 8, dtype=dtype), torch.randn(2, 64, dtype=dtype)
    *results, kept = rms_norm.dropout_add_rms_norm(
        x, residual, weight, None, 0.25, 0.1, rows, channels, True, False, True
    )
    summed = x * rows[..., None] * channels * kept / 0.75 + residual
    wanted = functional.rms_norm(summed, (64,), weight, 0.1)
    torch.testing.assert_close(results, [wanted, summed])
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (results[0], wanted)))
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.04)


def test_two_norms_of_two_inputs():
    (x0, x1, residual), (w0, b0, w1, b1) = torch.randn(3, 5, 16), torch.randn(4, 16)
    *results, kept0, kept1 = layer_norm.dropout_add_layer_norm_parallel_residual(
        x0, x1, residual, w0, b0, w1, b1, 0.5, 0.1, prenorm=True, return_dropout_mask=True
    )
    summed = 2 * (x0 * kept0 + x1 * kept1) + residual
    torch.testing.assert_close(
        results, [*(functional.layer_norm(summed, (16,), *p, 0.1) for p in [(w0, b0), (w1, b1)]), summed]
    )
    assert not kept0.equal(kept1)
    wanted = functional.layer_norm(x0 + x1, (16,), w0, b0, 1e-6)
    torch.testing.assert_close(layer_norm_fn(x0, w0, b0, x1=x1), wanted)
    alone = layer_norm.dropout_add_layer_norm_parallel_residual(x0, x1, None, w0, b0, None, None, 0.0, 1e-6)
    torch.testing.assert_close(alone, (wanted, None))
