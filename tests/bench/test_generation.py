"""The bench of a whole model."""

import json

import pytest
import torch

from attnkit.bench import generation
from attnkit.bench.peers import transformers as forms
from tests.compat.tiny_models import DECODERS, SIZES, stock


@pytest.fixture
def tiny(tmp_path):
    stock("llama", **SIZES, **DECODERS["llama"]).save_pretrained(tmp_path)
    return generation.GenerationWorkload(str(tmp_path), torch.float32, prompt=80, steps=3)


def test_a_run_and_a_model_that_is_missing(command, monkeypatch, tiny, tmp_path):
    monkeypatch.setattr(generation, "workloads", lambda isa: [tiny, tiny._replace(model=str(tmp_path / "no" / "such"))])
    result = command("bench", "smollm2", "--threads", 1, "--rounds", 2, "--json", tmp_path / "report.json")
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "report.json").read_text())
    assert [(pair["shape"].split(",")[0], pair["nearest"]) for pair in report["speedups"]] == [
        (phase, other) for phase in ("first token", "decode") for other in ("stock sdpa", "plain PyTorch")
    ]
    for pair in report["speedups"]:
        assert pair["share"] == pair["nearest_timing"]["seconds"] / pair["timing"]["seconds"]
        assert pair["nearest_timing"]["accurate"]
    assert "could not be loaded" in report["skipped"][0]["reason"]


def test_a_wrong_model_is_inaccurate(tiny):
    forms._forms(tiny.model, tiny.dtype)[forms.PATCHED].model.layers[0].self_attn.scaling *= 1.05
    assert not any(pair.timing.accurate for pair in generation._speedups(tiny, [forms.one_round(tiny, False)]))


def test_it_is_skipped_without_transformers(command, monkeypatch):
    monkeypatch.setattr(generation, "find_spec", lambda name: None)
    result = command("bench", "smollm2")
    assert (result.exit_code, "Skipped smollm2: transformers is not installed" in result.output) == (0, True)


def test_the_isa_picks_the_workload():
    assert [work[1:3] for work in generation.workloads("avx512bf16")] == [(torch.bfloat16, 8000), (torch.bfloat16, 20)]
    assert [work[1:3] for work in generation.workloads("avx2")] == [(torch.float32, 4000), (torch.float32, 20)]
