"""`--device`, and the tuning script, with Triton's interpreter in the place of a GPU."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import attnkit
from attnkit.backends.triton import tiles
from attnkit.bench import gpu
from attnkit.bench.workloads.attention import AttentionWorkload, QuantisedDecode
from attnkit.bench.workloads.mla import MlaPreprocessWorkload
from attnkit.bench.workloads.norm import NormWorkload
from attnkit.cli import bench, selftest
from attnkit.cli.selftest.operators import STEP_CASES
from attnkit.samples import INT4, MlaSizes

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


def test_tuning_finds_the_fastest_tiles(monkeypatch, capsys):
    table = tiles.INTERPRETER.attention
    monkeypatch.setitem(table, "decode", table["decode"])
    monkeypatch.setattr(gpu, "seconds", lambda run: abs(table["decode"][0].block_n - 64) + 1 / table["decode"][0].warps)
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "tune_tiles.py"))
    script["SIZES"]["decode"] = (1, 1, 20)
    del script["CHOICES"]["fill"], script["CHOICES"]["stages"]
    with attnkit.backend("triton"):
        script["main"](["decode:64"], HOST)
    assert capsys.readouterr().out.startswith('"decode": (T(16, 64, 8, 1, 2, False), T(16, 128, 4,')
