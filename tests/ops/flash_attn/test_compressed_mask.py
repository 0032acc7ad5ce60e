"""A mask of (2048, 2048) in the causal and band modes: Ascend's triangle, or at 2048 tokens an explicit mask."""

import pytest
import torch

import attnkit
from attnkit.ops.flash_attn import compressed_mask
from tests.support.accuracy import assert_identical, attend
from tests.support.cases import indices

SIZE = 2048
TRIANGLE = torch.ones(SIZE, SIZE, dtype=torch.bool).triu(1)
CAUSAL, BAND = {"mask_mode": "causal"}, {"mask_mode": "band", "win_left": 5, "win_right": 3}


def two_documents():
    mask = torch.zeros(SIZE, SIZE, dtype=torch.bool)
    mask[SIZE // 2 :, : SIZE // 2] = True
    return mask


def padded(queries=SIZE, keys=SIZE, **used):
    call = {name: torch.randn(1, tokens, 1, 16) for name, tokens in zip("qkv", (queries, keys, keys), strict=True)}
    return call | {f"seqused_{side}": indices(length) for side, length in used.items()}


def packed(longest=SIZE):
    starts = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), indices(0, 1030, 1030 + longest))
    return {name: torch.randn(1030 + longest, 1, 16) for name in "qkv"} | starts | {"layout_q": "TND"}


def paged(keys=SIZE):
    pages = {name: torch.randn(17, 128, 1, 16) for name in "kv"}
    return padded(kv=keys) | pages | {"block_table": torch.randperm(17)[None]}


READ = {
    "padded": padded,
    "padded, partly in use": lambda: padded(q=1500, kv=1500),
    "padded further": lambda: padded(SIZE + 1, SIZE + 9, q=SIZE, kv=SIZE),
    "packed": packed,
    "paged": paged,
}
UNREAD = {
    "fewer queries": lambda: padded(SIZE - 1),
    "more keys": lambda: padded(keys=SIZE + 1),
    "packed, shorter": lambda: packed(SIZE - 1),
    "packed, longer": lambda: packed(SIZE + 1),
    "paged, longer": lambda: paged(SIZE + 1),
}


def check_contents_decide(call):
    """The same tensor changes between calls, in a way that its version counter does not see."""
    mask, plain = TRIANGLE.to(torch.int8) * -3, attend(call)
    assert_identical(attend(call, attn_mask=mask), plain)
    mask.numpy()[:] = two_documents()
    masked = attend(call, attn_mask=mask)
    torch.testing.assert_close(masked, attend(call, attn_mask=mask[None]))
    assert not torch.equal(masked[0], plain[0])


@pytest.mark.parametrize("mode", [CAUSAL, BAND], ids=["causal", "band"])
@pytest.mark.parametrize("make", READ.values(), ids=READ)
def test_at_2048_tokens_it_applies_unless_it_is_the_triangle(make, mode):
    check_contents_decide(make() | mode)


def test_on_each_backend(backend):
    check_contents_decide(padded() | BAND)


def test_where_the_host_cannot_read_it(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(compressed_mask, "checks_contents", lambda _: False)
    with attnkit.backend("triton"):
        check_contents_decide(padded() | BAND)
    assert [bool(compressed_mask.differs_from_triangle(x)) for x in (TRIANGLE * 3, two_documents())] == [False, True]


@pytest.mark.parametrize("make", UNREAD.values(), ids=UNREAD)
def test_at_other_lengths_it_is_not_read(make):
    call = make() | BAND
    assert_identical(attend(call, attn_mask=two_documents()), attend(call))


@pytest.mark.parametrize("make", [padded, packed])
def test_a_compiled_graph_and_its_gradients_follow_the_contents(make, compile_only_once):
    def results(run, mask):
        out = run(**call, attn_mask=mask)
        return out, torch.autograd.grad(out.sin().sum(), inputs)

    call = make() | BAND
    inputs = [call[name].requires_grad_() for name in "qkv"]
    compiled = torch.compile(attnkit.flash_attn, fullgraph=True, backend="aot_eager")
    for mask, meaning in ((TRIANGLE, None), (two_documents(), two_documents()[None])):
        assert_identical(results(compiled, mask), results(attnkit.flash_attn, meaning))


def test_unpad_flash_attention_reads_a_mask_of_its_compressed_shape_that_covers_the_keys():
    q, mask = torch.randn(128, 1, 16), two_documents()[960:1088, 960:1088]
    out = attnkit.unpad_flash_attention(q, q, q, kv_seq_len=[128], mask=mask, is_triu_mask=True)
    torch.testing.assert_close(out, attnkit.flash_attn(*[q[None]] * 3, attn_mask=mask, **CAUSAL)[0])
