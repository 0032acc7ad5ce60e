"""The paths that depend on the GPU: its table of tiles, its processors, its instructions and its shared memory."""

import pytest
import torch
from triton import OutOfResources

import attnkit
from attnkit.backends.triton import tiles
from attnkit.backends.triton.attention import launcher
from attnkit.backends.triton.gpu import Launch
from tests.support.accuracy import assert_identical, attend, check_attention
from tests.support.cache_writes import FP8, assert_same_bits, copied, make_call
from tests.support.cases import Case

LATENT = Case((1,), (150,), 1, 16, head_size=576, layout_kv="PA_BBND", page_size=64, dtype=torch.bfloat16)


@pytest.fixture
def launches(monkeypatch):
    """The grid and the arguments of each launch of the attention kernel."""
    seen = []

    def spy(gpu, kernel, grid, *arguments, **options):
        seen.append((grid, *arguments))
        return Launch(gpu, kernel, grid, *arguments, **options)

    monkeypatch.setattr(launcher, "Launch", spy)
    return seen


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0)], ids=str)
def test_each_architectures_tiles(change_gpu, launches, capability):
    change_gpu(capability=capability, processors=100, tiles=tiles.table_for(capability))
    case = Case((150, 9), (600, 20), 1, 1, head_size=128, dtype=torch.bfloat16, options={"mask_mode": "causal"})
    check_attention(case.call(layout_q="TND"))
    check_attention(case.call(q_lengths=(1, 1), group=4, layout_kv="PA_BBND", page_size=64))
    (*_, k_descriptor, _), ((_, splits), *_) = launches
    assert (k_descriptor is not None, splits) == (capability == (9, 0), 2)


@pytest.mark.parametrize("layouts", [("BSND", "BSND"), ("BNSD", "PA_BNBD"), ("TND", "TND")], ids="-".join)
def test_the_tensor_memory_accelerator_changes_no_bit(change_gpu, launches, layouts):
    case = Case((70, 40), (130, 260), 2, head_size=56, dtype=torch.float16, page_size=128, spare=1)
    call = case.call(layout_q=layouts[0], layout_kv=layouts[1])
    expected = check_attention(call)
    change_gpu(capability=(8, 0))
    with attnkit.backend("triton", isa=str(layouts)):
        assert_identical(attend(call), expected)
    assert [v_descriptor is None for *_, v_descriptor in launches] == [False, True]


def test_v_is_taken_from_the_block_of_k_only_if_it_starts_there(triton_backend, launches):
    call = LATENT.call()
    for first in (0, 64):
        check_attention(call, v=call["k"][..., first : first + 512])
    assert [bool(kv.v_in_k) for _, _, _, kv, *_ in launches] == [True, False]


def test_float8_without_its_instructions(change_gpu):
    change_gpu(capability=(8, 0))
    v = torch.arange(256, dtype=torch.uint8).view(FP8).view(1, 1, 1, 256)
    one = torch.ones(1)
    out = attnkit.flash_attn(torch.zeros(1, 1, 1, 256).half(), torch.zeros_like(v), v, k_scale=one, v_scale=one)
    assert_identical(out, v.half())
    call = make_call(FP8, 2)
    with attnkit.backend("reference"):
        attnkit.write_kv_cache(**(expected := copied(call)))
    attnkit.write_kv_cache(**call)
    assert_same_bits(call, expected)


@pytest.mark.parametrize("most_keys", [32, 0])
def test_tiles_shrink_until_they_fit(monkeypatch, triton_backend, most_keys):
    def refusing(gpu, kernel, grid, batch, queries, kv, *arguments, **options):
        def refuse(operands):
            raise OutOfResources(2, 1, "shared memory")

        fits = most_keys >= kv.BLOCK_N.value
        return Launch(gpu, kernel, grid, batch, queries, kv, *arguments, **options) if fits else refuse

    monkeypatch.setattr(launcher, "Launch", refusing)
    if most_keys:
        check_attention(LATENT.call())
    else:
        with pytest.raises(NotImplementedError, match="exceed the GPU's shared memory"):
            attend(LATENT.call())


def test_splits_keep_their_row_sums_beside_huge_scores(triton_backend, launches):
    call = Case((1,), (700,), 1, 1, head_size=128, dtype=torch.float16).call()
    call["q"].fill_(2048), call["k"].fill_(2048)
    out, _ = attend(call, softmax_scale=2.0)
    torch.testing.assert_close(out, call["v"].double().mean(1, keepdim=True).half())
    assert launches[0][0] == (1, 2)


def test_more_states_than_one_kernel_takes(triton_backend):
    outs, lses = list(torch.randn(35, 3, 2, 8)), list(torch.randn(35, 2, 3))
    with attnkit.backend("reference"):
        expected = attnkit.merge_attention_states(outs, lses)
    torch.testing.assert_close(attnkit.merge_attention_states(outs, lses), expected)


def test_the_last_of_distant_tokens_keeps_a_slot_and_a_position(triton_backend):
    call = make_call(torch.int8, 1, heads=1, size=8, slots=[3, 4, *[-1] * 1100, 3, 7])
    call["positions"][-1] = call["positions"][1]
    with attnkit.backend("reference"):
        attnkit.write_kv_cache(**(expected := copied(call)))
    attnkit.write_kv_cache(**call)
    for name in ("k_cache", "k_scale"):
        torch.testing.assert_close(call[name], expected[name])


def test_a_list_may_begin_with_an_empty_tensor_of_another_dtype(triton_backend):
    keys = [torch.empty(0), torch.randn(9, 1, 16).half()]
    call = {"type": "decoder", "k_tensor_list": keys, "v_tensor_list": keys, "kv_seq_len": [0, 9]}
    out = attnkit.unpad_flash_attention(torch.zeros(2, 1, 16).half(), **call)
    torch.testing.assert_close(out[1], keys[1].mean(0))
