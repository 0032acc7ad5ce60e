"""`--device`, the scripts for a GPU and the steps that run them, with Triton's interpreter in the place of a GPU."""

import itertools
import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import typer

import attnkit
from attnkit.backends.triton import tiles
from attnkit.bench import gpu
from attnkit.bench.workloads.attention import AttentionWorkload, QuantisedDecode
from attnkit.bench.workloads.mla import MlaPreprocessWorkload
from attnkit.bench.workloads.norm import NormWorkload
from attnkit.cli import app, bench, selftest
from attnkit.cli.selftest.steps import STEP_CASES
from attnkit.samples import INT4, MlaSizes
from benchmarks import gpu_targets
from tools import check_gpu

ROOT = Path(__file__).parents[2]
HOST = torch.device("cpu")
DECODE = AttentionWorkload((40, 40), 2, 1, 32, decode=True, page_size=16)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("name", ["selftest", "bench"])
def test_a_missing_gpu_is_a_bad_flag(command, name):
    result = command(name, "--device", "cuda")
    assert (result.exit_code, "no GPU" in result.output) == (2, True)


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.large), 30], ids=["whole", "first of each kind"])
def test_the_selftest_passes(command, monkeypatch, step):
    for cases in ("CASES", "GRADIENT_CASES", "NORM_CASES", "LINEAR_CASES", "MLA_CASES", "LONG_CASES"):
        monkeypatch.setattr(selftest, cases, getattr(selftest, cases)[::step])
    with attnkit.backend("triton"):
        result = command("selftest")
    assert (result.exit_code, result.output.startswith("Triton's interpreter")) == (0, True), result.output


def test_a_step_fails_if_any_result_is_wrong():
    def faulty(**arguments):
        out, lse = STEP_CASES[4].function(**arguments)
        return out, lse * (1.05 if attnkit.backends.current_choice().name == "triton" else 1)

    assert STEP_CASES[4]._replace(function=faulty).share_of_allowed_error(HOST) > 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_bench_judges_every_contender(command, monkeypatch, tmp_path):
    workloads = {
        "P": AttentionWorkload((40,), 2, 1, 32, causal=True),
        "R": AttentionWorkload((9, 20), 2, 1, 32, causal=True),
        "D": DECODE,
        "Q": QuantisedDecode.like(DECODE, format=INT4),
        "N": NormWorkload(4, 64, quantised=True),
        "M": MlaPreprocessWorkload(2, MlaSizes(64, 2, 32, 16, 32, 16)),
    }
    monkeypatch.setattr(gpu, "WORKLOADS", workloads)
    monkeypatch.setattr(gpu, "seconds", lambda run: 1e-3)
    monkeypatch.setattr(gpu, "_CEILING_SIDE", 8)
    monkeypatch.setattr(bench, "triton_device", lambda name: HOST)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    result = command("bench", "--device", "cuda", "--json", tmp_path / "report.json")
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "report.json").read_text())
    forms = {c["workload"]: {t["form"] for t in c["timings"] if t["accurate"]} for c in report["comparisons"]}
    assert list(forms) == list(workloads)
    assert forms["P"] >= {"BSND", "flash SDPA"}
    assert forms["N"] == {"in place", "eager", "compiled"}
    assert {c["workload"] for c in report["comparisons"] for t in c["timings"] if "flex" in t["form"]} == {"P", "D"}
    assert any("cuDNN" in skip["reason"] for skip in report["skipped"])


def test_tuning_finds_the_fastest_tiles_and_goes_on_after_a_trial_that_fails(monkeypatch, capsys, tmp_path):
    def seconds(run):
        timed.append(trial := table["decode"][0])
        if trial.block_n == 32:
            raise RuntimeError("an illegal memory access")
        return abs(trial.block_n - 64) + 1 / trial.warps

    table, timed = tiles.INTERPRETER.attention, []
    monkeypatch.setitem(table, "decode", table["decode"])
    monkeypatch.setattr(gpu, "seconds", seconds)
    script = runpy.run_path(str(ROOT / "benchmarks" / "tune_tiles.py"))
    script["SIZES"]["decode"] = (1, 1, 20)
    del script["CHOICES"]["fill"], script["CHOICES"]["stages"]
    with attnkit.backend("triton"):
        with pytest.raises(RuntimeError, match="illegal"):
            script["main"](["decode:64"], script["Trials"](tmp_path / "trials.json"), HOST)
        capsys.readouterr()
        script["main"](["decode:64"], script["Trials"](tmp_path / "trials.json"), HOST)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith('"decode": (T(16, 64, 8, 1, 2, False), T(16, 128, 4,')
    assert lines[-1].endswith("another result: decode:64 T(16, 32, 4, 1, 2, False)")
    assert len(timed) == len(set(timed))


