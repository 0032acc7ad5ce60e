"""FlashAttention's seven functions, against the formula."""

import inspect

import pytest
import torch

from attnkit.compat import _flash_attn as drop_in
from attnkit.compat._flash_attn import flash_attn_interface as interface
from tests.support import formula
from tests.support.accuracy import assert_identical
from tests.support.cases import indices

SLOPES = torch.tensor([0.5, 0.2, 0.1, 0.0])
TAIL = (0.0, 0.3, True, (4, 2), 2.0, SLOPES, True, True)
MEANING = {"softmax_scale": 0.3, "win_left": 4, "win_right": 0, "softcap": 2.0, "alibi_slopes": SLOPES}
_TAIL = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
_FOUR = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
PARAMETERS = {
    "flash_attn_func": f"q k v {_TAIL}",
    "flash_attn_kvpacked_func": f"q kv {_TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {_TAIL}",
    "flash_attn_varlen_func": f"q k v {_FOUR} {_TAIL} block_table",
    "flash_attn_varlen_kvpacked_func": f"q kv {_FOUR} {_TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {_TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
    "return_softmax_lse",
}


def expected(q, k, v, **options):
    return formula.flash_attn(q, k, v, precision=torch.float32, **options)


@pytest.mark.parametrize("name", PARAMETERS)
def test_positional_parameters(name):
    parameters = inspect.signature(getattr(drop_in, name)).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == PARAMETERS[name].split()


@pytest.mark.parametrize("packing", ["", "kvpacked_", "qkvpacked_"])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
def test_results_and_gradients_with_arguments_by_position(varlen, packing):
    qkv = torch.randn(*(19,) if varlen else (2, 9), 3, 4, 8, requires_grad=True)
    q, k, v = qkv.unbind(-3)
    tensors = {"": (q, k, v), "kvpacked_": (q, qkv[..., 1:, :, :]), "qkvpacked_": (qkv,)}[packing]
    starts, lengths, layout = indices(0, 7, 7, 19), (), {}
    if varlen:
        lengths = (starts, 12) if packing == "qkvpacked_" else (starts, starts, 12, 12)
        layout = {"layout_q": "TND", "cu_seqlens_q": starts, "cu_seqlens_kv": starts}
    *results, probabilities = getattr(drop_in, f"flash_attn_{varlen}{packing}func")(*tensors, *lengths, *TAIL)
    wanted = expected(q, k, v, **MEANING, **layout)
    torch.testing.assert_close(tuple(results), wanted)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), qkv) for out, _ in (results, wanted)))
    assert probabilities.numel() == 0


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        ({}, {}),
        ({"causal": True}, {"win_right": 0}),
        ({"window_size": torch.tensor([2, 1])}, {"win_left": 2, "win_right": 1}),
        ({"window_size": [-5, 0]}, {"win_right": 0}),
        ({"s_aux": SLOPES.bfloat16()}, {"sinks": SLOPES.bfloat16()}),
    ],
)
def test_masks_are_bottom_right(given, meaning):
    q, (k, v) = torch.randn(2, 5, 4, 8), torch.randn(2, 2, 9, 2, 8)
    torch.testing.assert_close(drop_in.flash_attn_func(q, k, v, **given), expected(q, k, v, **meaning)[0])


def test_tokens_after_the_last_sequence_are_padding():
    x, starts = torch.randn(12, 2, 8), indices(0, 4, 9)
    out = drop_in.flash_attn_varlen_func(x, x, x, starts, starts, torch.tensor(5), 5)
    assert_identical(out[:9], drop_in.flash_attn_varlen_func(x[:9], x[:9], x[:9], starts, starts, 5, 5))
    assert not out[9:].any()


def test_packed_queries_on_pages():
    q, (k, v), table = torch.randn(7, 4, 8), torch.randn(2, 5, 16, 2, 8), indices(3, 1, 0, 4).view(2, 2)
    out = drop_in.flash_attn_varlen_func(q, k, v, indices(0, 6, 7), indices(0, 20, 51), 6, 31, block_table=table)
    lengths = {"cu_seqlens_q": indices(0, 6, 7), "seqused_kv": indices(20, 31)}
    torch.testing.assert_close(out, expected(q, k, v, layout_q="TND", block_table=table, **lengths)[0])


@pytest.mark.parametrize("packed", [False, True])
def test_the_separate_passes_make_a_ring(packed):
    """Each block's backward pass gets the merged result. The first rows see nothing of the second block."""
    q, k, v = (x.requires_grad_() for x in torch.randn(3, *(() if packed else (2,)), 9, 4, 8))
    layout = {"layout_q": "TND", "cu_seqlens_q": indices(0, 9), "cu_seqlens_kv": indices(0, 9)} if packed else {}
    (out, lse), dout = expected(q, k, v, softmax_scale=0.3, softcap=2.0, win_right=5, **layout), torch.randn(q.shape)
    wanted, got = torch.autograd.grad(out, (q, k, v), dout), [torch.zeros_like(q) for _ in range(3)]
    forward, backward = (
        getattr(interface, f"_wrapped_flash_attn_{'varlen_' * packed}{name}") for name in ("forward", "backward")
    )
    lses = []
    for block, right in ((slice(7), 7), (slice(7, 9), 5)):
        keys = [x.detach()[..., block, :, :] for x in (k, v)]
        lengths = (indices(0, 9), indices(0, block.stop - (block.start or 0)), 9, 9) if packed else ()
        tail = *lengths, 0.0, 0.3, False, -1, right, 2.0, None, False
        lses.append(forward(q.detach(), *keys, *tail)[1].nan_to_num(posinf=-torch.inf))
        targets = torch.empty_like(q), *(x[..., block, :, :] for x in got[1:])
        backward(dout, q.detach(), *keys, out.detach(), lse.detach(), *targets, *tail)
        got[0] += targets[0]
    torch.testing.assert_close(torch.logaddexp(*lses), lse)
    torch.testing.assert_close(tuple(got), wanted)


def test_the_packed_forward_pass_uses_only_the_keys_that_it_is_told_to():
    q, (k, v) = torch.randn(3, 2, 8), torch.randn(2, 9, 2, 8)
    used = {"leftpad_k": indices(2), "seqused_k": indices(7)}
    out = interface._flash_attn_varlen_forward(q, k, v, indices(0, 3), indices(0, 9), 3, 9, 0.0, None, True, **used)[0]
    torch.testing.assert_close(out, expected(q[None], k[None, 2:7], v[None, 2:7], win_right=0)[0][0])


def test_a_bad_packing_is_refused():
    with pytest.raises(ValueError, match="qkv has shape"):
        drop_in.flash_attn_qkvpacked_func(torch.ones(1, 2, 2, 1, 8))


@pytest.mark.usefixtures("compile_only_once")
def test_one_compiled_graph_serves_every_length():
    def step(qkv, starts, longest):
        packed = drop_in.flash_attn_varlen_qkvpacked_func(qkv, starts, longest, window_size=(6, 0))
        return packed + drop_in.flash_attn_qkvpacked_func(qkv[None], causal=True)[0]

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for starts, longest in [((0, 7, 9, 10, 19), 9), ((0, 20, 25, 31, 33, 40), 20)]:
        arguments = torch.randn(starts[-1], 3, 4, 8), indices(*starts), longest
        assert_identical(compiled(*arguments), step(*arguments))
