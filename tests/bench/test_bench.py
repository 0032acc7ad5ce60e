import json
import sys
import time

import pytest

from attnkit.bench import catalogue
from attnkit.bench.peers import PEERS, BenchLibrary
from attnkit.bench.report import BenchReport, Comparison, PairResult, Timing
from attnkit.bench.worker import Runner, Worker, wait_until_quiet
from attnkit.bench.workloads import TimedCall
from attnkit.bench.workloads.attention import AttentionWorkload, QuantisedDecode
from attnkit.samples import INT8_BY_TOKEN

SMALL, LARGER = (AttentionWorkload((length,), 2, 1, 64, causal=True) for length in (100, 128))

FAKE_PEERS = {
    "unloadable": "raise OSError('libmissing.so: cannot open')",
    "illegal": """
import resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def attention(work):
    return {"wide": lambda inputs: signal.raise_signal(signal.SIGILL)}
""",
    "sloppy": """
from attnkit.bench.peers import torch
from attnkit.bench.workloads import TimedCall
print("chatter", flush=True)
def attention(work):
    return {
        "SDPA": torch.attention(work)["SDPA"],
        "broken": lambda inputs: 1 / 0,
        "wrong": lambda inputs: TimedCall(lambda: None, lambda _: inputs.q),
    }
""",
}