def test_every_target_is_timed(monkeypatch, capsys):
    assert {target.workload for target in gpu_targets.TARGETS} <= {*gpu.WORKLOADS, *gpu_targets.SMALL}
    small = dict.fromkeys(gpu.WORKLOADS, replace(DECODE, keys=(9,))) | {
        "P1": AttentionWorkload((9,), 1, 1, 16, causal=True)
    }
    times = itertools.count(1e-6, -1e-8)
    monkeypatch.setattr(gpu, "WORKLOADS", small)
    monkeypatch.setattr(gpu, "seconds", lambda run: (run(), next(times))[1])
    monkeypatch.setattr(gpu_targets, "SMALL", {"norm": NormWorkload(1, 64), "decode": small["D1"]})
    monkeypatch.setattr(gpu_targets, "EAGER_CALLS", 1)
    monkeypatch.setattr(gpu_targets, "TURNS", 1)
    with attnkit.backend("triton"):
        gpu_targets.main(HOST)
    measured, ranked = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert (len(measured), sorted(measured)) == (len(gpu_targets.TARGETS), sorted(ranked[1:]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_step_says_that_it_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", "test"])
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        check_gpu.main()


def test_the_steps_name_real_files_and_flags_and_share_no_job(tmp_path):
    jobs = [job for step in check_gpu.STEPS for job in check_gpu.jobs_of(step, tmp_path)]
    assert len({job.name for job in jobs}) == len(jobs)
    for _, arguments, *_ in jobs:
        if arguments[1:2] == ["attnkit.cli"]:
            typer.main.get_command(app).commands[arguments[2]].make_context(arguments[2], arguments[3:])
        else:
            assert (ROOT / next(word for word in arguments if word.endswith(".py"))).is_file()
    untried = [job.name for job in check_gpu.jobs_of("test-untried", tmp_path)]
    assert [word for word in check_gpu.UNTRIED if not any(word in name for name in untried)] == []


def test_a_step_outlives_bad_jobs_keeps_its_time_and_goes_on_where_it_stopped(tmp_path, capsys):
    def job(name, code, seconds=60):
        return check_gpu.Job(name, ["-S", "-c", code], seconds, is_timing=True)

    def verdicts():
        return json.loads((tmp_path / "verdicts.json").read_text())

    hang = "import time; time.sleep(60)"
    jobs = [job("good", "print('a figure')"), job("bad", "1 / 0"), job("hung", hang, 0.1)]
    assert not check_gpu.run_step(jobs, tmp_path, 60)
    assert verdicts() == {"good": "passed", "bad": "FAILED", "hung": "TIMED OUT"}
    assert "a figure" in capsys.readouterr().out
    assert not check_gpu.run_step([*jobs, job("late", hang)], tmp_path, 0.1)
    assert "unfinished: late" in capsys.readouterr().out
    assert check_gpu.run_step([job("good", "1 / 0"), job("bad", ""), job("hung", ""), job("late", "")], tmp_path, 60)


def test_a_step_runs_from_its_command_line_and_restarts_a_job_that_saves_its_progress(monkeypatch, tmp_path, capsys):
    def jobs_of(step, folder):
        code = "import os; print('a try'); os.path.exists('saved') or [os.mkdir('saved'), 1 / 0]"
        return [check_gpu.Job("tiles", ["-S", "-c", code], is_timing=True, tries=3)]

    monkeypatch.setattr(sys, "argv", ["check_gpu.py", "tune"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Some GPU")
    for name, value in {"why_no_gpu": lambda: None, "jobs_of": jobs_of, "ROOT": tmp_path}.items():
        monkeypatch.setattr(check_gpu, name, value)
    with pytest.raises(SystemExit, match="0"):
        check_gpu.main()
    assert capsys.readouterr().out.count("a try\n") == 2
    assert len(list(tmp_path.glob("build/gpu/Some-GPU-*/tune/verdicts.json"))) == 1
