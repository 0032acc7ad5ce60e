import json

import pytest
import torch

from attnkit.bench import catalogue
from attnkit.bench.report import BenchReport, Comparison, SweepResult, Timing, rendered
from attnkit.bench.workloads.attention import AttentionWorkload


def drawn(seed):
    return [catalogue.sweep_case(name, seed) for name in catalogue.sweep_names(catalogue.SWEEP_CASES)]


def test_a_case_depends_on_its_name_and_the_seed_alone():
    assert catalogue.sweep_case("S7", 3) == drawn(3)[6] != drawn(4)[6]


def test_the_default_sweep_has_every_kind_of_call():
    works = [case.workload for case in drawn(0)]
    assert {work.dtype for work in works} == {torch.bfloat16, torch.float16, torch.float32}
    assert {work.page_size for work in works} == {None, 16, 32, 64, 128}
    assert any(work.decode for work in works)
    assert any(work.causal and work.queries == work.keys for work in works)
    assert any(min(work.queries) == 1 < max(work.queries) for work in works)
    assert all(queries <= keys for work in works for queries, keys in work.lengths)


def test_a_mixed_batch_streams_the_visible_keys_of_the_sequences_that_it_decodes():
    work = AttentionWorkload((500, 300, 40), 4, 2, 32, new_tokens=(100, 1, 1), causal=True, window=64)
    assert work.streamed_bytes == (64 + 40) * 2 * 2 * 32 * 2
    assert work.new_keys.nonzero().flatten().tolist() == [*range(400, 500), 799, 839]


def result(name, ours, peer, floor, accurate=True):
    timings = [Timing("attnkit", "", ours, [ours], 0, accurate), Timing("peer", "", peer, [peer], 0, True)]
    return SweepResult("model", "float32", None, Comparison(name, "", 1, 0, {"arithmetic": floor}, timings))


def test_the_worst_case_is_among_those_that_are_neither_tiny_nor_at_the_ceiling():
    tiny, at_ceiling = result("S1", 0.002, 0.0009, 0.0001), result("S2", 0.02, 0.01, 0.0081)
    cases = [tiny, at_ceiling, result("S3", 0.01, 0.0105, 0.008), result("S4", 0.01, 0.02, 0.008)]
    assert [case.counts for case in cases] == [False, False, True, True]
    verdict = list(rendered(BenchReport({"gpu": ""}, sweep=cases)))[-1].plain
    assert "Counted 2 of 4 cases, and 1 reached 1.1" in verdict
    assert "the worst is S3 at 1.05" in verdict


def test_an_inaccurate_case_counts_against_us():
    assert not BenchReport({}, sweep=[result("S1", 1, 1, 1, accurate=False)]).ours_are_accurate()


def test_the_command_runs_so_many_cases_and_those_named(command, monkeypatch, tmp_path):
    def small(name, seed):
        return catalogue.SweepCase(name, AttentionWorkload((seed,), 2, 1, 64, causal=True))

    monkeypatch.setattr(catalogue, "sweep_case", small)
    file = tmp_path / "report.json"
    options = ("--seed", 50, "--cases", 1, "--peers", "none", "--threads", 1, "--rounds", 1, "--json", file)
    assert command("bench", "sweep", "s31", *options).exit_code == 0
    cases = json.loads(file.read_text())["sweep"]
    assert [case["model"] for case in cases] == ["S1", "S31"]
    assert all("S50 " in case["comparison"]["description"] for case in cases)


@pytest.mark.parametrize("name", ["S0", "S", "S1x"])
def test_other_names_are_refused(command, name):
    assert command("bench", name).exit_code == 2
