"""PyTorch's conventions, what the functions capture, and bad input."""

import inspect
import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import flex_attention as pytorchs

import attnkit
from attnkit.runtime import kernel
from tests.support import flex
from tests.support.accuracy import assert_identical
from tests.support.memory import guarded

CAP = 2.0


def inputs(**sizes):
    return flex.tokens(**{"kv_heads": 4} | sizes)


def assert_right(tokens, *mods):
    torch.testing.assert_close(attnkit.flex_attention(*tokens, *mods), flex.formula(*tokens, *mods)[0].float())


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="it had no return_aux")
def test_the_signature_and_the_results_are_pytorchs(monkeypatch):
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(module.flex_attention).parameters.values()]
        for module in (attnkit, pytorchs)
    )
    assert ours == theirs
    query, key, value = flex.tokens()
    query, key, value = query.transpose(1, 2).contiguous().transpose(1, 2), key[:1], value[:1]
    mask = pytorchs.create_block_mask(lambda b, h, i, j: j < i - b, 2, None, 75, 150, "cpu", BLOCK_SIZE=32)
    call = query, key, value, flex.alibi(torch.rand(4)), mask, 0.3, True
    out, aux = attnkit.flex_attention(*call, return_aux=pytorchs.AuxRequest(lse=True, max_scores=True))
    monkeypatch.setattr(pytorchs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    expected, expected_aux = pytorchs.flex_attention(*call, return_aux=pytorchs.AuxRequest(lse=True))
    torch.testing.assert_close((out, aux.lse), (expected, expected_aux.lse), check_stride=True)
    positions = flex.grid(2, 4, 75, 150)
    scores = call[3](query @ key.repeat_interleave(2, 1).mT * 0.3, *positions)
    torch.testing.assert_close(aux.max_scores, scores.where(mask.mask_mod(*positions), -math.inf).amax(-1))
    assert attnkit.flex_attention(*call, return_aux=pytorchs.AuxRequest())[1] == (None, None)


def test_a_gpu_goes_to_pytorchs_function(monkeypatch):
    monkeypatch.setattr(pytorchs, "flex_attention", lambda *arguments: arguments)
    with attnkit.backend("triton"):
        assert attnkit.flex_attention(*inputs(), scale=2.0)[3:] == (None, None, 2.0, False, False, None)


def test_autocast_narrows_the_inputs():
    with torch.autocast("cpu"), attnkit.backend("reference"):
        assert attnkit.flex_attention(*inputs()).dtype is torch.bfloat16


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_no_pairs(sizes):
    leaves = [x.requires_grad_() for x in inputs(**sizes)]
    out, lse = attnkit.flex_attention(*leaves, flex.softcap(2.0), return_lse=True)
    assert lse.isneginf().all()
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_the_lists_decide_outside_edge_blocks():
    """Whole blocks are not masked, and unlisted ones are hidden, whatever `mask_mod` says. They may change in place."""
    tokens, mask = inputs(queries=64, keys=64), flex.block_mask(flex.causal, 1, 1, 64, 64)
    mask.mask_mod = lambda b, h, i, j: i < j
    as_listed = SimpleNamespace(mask_mod=lambda b, h, i, j: (i // 32 > j // 32) | (i // 32 == j // 32) & (i < j))
    torch.testing.assert_close(
        attnkit.flex_attention(*tokens, None, mask), flex.formula(*tokens, None, as_listed)[0].float()
    )
    mask.kv_num_blocks.zero_()
    assert not attnkit.flex_attention(*tokens, None, mask)[:, :, :32].any()


def test_what_is_captured_may_change_without_a_compile(monkeypatch):
    tokens, layer = inputs(), SimpleNamespace(table=torch.randn(4, 300), shift=150)

    def call(width):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score / CAP + layer.table[h, q_idx - kv_idx + layer.shift]

        assert_right(tokens, score_mod, flex.block_mask(flex.sliding_window(width), 1, 1, 75, 150))

    for _ in range(3):  # until it is replayed
        call(40)
    loaded = len(kernel._loaded)
    layer.table.neg_()
    call(40)
    layer.table, layer.shift = torch.randn(400, 4).T, 200
    call(9)
    monkeypatch.setitem(globals(), "CAP", 0.7)
    call(9)
    assert len(kernel._loaded) == loaded


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("offset", [-(2**28), -170, -1, 0, 17, 2**28])
def test_an_index_is_wrapped_and_then_clamped(side, offset):
    tokens, table = inputs(), guarded(torch.randn(3, 41), side).requires_grad_()

    def clamped(score, b, h, q_idx, kv_idx):
        return score + table[h.clamp(max=2), (q_idx - kv_idx + offset).clamp(-41, 40)]

    out = attnkit.flex_attention(*tokens, lambda score, b, h, i, j: score + table[h, i - j + offset])
    expected = flex.formula(*tokens, clamped)[0].float()
    found, wanted = ((x, *torch.autograd.grad(x.sum(), table)) for x in (out, expected))
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-4)


def test_a_hidden_pair_may_have_any_derivative():
    tokens, mask = inputs(), flex.block_mask(flex.causal, 1, 1, 75, 150)
    gain = torch.tensor(0.5, requires_grad=True)

    def gradient(function, distance):
        out = function(*tokens, lambda score, b, h, i, j: score * gain * distance(i - j).sqrt(), mask, return_lse=True)
        return torch.autograd.grad(out[0].sum(), gain)

    expected = gradient(flex.formula, torch.abs)
    torch.testing.assert_close(gradient(attnkit.flex_attention, lambda x: x), expected, atol=1e-3, rtol=1e-4)


def test_inside_a_compiled_function():
    tokens, mask = inputs(), flex.block_mask(flex.sliding_window(40), 1, 1, 75, 150)

    def layer(query, slopes):
        return attnkit.flex_attention(query * 2, *tokens[1:], flex.alibi(slopes * 3), mask) + 1

    compiled = torch.compile(layer, backend="aot_eager")
    for _ in range(2):
        slopes = torch.rand(4, requires_grad=True)
        outs = compiled(tokens[0], slopes), layer(tokens[0], slopes)
        assert_identical(*((out, *torch.autograd.grad(out.sum(), slopes)) for out in outs))


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


TABLE = torch.randn(4, 150, requires_grad=True)


@pytest.mark.parametrize(
    "score_mod",
    [lambda s, *_: StraightThrough.apply(s), lambda s, b, h, i, j: s + torch.no_grad()(lambda: TABLE[h])()[j]],
    ids=["autograd.Function", "an index without gradients"],
)
def test_a_derivative_that_cannot_be_seen_is_refused(score_mod):
    query, key, value = inputs()
    with attnkit.backend("reference"):
        out = attnkit.flex_attention(query.requires_grad_(), key, value, score_mod)
    with pytest.raises(NotImplementedError, match=r"autograd\.Function or no_grad"):
        out.sum().backward()


def test_a_custom_operator_is_not_taken_for_its_namesake():
    library = torch.library.Library("attnkit_tests", "FRAGMENT")
    library.define("exp(Tensor x) -> Tensor")
    with pytest.raises(NotImplementedError, match="uses attnkit_tests::exp"):
        attnkit.flex_attention(*inputs(), lambda s, *_: torch.ops.attnkit_tests.exp(s))


def test_decoding_with_a_slice_of_a_mask():
    tokens, position = inputs(queries=1), torch.tensor([70])
    row = flex.block_mask(flex.causal, 1, 1, 150, 150)[:, :, position // 32]
    if row.mask_mod is not pytorchs.noop_mask:  # as it is in older versions
        with pytest.raises(RuntimeError, match="sliced BlockMask"):
            attnkit.flex_attention(*tokens, None, row)
    row.mask_mod, row.seq_lengths = lambda b, h, i, j: i + position >= j, (1, 150)
    assert_right(tokens, None, row)


@pytest.mark.parametrize(
    ("score_mod", "error", "words"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), NotImplementedError, "score_mod uses lgamma"),
        (lambda s, b, h, i, j: s.cumsum(0), NotImplementedError, "score_mod uses cumsum"),
        (lambda s, b, h, i, j: s.item(), NotImplementedError, "uses item"),
        (lambda s, b, h, i, j: s if i > j else -s, NotImplementedError, "control flow"),
        (lambda s, b, h, i, j: s + [1, 2, 3, 4][h], NotImplementedError, "as a Python number"),
        (lambda s, b, h, i, j: s + torch.ones(4, 2)[h], ValueError, r"returns a tensor of shape \(2,\)"),
        (lambda s, b, h, i, j: s + TABLE[h].sum(), NotImplementedError, "uses sum .* 1 to 64 entries"),
        (lambda s, b, h, i, j: s + TABLE[h, :3].max(-1)[0], NotImplementedError, "uses max .*amax"),
        (lambda s, b, h, i, j: s + torch.as_tensor(i), NotImplementedError, "as_tensor"),
        (lambda s, b, h, i, j: torch.nn.Embedding(4, 1, max_norm=1)(h), NotImplementedError, "max_norm"),
        (lambda s, b, h, i, j: s + torch.ones(4)[s], NotImplementedError, "index must be an integer"),
        (lambda s, b, h, i, j: s + torch.ones(4).to(torch.float8_e5m2)[h], NotImplementedError, "float8_e5m2"),
        (lambda s, b, h, i, j: s & 1, NotImplementedError, "bitwise_and"),
        (lambda s, b, h, i, j: s + torch.ones(0)[h], ValueError, "score_mod's tensor 0 has shape"),
        (lambda s, b, h, i, j: s + torch.ones(4, device="meta")[h], ValueError, "score_mod's tensor 0 is on meta"),
        (lambda s, b, h, i, j: None, ValueError, "must return one number"),
        (flex.causal, ValueError, r"must be a function of \(score, b, h, q_idx, kv_idx\)"),
    ],
)
def test_a_bad_function_is_named(score_mod, error, words):
    with pytest.raises(error, match=words):
        attnkit.flex_attention(*inputs(), score_mod)


@pytest.mark.parametrize(
    ("field", "change", "words"),
    [
        ("seq_lengths", lambda _: (75, 149), "created for a smaller length"),
        ("seq_lengths", lambda _: (76, 150), "created for a larger length"),
        ("BLOCK_SIZE", lambda _: (0, 32), "BLOCK_SIZE"),
        ("kv_num_blocks", lambda x: x + 5, "kv_num_blocks holds 6"),
        ("kv_num_blocks", lambda x: x.expand(1, 3, 3), r"must be \(2 or 1, 4 or 1, 3\)"),
        ("kv_indices", lambda x: x - 1, "kv_indices holds -1"),
        ("kv_indices", lambda x: x.float(), "kv_indices has dtype"),
        ("full_kv_indices", lambda x: x + 9, "full_kv_indices holds 9"),
        ("kv_indices", lambda x: x * 0, "repeats a block"),
        ("mask_mod", lambda _: lambda b, h, i, j: i - j, "must return a bool"),
    ],
)
def test_a_bad_block_mask_is_named(field, change, words):
    mask = flex.block_mask(flex.causal, 1, 1, 75, 150)
    setattr(mask, field, change(getattr(mask, field)))
    with pytest.raises(ValueError, match=words):
        attnkit.flex_attention(*inputs(), None, mask)


def test_the_usual_mistakes_get_a_remedy():
    mask = flex.block_mask(flex.causal, 1, 1, 75, 150)
    with pytest.raises(ValueError, match="Pass the mask as block_mask="):
        attnkit.flex_attention(*inputs(), mask)
    with pytest.raises(ValueError, match="create_block_mask makes one"):
        attnkit.flex_attention(*inputs(), block_mask=flex.causal)
    with pytest.raises(ValueError, match=r"transpose the tensors to \(B, H, L, E\)"):
        attnkit.flex_attention(*torch.zeros(3, 1, 75, 4, 16), block_mask=mask)


@pytest.mark.parametrize(
    "program", ["[", "[]", '[["add","f",[0,0],null]]', '[["scalar","f",[],3]]', '[["load","f",[],0]]']
)
def test_the_operator_checks_its_programs(program):
    with pytest.raises(ValueError, match="score_mod"):
        torch.ops.attnkit.flex_attention(*inputs(), None, None, None, program, "", 0, 1, 1, 1.0, False)