@pytest.mark.skipif(sys.platform != "linux", reason="measures memory")
def test_a_whole_run_survives_bad_peers(command, monkeypatch, tmp_path):
    for name, source in FAKE_PEERS.items():
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setitem(PEERS, name, BenchLibrary(name, "pytest", name))
    monkeypatch.setitem(PEERS, "absent", BenchLibrary("absent", "attnkit-absent-peer", "absent"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(catalogue.WORKLOADS, "P1", SMALL)
    monkeypatch.setattr(catalogue, "CLIFFS", {"prefill": [catalogue.WorkloadPair("odd", "round", SMALL, LARGER)]})
    monkeypatch.setattr(catalogue, "LONG_PREFILL", LARGER)
    files = tmp_path / "report.json", tmp_path / "report.png"

    result = command(
        *("bench", "p1", "cliffs", "memory", "--peers", ",".join(["absent", *FAKE_PEERS])),
        *("--threads", 1, "--rounds", 2, "--json", files[0], "--plot", files[1]),
    )

    assert result.exit_code == 0, result.output
    report = json.loads(files[0].read_text())
    assert report["machine"]["threads"] == 1
    reasons = {skip["library"]: skip["reason"] for skip in report["skipped"]}
    expected = {"absent": "not installed", "unloadable": "libmissing.so", "illegal": "SIGILL", "sloppy": "ZeroDivision"}
    assert reasons.keys() == expected.keys()
    assert all(expected[name] in reasons[name] and f"Skipped {name}" in result.output for name in expected)

    (comparison,) = report["comparisons"]
    accuracy = {(timing["library"], timing["accurate"]) for timing in comparison["timings"]}
    assert accuracy == {("attnkit", True), ("sloppy", True), ("sloppy", False)}
    assert all(len(timing["turns"]) == 2 for timing in comparison["timings"])
    assert comparison["fastest_peer"]["form"] == "SDPA"
    assert "† inaccurate" in result.output

    (cliff,) = report["cliffs"]
    rates = SMALL.flops / cliff["timing"]["seconds"], LARGER.flops / cliff["nearest_timing"]["seconds"]
    assert cliff["share"] == pytest.approx(rates[0] / rates[1])
    assert report["memory"]["result_bytes"] == 128 * 2 * 64 * 2
    assert files[1].read_bytes().startswith(b"\x89PNG")


def test_speedups_compare_times_per_key(command, monkeypatch, tmp_path):
    short, long = (AttentionWorkload((keys,), 8, 8, 128, decode=True, page_size=128) for keys in (4096, 8192))
    groups = {
        "caches": [
            catalogue.WorkloadPair("int8", "bfloat16", QuantisedDecode.like(short, format=INT8_BY_TOKEN), short)
        ],
        "scaling": [catalogue.WorkloadPair("long", "short on one thread", long, short, baseline_threads=1)],
    }
    monkeypatch.setattr(catalogue, "SPEEDUPS", groups)
    loaded, turns, ask = {}, [], Worker.ask

    def recording(worker, method, *arguments):
        if method is Runner.load:
            loaded[worker] = arguments[1]
        if method is Runner.turn:
            turns.append((loaded[worker], arguments[0]))
        return ask(worker, method, *arguments)

    monkeypatch.setattr(Worker, "ask", recording)
    files = tmp_path / "report.json", tmp_path / "report.png"
    result = command("bench", *groups, "--threads", 2, "--rounds", 2, "--json", files[0], "--plot", files[1])

    assert result.exit_code == 0, result.output
    assert turns[4:] == [(2, long), (1, short), (1, short), (2, long)]
    for pair, times_the_keys in zip(json.loads(files[0].read_text())["speedups"], (1, 2), strict=True):
        ratio = pair["nearest_timing"]["seconds"] / pair["timing"]["seconds"]
        assert pair["share"] == pytest.approx(times_the_keys * ratio)
        assert f"{pair['share']:.2f}" in result.output
    assert files[1].read_bytes().startswith(b"\x89PNG")


def timing(library, seconds, accurate=True):
    return Timing(library, "form", seconds, [seconds], 1e-3, accurate)


def test_the_ratio_is_to_the_fastest_accurate_peer_and_the_share_of_the_binding_ceiling():
    timings = [timing("attnkit", 5), timing("attnkit", 4), timing("a", 1, False), timing("b", 6), timing("c", 8)]
    comparison = Comparison("D1", "", 1, 1, {"arithmetic": 1, "read": 3}, timings)
    assert (comparison.fastest_peer.library, comparison.ratio) == ("b", 1.5)
    assert (comparison.bound, comparison.share_of_ceiling) == ("read", 0.75)


def test_the_ratio_to_torch_is_kept_when_another_peer_is_faster():
    timings = [timing("attnkit", 4), timing("vllm", 2), timing("torch", 1, False), timing("torch", 10)]
    comparison = Comparison("N3", "", 1, 0, {"arithmetic": 1}, timings)
    assert (comparison.ratio, comparison.ratio_to_torch) == (0.5, 2.5)


def test_an_inaccurate_speedup_counts_against_us():
    pair = PairResult("caches", "int8", "bfloat16", timing("attnkit", 1, accurate=False), timing("attnkit", 2), 2)
    assert not BenchReport({}, speedups=[pair]).ours_are_accurate()


def test_an_inaccurate_result_of_ours_fails_the_command(command, monkeypatch):
    def measure(report: BenchReport, *_):
        timings = [timing("attnkit", 1), timing("attnkit", 2, accurate=False)]
        report.comparisons.append(Comparison("P1", "", 1, 0, {"arithmetic": 1}, timings))

    monkeypatch.setattr("attnkit.cli.bench.measure", measure)
    result = command("bench", "P1")
    assert result.exit_code == 1
    assert "attnkit's results are inaccurate" in result.output


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_sees_a_temporary_that_is_freed_before_the_call_returns(monkeypatch):
    def form(inputs):
        return TimedCall(lambda: inputs.q + inputs.q.new_ones(32 << 20)[0] if len(inputs.q) == 100 else None, None)

    runner = Runner()
    monkeypatch.setattr(runner, "_forms", lambda workload: {"wasteful": form})
    _, extra_bytes = runner.memory(SMALL)
    assert extra_bytes == pytest.approx(64 << 20, rel=0.1)


def test_a_turn_ends_only_when_its_threads_have_stopped(monkeypatch):
    busy = iter([0, 1, 1, 2, 2, 2])  # processor time at the start and the end of three pauses
    monkeypatch.setattr(time, "process_time", busy.__next__)
    wait_until_quiet()
    assert not list(busy)
