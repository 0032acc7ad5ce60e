import importlib
from dataclasses import replace

import pytest
import torch

import attnkit
from attnkit.bench.catalogue import CLIFFS, SPEEDUPS, WORKLOADS
from attnkit.bench.peers import ATTNKIT, PEERS
from attnkit.bench.worker import Runner
from attnkit.bench.workloads.attention import (
    AttentionWorkload,
    Int8Prefill,
    QuantisedDecode,
    Razor,
    SharedPrefix,
    Unpad,
)
from attnkit.bench.workloads.indexer import IndexerWorkload
from attnkit.bench.workloads.key_lists import ListedAttention
from attnkit.bench.workloads.linear import LinearWorkload
from attnkit.bench.workloads.masks import MaskedAttention, MaskedTraining, visible
from attnkit.samples import FORMATS, ShuffledPages, distance

SMALL = [
    AttentionWorkload((70,) * 2, 4, 2, 32, causal=True),
    AttentionWorkload((37, 5, 90), 4, 2, 32, causal=True),
    AttentionWorkload((40,) * 2, 3, 3, 32),
    AttentionWorkload((300,), 4, 2, 32, causal=True, window=9),
    AttentionWorkload((70,) * 2, 4, 2, 32, causal=True, page_size=16),
    AttentionWorkload((70,) * 2, 6, 2, 32, decode=True, page_size=16),
    AttentionWorkload((70, 20), 6, 2, 32, decode=True, causal=True, window=30, page_size=16),
    AttentionWorkload((200, 20, 33), 4, 2, 32, new_tokens=(150, 1, 3), causal=True, page_size=16),
    AttentionWorkload((70,) * 2, 4, 2, 32, new_tokens=(3, 3), causal=True, window=30, page_size=16),
    AttentionWorkload((70,) * 2, 3, 3, 32, new_tokens=(5, 5)),
    AttentionWorkload((37, 50), 2, 2, 48, causal=True, latent_size=32),
    AttentionWorkload((70,) * 2, 4, 1, 48, decode=True, page_size=16, latent_size=32),
]


@pytest.mark.parametrize("library", [ATTNKIT, PEERS["torch"]], ids=lambda library: library.name)
@pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload.description)
def test_every_form_computes_the_workload(library, workload):
    forms = importlib.import_module(library.module).attention(workload)
    assert forms
    for form in forms.values():
        call = form(workload.inputs())
        with attnkit.backend("reference"):
            sample = workload.sample(call.result(call.run()))
        torch.testing.assert_close(sample.double(), workload.exact_sample(), atol=0.02, rtol=0.01)


@pytest.mark.parametrize(
    "workload",
    [
        MaskedAttention((90,), 2, 2, 32),
        MaskedAttention((90,), 2, 2, 32, pattern="random", additive=True),
        MaskedAttention((90,) * 2, 4, 2, 32, decode=True, pattern="padding"),
        MaskedTraining(1, 90, 2, 2, 32),
    ],
)
def test_a_masked_workload_is_computed(workload):
    (form,) = getattr(importlib.import_module(ATTNKIT.module), workload.family)(workload).values()
    with attnkit.backend("reference"):
        sample = workload.sample(form(workload.inputs()).run())
    torch.testing.assert_close(sample.double(), workload.exact_sample(), atol=0.02, rtol=0.01)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("queries", [1, 50])
def test_an_indexer_workload_is_computed(queries, plain):
    workload = IndexerWorkload(queries, 60, 3, 16, topk=20, dtype=torch.float32, plain=plain)
    (form,) = importlib.import_module(ATTNKIT.module).indexer(workload).values()
    with attnkit.backend("reference"):
        torch.testing.assert_close(workload.sample(form(workload.inputs()).run()), workload.exact_sample())


@pytest.mark.parametrize("sizes", [{"decode": True, "page_size": 16}, {"new_tokens": (5,)}], ids=["decode", "prefill"])
def test_each_call_of_a_listed_workload_has_other_keys(sizes):
    workload = ListedAttention((100,), 4, 1, 48, latent_size=32, topk=30, **sizes)
    (form,) = importlib.import_module(ATTNKIT.module).listed_attention(workload).values()
    with attnkit.backend("reference"):
        call = form(workload.inputs())
        assert not torch.equal(call.run(), call.run())
        sample = workload.sample(call.result(call.run()))
    torch.testing.assert_close(sample.double(), workload.exact_sample(), atol=0.02, rtol=0.01)


@pytest.mark.parametrize("name", [f"F{number}" for number in range(1, 9)])
def test_a_flex_workload_is_computed(name):
    workload = replace(WORKLOADS[name], keys=(300,), heads=4, kv_heads=2, head_size=8)
    (form,) = importlib.import_module(ATTNKIT.module).flex_attention(workload).values()
    with attnkit.backend("reference"):
        call = form(workload.inputs())
        torch.testing.assert_close(workload.sample(call.result(call.run())), workload.exact_sample().float())


def test_the_documents_leave_an_eighth_of_the_pairs():
    assert visible("documents", 3000).float().mean() == pytest.approx(1 / 8, rel=0.01)


