"""Every type with every storage, and the ways in which keys go unused."""

import math

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.memory import STRIDES, guarded, map_tensors
from tests.support.unpad import STORAGES, Batch, batch_of, check_unpad

FORMS = [
    pytest.param(kind, {"storage": storage, **layout}, id=f"{kind}-{storage}-{name}")
    for kind, storages in STORAGES.items()
    for storage in storages
    for name, layout in (("heads", {}), ("flat", {"flat": True}), ("bnsd", {"bnsd": True}))
    if kind != "razor_fusion" and (kind, name) != ("prefix_cache", "bnsd")
]
ONE_OF_EACH_STORAGE = ["encoder", "nd", "relay", "prefix_cache"]


@pytest.mark.parametrize(("kind", "layout"), FORMS)
def test_every_type_reads_each_of_its_shapes(kind, layout):
    batch = batch_of(kind, **layout)
    check_unpad(batch.call() | batch.mask("alibi") if kind == "alibi" else batch.call())


@pytest.mark.parametrize("kind", [*ONE_OF_EACH_STORAGE, "mla"])
def test_each_storage_in_each_dtype(backend, kind, many_rows, dtype):
    check_unpad(batch_of(kind, many_rows, dtype=dtype).call() | {"mask_type": "causal_mask"})


@pytest.mark.parametrize("kind", ONE_OF_EACH_STORAGE)
def test_a_skipped_sequence_keeps_its_rows_and_keys_and_gives_zeros(backend, kind, many_rows):
    batch = batch_of(kind, many_rows)
    call = batch.call() | {"batch_run_status": [0, 1, 2]}
    call["q"][: batch.queries[0]] = math.nan
    assert not check_unpad(call)[: batch.queries[0]].any()


def test_the_table_of_a_skipped_sequence_is_not_read(backend):
    call = batch_of("prefix_cache").call() | {"batch_run_status": [0, 1, 1]}
    call["block_table"][0] = 999
    check_unpad(call)


@pytest.mark.parametrize("storage", ["padded", "list"])
def test_a_sequence_without_keys_gives_zeros(backend, storage):
    out = check_unpad(Batch("dynamic_batch", (3, 2, 0), (0, 5, 0), storage=storage).call())
    assert not out[:3].any()


@pytest.mark.parametrize("kind", ["nd", "decoder", "relay", "prefix_cache"])
def test_kv_heads_have_lengths_and_diagonals_of_their_own(backend, kind, many_rows):
    keys = (70, 41, 3, 9, 35, 60) if kind in ("relay", "prefix_cache") else (0, 70, 9, 0, 35, 3)
    batch = batch_of(kind, many_rows, keys=keys)
    check_unpad(batch.call() | batch.mask("norm") | {"is_triu_mask": True})
    check_unpad(batch.call() | batch.mask("alibi_compress_sqrt"))


def test_compress_head_with_a_length_for_each_sequence_changes_nothing():
    call = batch_of("decoder").call()
    assert_identical(attnkit.unpad_flash_attention(**call | {"compress_head": True}), check_unpad(call))


def test_a_ring_gives_what_the_whole_history_gives_through_a_window(backend, many_rows):
    window, batch = 20, batch_of("decoder", many_rows)
    call = batch.call() | {"mask_type": "swa_norm", "window_size": window}
    rings = {side: torch.full_like(call[side][:, :window], math.nan) for side in "kv"}
    for side, ring in rings.items():
        for b, length in enumerate(batch.keys):
            for token in range(length):
                ring[b, token % window] = call[side][b, token]
    torch.testing.assert_close(check_unpad(call | rings | {"cache_type": "cycle"}), check_unpad(call))


@pytest.mark.parametrize("kind", ["nd", "relay"])
def test_a_ring_means_nothing_outside_the_decoder_types(kind):
    call = batch_of(kind).call() | {"mask_type": "swa_norm", "window_size": 20}
    assert_identical(attnkit.unpad_flash_attention(**call, cache_type="cycle"), check_unpad(call))


@pytest.mark.parametrize("layout", STRIDES)
def test_any_strides(backend, many_rows, layout):
    for kind in ("nd", "relay"):
        batch = batch_of(kind, many_rows, flat=True, storage="layers" if kind == "nd" else None)
        check_unpad(map_tensors(STRIDES[layout], batch.call() | batch.mask("norm") | batch.logn()))


def test_each_tensor_of_a_list_has_strides_of_its_own(backend, many_rows):
    call = batch_of("nd", many_rows, storage="list").call()
    for layouts in (("contiguous", "gaps between rows", "outer axes reversed"), list(STRIDES)[2:5]):
        lists = {name: call[name] for name in ("k_tensor_list", "v_tensor_list")}
        check_unpad(call | {name: [STRIDES[y](x) for x, y in zip(lists[name], layouts, strict=True)] for name in lists})


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("kind", ONE_OF_EACH_STORAGE)
def test_nothing_outside_the_tensors_is_read(backend, kind, many_rows, side):
    batch = batch_of(kind, many_rows)
    for form in ("look_ahead", "alibi_compress_128"):
        call = batch.call() | batch.mask(form) | batch.logn()
        call["mask"] = call["mask"][..., : sum(batch.queries) if form == "look_ahead" else max(batch.keys), :]
        fenced = map_tensors(lambda x: guarded(x.contiguous(), side), call)
        assert_identical(attnkit.unpad_flash_attention(**fenced), attnkit.unpad_flash_attention(**call))


@pytest.mark.parametrize("kind", ONE_OF_EACH_STORAGE)
def test_nothing_but_the_result_is_allocated(kind):
    batch = batch_of(kind, storage="layers" if kind == "nd" else None)
    call = batch.call() | {"mask_type": "swa_compress", "window_size": 9}
    with attnkit.backend("cpu"), torch.profiler.profile(profile_memory=True) as profile:
        out = attnkit.unpad_flash_attention(**call)
    assert [event.cpu_memory_usage for event in profile.events() if event.self_cpu_memory_usage > 0] == [out.nbytes]


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ({"q": (0, 4, 8), "k": (0, 2, 8), "v": (0, 2, 5), "kv_seq_len": []}, (0, 4, 5)),
        ({"q": (0, 4, 8), "k": (3, 2, 8), "v": (3, 2, 5), "q_seq_len": [0], "kv_seq_len": [3]}, (0, 4, 5)),
        ({"q": (2, 32), "k": (0, 16), "v": (0, 10), "q_seq_len": [2], "kv_seq_len": [0], "head_size": 4}, (2, 20)),
        ({"q": (0, 4, 8), "k": (0, 9, 16), "v": (0, 9, 10), "kv_seq_len": [], "type": "decoder"}, (0, 4, 5)),
        ({"q": (0, 4, 8), "k_tensor_list": [], "v_tensor_list": [], "kv_seq_len": [], "type": "decoder"}, (0, 4, 8)),
    ],
)
def test_empty_batches(backend, call, shape):
    call = {name: torch.ones(x) if isinstance(x, tuple) else x for name, x in call.items()}
    assert_identical(attnkit.unpad_flash_attention(**call), torch.zeros(shape))
