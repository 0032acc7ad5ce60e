import json
import re
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

from attnkit.bench import catalogue, plot
from attnkit.bench.peers import LLAMA_CPP, PEERS
from attnkit.bench.report import BenchReport, Comparison, PairResult, Timing

MACHINE = {"attnkit": "1", "torch": "2", "cpu": "Some CPU", "backend": "cpu", "isa": "avx2", "threads": 2}
TIMES = "\N{MULTIPLICATION SIGN}"


def compared(name, *timings):
    """Each timing is a library, its milliseconds, and whether it was accurate."""
    timings = [Timing(library, "form", time / 1e3, [time / 1e3], 0, accurate) for library, time, accurate in timings]
    return Comparison(name, catalogue.WORKLOADS[name].description, 1, 1, {"read": 1e-6}, timings)


def texts(path):
    return [element.text for element in ElementTree.parse(path).findall(".//{*}text")]


def test_wins_and_losses_are_against_the_fastest_accurate_peer(tmp_path):
    comparisons = [
        compared("P1", ("attnkit", 2, True), ("torch", 9, True), ("torch", 3, True), ("pace", 1, False)),
        compared("D4", ("attnkit", 5, True), ("torch", 6, True), ("vllm", 1, True)),
        compared("N1", ("attnkit", 1, False), ("torch", 6, True)),
        compared("N3", ("attnkit", 1, True)),
    ]
    plot.save(BenchReport(MACHINE, comparisons=comparisons), tmp_path / "chart.svg")
    drawn = texts(tmp_path / "chart.svg")
    assert "attnkit on Some CPU, avx2, 2 threads" in drawn
    rows = {"Causal prefill": f"1.50{TIMES} faster", "Tiny decode": f"5.00{TIMES} slower"}
    for title, verdict in (rows | {"Add and RMSNorm": "inaccurate", "RMSNorm of one row": "no peer"}).items():
        assert drawn[drawn.index(title) + 2] == verdict
    assert {"PyTorch, 3.00 ms", "vLLM, 1.00 ms", f"0.125{TIMES}"} <= set(drawn)
    assert "AMD PACE" not in drawn


def test_whole_models_are_held_against_the_stock_float_model(tmp_path):
    def pair(precision, against, ours, theirs):
        timings = (Timing("library", "form", time / 1e3, [], 0, True) for time in (ours, theirs))
        return PairResult("decode-smollm2", f"decode, {precision}", against, *timings, theirs / ours)

    pairs = [
        pair("bfloat16", "stock sdpa", 10, 30),
        pair("int8", "patch, bfloat16", 6, 10),
        pair("int8", "llama.cpp", 6, 4),
    ]
    (tmp_path / "run.json").write_text(json.dumps(asdict(BenchReport(MACHINE, speedups=pairs))))
    plot.redraw(tmp_path / "chart.svg", tmp_path / "run.json")
    times = [text for text in texts(tmp_path / "chart.svg") if text.endswith(" ms")]
    assert times == ["30.0 ms", f"3.0{TIMES}, 10.0 ms", "30.0 ms", f"5.0{TIMES}, 6.00 ms", f"7.5{TIMES}, 4.00 ms"]


def test_saved_runs_give_the_same_small_picture(tmp_path):
    libraries = ["attnkit", *(name for name, peer in PEERS.items() if peer is not LLAMA_CPP)]
    timings = [(library, 1.37 * place, True) for place, library in enumerate(libraries, 1)]
    in_the_readme = [name for name in catalogue.WORKLOADS if re.fullmatch(r"[PNM].*|D[1-4][ab]?", name)]
    comparisons = [compared(name, *timings) for name in in_the_readme]
    plot.save(BenchReport(MACHINE, comparisons=comparisons), tmp_path / "first.svg")
    runs = {
        tmp_path / "a.json": BenchReport(MACHINE, comparisons=[*comparisons[:4], compared("D1", ("attnkit", 7, True))]),
        tmp_path / "b.json": BenchReport(MACHINE, comparisons=comparisons[4:]),
        tmp_path / "c.json": BenchReport(MACHINE | {"threads": 1}),
    }
    for path, report in runs.items():
        path.write_text(json.dumps(asdict(report)))

    plot.redraw(tmp_path / "again.svg", *list(runs)[:2])
    assert (tmp_path / "again.svg").read_bytes() == (tmp_path / "first.svg").read_bytes()
    assert (tmp_path / "again.svg").stat().st_size < 60_000
    with pytest.raises(ValueError, match="the runs differ in their machine"):
        plot.redraw(tmp_path / "mixed.svg", *runs)
