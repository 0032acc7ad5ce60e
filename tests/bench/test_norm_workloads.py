import importlib
import itertools
import json

import pytest
import torch

from attnkit.backends.cpu import ceilings
from attnkit.bench import catalogue
from attnkit.bench.peers import ATTNKIT, PEERS
from attnkit.bench.report import _ALLOWED_ROUNDINGS
from attnkit.bench.worker import Runner
from attnkit.bench.workloads import TimedCall
from attnkit.bench.workloads.norm import Normed, NormWorkload
from attnkit.samples import distance

ADDED, QUANTISED = NormWorkload(37, 77), NormWorkload(37, 77, quantised=True)
TINY = NormWorkload(1, 77, residual=False, resident=True)


def accurate(workload, sample):
    exact = workload.exact_sample()
    return distance(torch.as_tensor(sample), exact) <= _ALLOWED_ROUNDINGS * distance(workload.rounded(exact), exact)


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.setattr("attnkit.bench.worker._ROTATED_BYTES", 1)
    return Runner()


@pytest.mark.parametrize("library", [ATTNKIT, PEERS["torch"]], ids=lambda library: library.name)
@pytest.mark.parametrize("workload", [ADDED, QUANTISED, TINY], ids=lambda workload: workload.description)
def test_each_form_is_accurate_even_after_warming_up_in_place(runner, library, workload):
    runner.load(library.module, torch.get_num_threads())
    (form,) = runner.form_names(workload)
    assert accurate(workload, runner.prepare(workload, form))


@pytest.mark.parametrize("workload", [ADDED, QUANTISED], ids=lambda workload: workload.description)
@pytest.mark.parametrize("fault", ["sum not written", "weight ignored"])
def test_a_form_that_skips_work_is_inaccurate(runner, monkeypatch, workload, fault):
    (form,) = importlib.import_module(PEERS["torch"].module).norm(workload).values()

    def lazy(inputs):
        if fault == "weight ignored":
            return form(inputs._replace(weight=torch.ones_like(inputs.weight)))
        call = form(inputs._replace(residual=inputs.residual.clone()))
        return TimedCall(call.run, lambda result: Normed(result.out, inputs.residual, result.scale))

    monkeypatch.setattr(runner, "_forms", lambda _: {"lazy": lazy})
    assert not accurate(workload, runner.prepare(workload, "lazy"))


@pytest.mark.parametrize("workload", [ADDED, QUANTISED], ids=lambda workload: workload.description)
def test_values_stay_ordinary_over_many_calls_in_place(workload):
    (form,) = importlib.import_module(ATTNKIT.module).norm(workload).values()
    inputs = workload.inputs()
    call = form(inputs)
    for _ in range(2000):
        call.run()
    assert not torch.equal(inputs.residual, workload.inputs().residual)
    for tensor in inputs:
        assert 1e-12 < tensor[tensor != 0].abs().min() <= tensor.abs().max() < 1e6


def test_bytes_read_and_bytes_written_meet_their_own_ceilings(runner, monkeypatch):
    monkeypatch.setattr(ceilings, "arithmetic_rate", {torch.float32: 1}.__getitem__)
    monkeypatch.setattr(ceilings, "read_rate", lambda: 2)
    monkeypatch.setattr(ceilings, "update_rate", lambda: 4)
    elements, weight, scales = 4096 * 4096, 4096 * 2, 4096 * 4
    n1, n2, n3 = (runner.floors(catalogue.WORKLOADS[name]) for name in ("N1", "N2", "N3"))
    assert n1["read"] == n2["read"] == (4 * elements + weight) / 2
    assert n1["read+write"] == (8 * elements + weight) / 4
    assert n2["read+write"] == (7 * elements + weight + scales) / 4
    assert list(n3) == ["arithmetic"]


def test_a_run_gives_the_ratio_to_torch_and_cliffs_in_bytes_per_second(command, monkeypatch, tmp_path):
    wide, narrow = NormWorkload(2048, 4096), NormWorkload(65536, 64)
    monkeypatch.setitem(catalogue.WORKLOADS, "N1", wide)
    monkeypatch.setattr(catalogue, "CLIFFS", {"norm": [catalogue.WorkloadPair("narrow", "N1", narrow, wide)]})
    files = tmp_path / "report.json", tmp_path / "report.png"

    result = command("bench", "N1", "cliffs", "--peers", "torch", "--rounds", 1, "--json", files[0], "--plot", files[1])

    assert result.exit_code == 0, result.output
    report = json.loads(files[0].read_text())
    (comparison,), (cliff,) = report["comparisons"], report["cliffs"]
    seconds = {timing["library"]: timing["seconds"] for timing in comparison["timings"]}
    assert comparison["ratio_to_torch"] == pytest.approx(seconds["torch"] / seconds["attnkit"])
    assert comparison["floor_seconds"].keys() == {"arithmetic", "read", "read+write"}
    rates = narrow.streamed_bytes / cliff["timing"]["seconds"], wide.streamed_bytes / cliff["nearest_timing"]["seconds"]
    assert cliff["share"] == pytest.approx(rates[0] / rates[1])
    assert files[1].read_bytes().startswith(b"\x89PNG")


def test_reading_the_clock_is_not_charged_to_a_short_call(runner, monkeypatch):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds
        return now[0]

    monkeypatch.setattr("time.perf_counter", lambda: spend(1e-6))
    runner.ready[TINY, "form"] = itertools.repeat(TimedCall(lambda: spend(2e-6), Normed))
    assert runner.turn(TINY, "form") == pytest.approx(2e-6, rel=0.02)
