"""The bench of whole models, and the targets."""

from dataclasses import replace

import pytest
import torch

from attnkit.bench import catalogue, models, targets
from attnkit.bench.peers import ATTNKIT, LLAMA_CPP
from attnkit.bench.report import BenchReport, Comparison, PairResult, Timing
from attnkit.bench.session import Session
from attnkit.bench.worker import Runner
from attnkit.bench.workloads.model import ModelWorkload
from tests.compat.tiny_models import DECODERS, SIZES, stock


class InProcess:
    """A worker without a process of its own."""

    def __init__(self, library):
        self.runner, self.library = Runner(), library
        self.runner.load(library.module, torch.get_num_threads())

    def ask(self, method, *arguments):
        return method(self.runner, *arguments)


def in_process(*peers):
    session = Session(BenchReport({"isa": "avx2"}), threads=1, rounds=1, show=lambda doing: None)
    session._workers += map(InProcess, (ATTNKIT, *peers))
    return session


def measured(work, *peers):
    session = in_process(*peers)
    models.measure(session, "tiny", work)
    return session.report


@pytest.fixture
def tiny(tmp_path):
    stock("llama", **SIZES, **DECODERS["llama"]).save_pretrained(tmp_path)
    return ModelWorkload(str(tmp_path), torch.float32, "decode", 20)


@pytest.mark.parametrize("phase", ["decode", "first token", "encode"])
def test_a_batch_is_held_against_the_stock_model(tiny, phase):
    (pair,) = measured(replace(tiny, phase=phase, texts=3)).speedups
    assert (pair.timing.form, pair.nearest, pair.timing.accurate) == ("patch", "stock sdpa", True)
    assert pair.share == pair.nearest_timing.seconds / pair.timing.seconds


def test_quantised_weights_are_held_against_the_patched_model(tiny):
    _, *pairs = measured(replace(tiny, quantised_too=True)).speedups
    assert [(pair.shape[-4:], pair.nearest) for pair in pairs] == [
        (weights, "patch, float32") for weights in ("int8", "int4")
    ]
    assert pairs[0].nearest_timing.error < pairs[0].timing.error < pairs[1].timing.error


def test_a_wrong_model_is_inaccurate(tiny, monkeypatch):
    monkeypatch.setattr("attnkit.bench.peers.attnkit_models.patch", lambda model, **_: model.model.layers.pop(0))
    assert not measured(replace(tiny, phase="first token")).ours_are_accurate()


def test_a_missing_model_is_skipped(tiny):
    (skip,) = measured(replace(tiny, model=f"{tiny.model}/no/such")).skipped
    assert "could not be loaded" in skip.reason


def test_llama_cpp_gets_the_same_model(tiny):
    pytest.importorskip("llama_cpp")
    _, pair = measured(tiny, LLAMA_CPP).speedups
    assert (pair.nearest, pair.nearest_timing.accurate) == ("llama.cpp", True)


def timing(library, seconds, form="form"):
    return Timing(library, form, seconds, [seconds], 1e-3, True)


@pytest.mark.parametrize(("isa", "wanted"), [("avx512bf16", [1.7, 1.6, 1.3, 2]), ("avx2", [2.5, 1.4, 5, 2])])
def test_targets_follow_the_isa(isa, wanted):
    def pair(*names):
        return PairResult(*names, timing("attnkit", 1), timing("torch", 3), 3)

    report = BenchReport({"isa": isa})
    report.comparisons = [Comparison("D1", "", 1, 1, {"read": 1}, [timing("attnkit", 1), timing("vllm", 3)])]
    report.speedups = [
        pair("caches", catalogue.SPEEDUPS["caches"][1].name, "bfloat16"),
        pair("first-token", "", "stock sdpa"),
        pair("first-token", "", "llama.cpp"),
        pair("decode-qwen", replace(catalogue.MODELS["decode-qwen"], weights="int4").description, "patch, bfloat16"),
    ]
    assert [(result.ratio, result.target) for result in targets.standings(report)] == [(3, aim) for aim in wanted]


def test_one_row_is_also_held_against_the_read_ceiling():
    timings = [timing("attnkit", 4), timing("torch", 6)]
    comparisons = [Comparison(name, "", 1, 1, {"read": 3}, timings) for name in ("L1-1", "L1-8")]
    results = targets.standings(BenchReport({"isa": "avx2"}, comparisons=comparisons))
    assert [(each.against, each.ratio) for each in results] == [("torch", 1.5), ("read ceiling", 0.75), ("torch", 1.5)]


def test_the_slowest_layout_of_a_decode_is_held_against_reading(monkeypatch):
    work, session = replace(catalogue.WORKLOADS["D11"], keys=(200,) * 2), in_process()
    monkeypatch.setattr("attnkit.bench.worker._ROTATED_BYTES", work.streamed_bytes)
    monkeypatch.setattr(Runner, "floors", lambda runner, workload: {"read": 1})
    session.compare_with_reading("D11", work)
    pairs = session.report.speedups
    assert [pair.shape for pair in pairs] == ["PA_BBND", "PA_BNBD", "BSND", "BNSD"]
    assert all(pair.timing.accurate and pair.nearest_timing.accurate for pair in pairs)
    assert session.report.comparisons[0].fastest_peer is None
    (target,) = targets.standings(session.report)
    assert (target.against, target.ratio) == ("torch.sum", min(pair.share for pair in pairs))
