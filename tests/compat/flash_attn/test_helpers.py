"""The padding, rotary and norm modules that model code imports."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from attnkit.compat._flash_attn import bert_padding
from attnkit.compat._flash_attn.layers import rotary
from attnkit.compat._flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
from attnkit.compat._flash_attn.ops import layer_norm, rms_norm
from attnkit.compat._flash_attn.ops.activations import swiglu
from attnkit.compat._flash_attn.ops.triton import layer_norm as triton_norm
from attnkit.compat._flash_attn.ops.triton.rotary import apply_rotary
from tests.compat.flash_attn.rotation import rotate, tables
from tests.support.accuracy import assert_identical
from tests.support.cases import indices


def test_unpadding_and_padding_undo_each_other():
    x, mask = torch.randn(2, 4, 3, requires_grad=True), torch.tensor([[0, 1, 0, 1], [1, 1, 1, 0]])
    rows, kept, starts, longest, lengths = bert_padding.unpad_input(x, mask)
    assert_identical((kept, starts, lengths), (torch.tensor([1, 3, 4, 5, 6]), indices(0, 2, 5), indices(2, 3)))
    assert_identical(rows, bert_padding.index_first_axis(x.flatten(0, 1), kept))
    padded = bert_padding.pad_input(rows, kept, 2, 4)
    assert_identical((padded, longest), (x * mask[..., None], 3))
    assert_identical(torch.autograd.grad(padded.sum(), x)[0], mask[..., None].expand_as(x).float())


def test_rows_of_concatenated_sequences():
    x, lengths = torch.randn(2, 4, 3), torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    kept = torch.tensor([0, 1, 2, 4, 5, 6, 7])
    wanted = x.flatten(0, 1)[kept], kept, indices(0, 2, 3, 7), 4
    assert_identical(bert_padding.unpad_input_for_concatenated_sequences(x, lengths), wanted)


def test_indexing_with_a_residual_adds_both_gradients():
    x = torch.randn(3, 1, requires_grad=True)
    rows, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    assert torch.autograd.grad(2 * rows.sum() + residual.sum(), x)[0].tolist() == [[1], [1], [3]]


def test_unused_tokens_are_kept_but_not_counted():
    mask, unused = torch.tensor([[1, 1, 0, 0]]), torch.tensor([[0, 0, 1, 0]])
    _, kept, starts, _, lengths = bert_padding.unpad_input(torch.ones(1, 4), mask, unused)
    assert (kept.tolist(), starts.tolist(), lengths.tolist()) == ([0, 1, 2], [0, 3], [2])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offsets", [4, indices(4, 0)], ids=["int", "tensor"])
def test_rotation_padded_packed_and_in_place(interleaved, offsets):
    x, (cos, sin) = torch.randn(2, 5, 2, 8), tables(9, 3)
    starts = torch.as_tensor(offsets).expand(2)
    wanted = torch.stack([rotate(x[b], starts[b] + torch.arange(5), interleaved) for b in range(2)])
    packed = apply_rotary_emb(x.flatten(0, 1), cos, sin, interleaved, False, offsets, indices(0, 5, 9), 5)
    torch.testing.assert_close(packed, torch.cat([wanted.flatten(0, 1)[:9], x[1, 4:]]))
    assert apply_rotary_emb(x, cos, sin, interleaved, True, offsets) is x
    torch.testing.assert_close(x, wanted)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_other_spellings_of_rotation(interleaved):
    x, (cos, sin) = torch.randn(2, 5, 2, 8), tables(5, 3)
    wanted = rotate(x, torch.arange(5), interleaved)
    torch.testing.assert_close(rotary.apply_rotary_emb_torch(x, cos.expand(2, 5, 3), sin, interleaved), wanted)
    torch.testing.assert_close(apply_rotary(x, cos, sin, interleaved=interleaved), wanted)
    torch.testing.assert_close(apply_rotary(wanted, cos, sin, interleaved=interleaved, conjugate=True), x)
    quarter_turn = rotary.apply_rotary_emb_torch(x, torch.zeros(5, 4), torch.ones(5, 4), interleaved)
    torch.testing.assert_close(rotary.rotate_half(x, interleaved), quarter_turn)


@pytest.mark.parametrize(("dtype", "inplace"), [(torch.float32, False), (torch.float32, True), (torch.float64, False)])
def test_rotation_has_gradients_to_its_tables(dtype, inplace):
    leaves = [x.to(dtype).requires_grad_() for x in (torch.randn(2, 5, 8, 2).mT, *tables(7, 3))]
    (x, cos, sin), dout = leaves, torch.randn(2, 5, 2, 8, dtype=dtype)
    outs = apply_rotary_emb(x * 1, cos, sin, False, inplace, 2), rotary.apply_rotary_emb_torch(x, cos[2:], sin[2:])
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out, leaves, dout)) for out in outs])


@pytest.mark.parametrize("inference", [False, True])
def test_tables_may_be_overwritten_before_the_backward_pass(inference):
    with torch.inference_mode(inference):
        cos, sin = tables(5, 3)
    x = torch.randn(2, 5, 2, 8, requires_grad=True)
    loss = apply_rotary_emb(x, cos, sin).square().sum()
    with torch.inference_mode(inference):
        cos.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], 2 * x)


def test_what_the_kernels_do_not_take_is_left_to_pytorch():
    x, (cos, sin) = torch.randn(3, 2, 5, 2, 8), tables(5, 3)
    turn = partial(apply_rotary_emb, cos=cos, sin=sin)
    torch.testing.assert_close(torch.vmap(turn)(x), torch.stack([*map(turn, x)]))
    torch.testing.assert_close(torch.func.jvp(turn, (x[0],), (x[1],))[1], turn(x[1]))
    for gate, up in ((x, x), (x, x[0]), (x.double(), x.double()), (x.bfloat16(), x), (x, 2.0)):
        torch.testing.assert_close(swiglu(gate, up), functional.silu(gate) * up)
    jagged = torch.nested.as_nested_tensor([x[0], x[1, :1]], layout=torch.jagged)
    torch.testing.assert_close(swiglu(jagged, jagged)[0], swiglu(x[0], x[0]))


@pytest.mark.parametrize("kind", ["leaf", "unbound", "inner"])
@pytest.mark.parametrize("parts", [1, 2, 3], ids=["x", "kv", "qkv"])
def test_rotation_in_place_has_gradients_whatever_it_writes_to(parts, kind):
    leaf, (cos, sin) = torch.randn(2, 5, parts, 2, 8, requires_grad=True), tables(7, 3)
    turned = max(parts - 1, 1)
    wanted = torch.stack([rotate(x, torch.arange(2, 7)) if i < turned else x for i, x in enumerate(leaf.unbind(2))], 2)
    dout = torch.randn(leaf.shape)
    (gradient,) = torch.autograd.grad(wanted, leaf, dout)
    x = {"leaf": leaf, "unbound": leaf.clone()[None].unbind()[0], "inner": leaf.clone()}[kind]
    if parts == 1:
        result = apply_rotary_emb(x[:, :, 0], cos, sin, inplace=True, seqlen_offsets=2)[:, :, None]
    else:
        result = (rotary.apply_rotary_emb_kv_, rotary.apply_rotary_emb_qkv_)[parts - 2](x, cos, sin, seqlen_offsets=2)
    torch.testing.assert_close((result, x), (wanted, wanted))
    torch.testing.assert_close(torch.autograd.grad(result, leaf, dout)[0], gradient)


def test_the_rotary_module_takes_three_packings_and_has_gradients():
    module, qkv = RotaryEmbedding(6), torch.randn(2, 5, 3, 2, 8, requires_grad=True)
    q, k, v = qkv.unbind(2)
    wanted = torch.stack([rotate(q, torch.arange(2, 7)), rotate(k, torch.arange(2, 7)), v], dim=2)
    with torch.inference_mode():
        module(qkv.clone(), seqlen_offset=2)
    result = module(qkv.clone(), seqlen_offset=2)
    torch.testing.assert_close(result, wanted)
    torch.testing.assert_close(*(torch.autograd.grad((x * qkv.detach()).sum(), qkv) for x in (result, wanted)))
    torch.testing.assert_close(module(qkv.flatten(2, 3).clone(), None, indices(2, 2), 9, 2), wanted.flatten(2, 3))
    torch.testing.assert_close(module(q.clone(), qkv[:, :, 1:].clone(), 2), (wanted[:, :, 0], wanted[:, :, 1:]))
    assert not module.state_dict()


def test_a_subclass_keeps_its_own_tables_when_compiled():
    class Halved(RotaryEmbedding):
        def _update_cos_sin_cache(self, seqlen, device=None, dtype=None):
            self._cos_cached, self._sin_cached = (table / 2 for table in tables(seqlen, 3))

    qkv = torch.randn(1, 5, 3, 2, 6)
    out = torch.compile(Halved(6), fullgraph=True, backend="eager")(qkv.clone())
    torch.testing.assert_close(out[:, :, 0], rotate(qkv[:, :, 0], torch.arange(5)) / 2)


def test_xpos_scores_depend_on_the_distance_alone_and_decay():
    q, k, _ = RotaryEmbedding(2, scale_base=4)(torch.ones(1, 6, 3, 1, 2))[0, :, :, 0].unbind(1)
    distance = torch.arange(6)[:, None] - torch.arange(6)
    torch.testing.assert_close(q @ k.T, 2 * distance.cos() * (0.4 / 1.4) ** (distance / 4))


def test_plain_norms():
    x, weight, bias = torch.randn(3, 16), torch.randn(16), torch.randn(16)
    rms, centred = functional.rms_norm(x, (16,), weight, 0.5), functional.layer_norm(x, (16,), weight, bias, 0.5)
    torch.testing.assert_close(rms_norm.rms_norm(x, weight, 0.5), rms)
    torch.testing.assert_close(triton_norm.rms_norm_fn(x, weight - 1, None, eps=0.5, zero_centered_weight=True), rms)
    torch.testing.assert_close(layer_norm.layer_norm(x, weight, bias, 0.5), centred)
    for module, wanted in [
        (rms_norm.RMSNorm(16, 0.5), rms),
        (triton_norm.RMSNorm(16, 0.5, dropout_p=0.1), rms),
        (rms_norm.DropoutAddRMSNorm(16, p=0.1, eps=0.5), rms),
        (layer_norm.DropoutAddLayerNorm(16, eps=0.5), centred),
    ]:
        module.eval().load_state_dict({"weight": weight} | ({"bias": bias} if wanted is centred else {}))
        torch.testing.assert_close(module(x), wanted)


@pytest.mark.parametrize("residual_dtype", [None, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("in_fp32", [False, True])
def test_the_sum_keeps_the_dtype_of_the_residual(residual_dtype, in_fp32):
    x, weight = torch.randn(3, 16).bfloat16(), torch.randn(16).bfloat16()
    residual = residual_dtype and torch.randn(3, 16).to(residual_dtype)
    summed = x.float() + (0 if residual is None else residual)
    sum_dtype = residual_dtype or (torch.float32 if in_fp32 else torch.bfloat16)
    wanted = functional.rms_norm(summed, (16,), weight.float(), 1e-6).bfloat16(), summed.to(sum_dtype)
    options = {"prenorm": True, "residual_in_fp32": in_fp32}
    torch.testing.assert_close(rms_norm.dropout_add_rms_norm(x, residual, weight, None, 0.0, 1e-6, **options), wanted)
    targets = [torch.empty_like(tensor) for tensor in wanted]
    triton_norm.rms_norm_fn(x, weight, None, residual, out=targets[0], residual_out=targets[1], **options)
    torch.testing.assert_close(tuple(targets), wanted)


@pytest.mark.usefixtures("compile_only_once")
def test_one_compiled_graph_serves_every_length():
    turn, norm = RotaryEmbedding(8), triton_norm.RMSNorm(8)

    def step(qkv):
        return turn(norm(qkv, qkv))

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (5, 17):
        qkv = torch.randn(2, length, 3, 4, 8)
        assert_identical(compiled(qkv), step(qkv))