@pytest.mark.parametrize("stored", FORMATS, ids=lambda stored: stored.name)
def test_a_quantised_decode_computes_its_workload_from_the_bytes_that_it_counts(stored):
    workload = QuantisedDecode.like(AttentionWorkload((64, 32), 6, 2, 64, decode=True, page_size=16), format=stored)
    (form,) = importlib.import_module(ATTNKIT.module).quantised_decode(workload).values()
    call = form(workload.inputs())
    exact = workload.exact_sample()
    torch.testing.assert_close(workload.sample(call.result(call.run())).double(), exact, atol=1e-4, rtol=2**-8)
    assert exact.std() > 0.1
    given = call.run.keywords
    scales = given["k_scale"].nbytes if stored.mode == 5 else 96 * 2 * 2 if stored.mode == 6 else 0
    assert workload.streamed_bytes == 2 * (given["k"].nbytes + scales)


@pytest.mark.parametrize(
    "workload",
    [
        Unpad((37, 5, 90), 4, 2, 32, causal=True, window=9),
        Unpad((70,) * 2, 6, 2, 32, decode=True, type="decoder"),
        Unpad((70,) * 2, 4, 2, 32, new_tokens=(9, 9), causal=True, page_size=16, type="prefix_cache"),
        Unpad((70,) * 2, 4, 1, 48, decode=True, latent_size=32, type="mla"),
        SharedPrefix((70, 60), 4, 2, 32, decode=True, shared=50),
        SharedPrefix((70, 60), 4, 2, 32, decode=True, shared=50, copied=True),
        Razor((620,), 1, 1, 32, frame=300, frames=2, reach=128),
        Int8Prefill((150,), 4, 2, 32, causal=True),
        Int8Prefill((150,), 4, 2, 32, causal=True, offline=True),
    ],
    ids=lambda workload: f"{workload.family}, {workload.description}",
)
def test_an_unpad_type_computes_its_workload(workload):
    (form,) = getattr(importlib.import_module(ATTNKIT.module), workload.family)(workload).values()
    call, exact = form(workload.inputs()), workload.exact_sample()
    error = (workload.sample(call.result(call.run())) - exact).norm()
    assert error <= 2 * (workload.rounded(exact) - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("library", [ATTNKIT, PEERS["torch"]], ids=lambda library: library.name)
@pytest.mark.parametrize(
    "workload",
    [
        *(WORKLOADS[name] for name in ("C2", "C4", "C5-bf16")),
        LinearWorkload(3, 128, 64),
        LinearWorkload(20, 128, 64, torch.bfloat16, transposed=True),
        LinearWorkload(1, 128, 64, torch.bfloat16, quantised="int8"),
        LinearWorkload(2, 128, 64, torch.bfloat16, quantised="int4"),
    ],
    ids=lambda workload: workload.description,
)
def test_every_form_of_a_small_call_or_a_linear_layer_computes_it(library, workload):
    forms, exact = getattr(importlib.import_module(library.module), workload.family)(workload), workload.exact_sample()
    assert forms
    for form in forms.values():
        call = form(workload.inputs())
        with attnkit.backend("reference"):
            assert distance(workload.sample(call.result(call.run())), exact) < 0.01


def test_speedups_are_of_named_workloads():
    for pair in SPEEDUPS["caches"]:
        assert pair.baseline == WORKLOADS[pair.name.partition(",")[0]]
        assert pair.workload == QuantisedDecode.like(pair.baseline, format=pair.workload.format)
    threads, keys = SPEEDUPS["scaling"]
    assert threads.workload == threads.baseline == keys.baseline == WORKLOADS["D2"]
    assert (threads.baseline_threads, keys.workload.flops) == (1, 10 * keys.baseline.flops)


def test_only_visible_pairs_and_distinct_bytes_are_counted():
    assert WORKLOADS["P1"].flops == 2 * (2048 * 2049 // 2) * 32 * 256
    assert WORKLOADS["P3"].flops == 2 * 8 * 512 * 512 * 12 * 128
    assert WORKLOADS["P4"].flops == 2 * (4096 * 512 - 511 * 512 // 2) * 8 * 256
    assert WORKLOADS["D3a"].flops == 2 * 4 * 4096 * 128 * (576 + 512)
    assert WORKLOADS["D1"].streamed_bytes == 256 * 2**20
    assert WORKLOADS["D3a"].streamed_bytes == 4 * 4096 * 576 * 2


def test_a_cliff_differs_from_its_round_shape_in_one_thing():
    for cliff in (*CLIFFS["prefill"], *CLIFFS["decode"]):
        assert len(vars(cliff.workload).items() - vars(cliff.baseline).items()) == 1, cliff.name


def test_pages_are_shuffled():
    pages = ShuffledPages.allocate([160, 160], 16).table.flatten().tolist()
    assert pages != sorted(pages) == list(range(20))


def test_a_decode_rotates_through_distinct_caches(monkeypatch):
    workload = SMALL[-1]
    monkeypatch.setattr("attnkit.bench.worker._ROTATED_BYTES", 3 * workload.streamed_bytes)
    addresses = []

    def recording(q, k, v, **options):
        addresses.append(k.data_ptr())
        return q[..., : workload.value_size]

    monkeypatch.setattr(attnkit, "flash_attn", recording)
    monkeypatch.setattr("time.perf_counter", lambda: len(addresses) / 100)  # a call takes 10 ms
    runner = Runner()
    runner.load(ATTNKIT.module, torch.get_num_threads())
    runner.prepare(workload, "PA_BBND")
    addresses.clear()
    assert runner.turn(workload, "PA_BBND") == pytest.approx(0.01)
    assert len(set(addresses)) == 3
    assert addresses[:3] == addresses[3:6]
