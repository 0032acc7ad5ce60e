"""The attention, feed-forward and loss modules, against PyTorch's."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional

from attnkit.compat._flash_attn.losses.cross_entropy import CrossEntropyLoss
from attnkit.compat._flash_attn.modules import mha, mlp
from attnkit.compat._flash_attn.ops import activations
from attnkit.compat._flash_attn.ops.fused_dense import FusedDense
from tests.compat.flash_attn.rotation import rotate
from tests.support.cases import indices


def assert_same_with_gradients(got, wanted, x):
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (got, wanted)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_self_attention_padded_and_packed(kv_heads, flash, causal):
    layer = mha.MHA(32, 4, kv_heads, causal=causal, use_flash_attn=flash, checkpointing=causal)
    x, kept = torch.randn(2, 6, 32, requires_grad=True), torch.arange(6) >= torch.tensor([[2], [0]])
    q, k, v = layer.Wqkv(x).unflatten(-1, (-1, 8)).transpose(1, 2).split([4, kv_heads, kv_heads], 1)
    visible = kept[:, None, None] & torch.ones(6, 6, dtype=torch.bool).tril(0 if causal else 6)
    out = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    got = layer(x[kept], cu_seqlens=indices(0, 4, 10), max_seqlen=6) if flash else layer(x, key_padding_mask=kept)[kept]
    assert_same_with_gradients(got, layer.out_proj(out.transpose(1, 2).flatten(2))[kept], x)


def test_cross_attention():
    layer, stock = mha.MHA(32, 4, cross_attn=True, return_residual=True), nn.MultiheadAttention(32, 4, batch_first=True)
    joined = {f"in_proj_{p}": torch.cat([getattr(layer.Wq, p), getattr(layer.Wkv, p)]) for p in ("weight", "bias")}
    stock.load_state_dict(joined | layer.out_proj.state_dict(prefix="out_proj."))
    x, memory = torch.randn(2, 3, 32), torch.randn(2, 5, 32)
    torch.testing.assert_close(layer(x, memory), (stock(x, memory, memory)[0], x))


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_rotary_attention_with_and_without_a_cache(kv_heads):
    layer, x = mha.MHA(32, 4, kv_heads, causal=True, layer_idx=0, rotary_emb_dim=6), torch.randn(2, 6, 32)
    x.requires_grad_()
    q, k, v = layer.Wqkv(x).unflatten(-1, (-1, 8)).split([4, kv_heads, kv_heads], 2)
    q, k, v = (y.transpose(1, 2) for y in (rotate(q, torch.arange(6)), rotate(k, torch.arange(6)), v))
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    wanted = layer.out_proj(out.transpose(1, 2).flatten(2))
    assert_same_with_gradients(layer(x), wanted, x)
    state = SimpleNamespace(max_seqlen=8, max_batch_size=3, batch_size_offset=1, key_value_memory_dict={})
    for start, end, lengths in ((0, 4, None), (4, 5, None), (5, 6, indices(5, 5))):
        state.seqlen_offset, state.lengths_per_sample = start, lengths
        torch.testing.assert_close(layer(x[:, start:end], inference_params=state), wanted[:, start:end])


def test_alibi_slopes():
    assert mha.get_alibi_slopes(6) == [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]


def test_feed_forward_layers():
    x = torch.randn(3, 12)
    for layer, hidden, activate in [
        (mlp.Mlp(12), 48, functional.gelu),
        (mlp.FusedMLP(12), 48, nn.GELU("tanh")),
        (mlp.FusedMLP(12, 20, activation="sqrelu"), 20, lambda y: y * y * (y > 0)),
        (mlp.GatedMlp(12), 128, functional.glu),
        (
            mlp.GatedMlp(12, activation=functional.silu, multiple_of=5),
            35,
            lambda y: activations.swiglu(y[:, 35:], y[:, :35]),
        ),
    ]:
        assert layer.fc2.weight.shape == (12, hidden)
        torch.testing.assert_close(layer(x), layer.fc2(activate(layer.fc1(x))))
    dense = FusedDense(12, 5, return_residual=True)
    torch.testing.assert_close(dense(x), (x @ dense.weight.T + dense.bias, x))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction):
    logits, labels = torch.randn(4, 9, requires_grad=True), torch.tensor([8, 2, 0, 2])
    loss, z_loss = CrossEntropyLoss(0, reduction, 0.1, 0.7, 0.01, return_z_loss=True)(logits, labels)
    z = 0.01 * (0.7 * logits).logsumexp(1).square() * (labels != 0)
    z = {"mean": z.sum() / 3, "sum": z.sum(), "none": z}[reduction]
    wanted = functional.cross_entropy(0.7 * logits, labels, ignore_index=0, reduction=reduction, label_smoothing=0.1)
    assert_same_with_gradients(loss, wanted + z, logits)
    torch.testing.assert_close(z_loss, z)
    with pytest.raises(ValueError, match="labels holds 9"):
        CrossEntropyLoss()(logits, labels + 1)


def test_cross_entropy_with_the_classes_split_over_ranks():
    logits, labels, store = torch.randn(3, 8, requires_grad=True), torch.tensor([7, -100, 1]), distributed.HashStore()

    def on_rank(rank):
        group = distributed.ProcessGroupGloo(store, rank, 2)
        loss = CrossEntropyLoss(label_smoothing=0.1, process_group=group)(logits.chunk(2, 1)[rank], labels)
        return loss, torch.autograd.grad(loss, logits)[0]

    with ThreadPoolExecutor(2) as pool:
        losses, gradients = zip(*pool.map(on_rank, range(2)), strict=True)
    wanted = functional.cross_entropy(logits, labels, label_smoothing=0.1)
    torch.testing.assert_close((*losses, sum(gradients)), (wanted, wanted, *torch.autograd.grad(wanted, logits)))
