"""Each norm of transformers gets the formula that it computes, or is left."""

import copy
import itertools
from importlib import import_module

import pytest
import torch

from attnkit.compat.modules.mixins import mix_in
from attnkit.compat.transformers import norms

WIDTH = 96
FORMULAS = {
    "qwen3.Qwen3RMSNorm": norms.LlamaNorm,
    "llama4.Llama4TextRMSNorm": norms.LlamaNorm,
    "mt5.MT5LayerNorm": norms.T5Norm,
    "qwen3_next.Qwen3NextRMSNorm": norms.GemmaNorm,
    "gpt_oss.GptOssRMSNorm": norms.PlainNorm,
    "nemotron_h.NemotronHRMSNorm": norms.PlainNorm,
    "gemma4.Gemma4RMSNorm": norms.PlainNorm,
    "cohere2.Cohere2LayerNorm": norms.CohereNorm,
    "olmo.OlmoLayerNorm": norms.OlmoNorm,
}


def norm(path, *arguments, **options):
    family, name = path.split(".")
    return getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(*arguments, **options)


CASES = {
    **{path: (lambda path=path: norm(path, WIDTH), formula) for path, formula in FORMULAS.items()},
    "no scale": (lambda: norm("gemma4.Gemma4RMSNorm", WIDTH, with_scale=False), norms.PlainNorm),
    "weightless": (lambda: norm("llama4.Llama4TextWeightlessRMSNorm"), norms.PlainNorm),
    "a row for each head": (lambda: norm("cohere.CohereLayerNorm", (4, WIDTH)), norms.CohereNorm),
    "torch": (lambda: torch.nn.RMSNorm(WIDTH), norms.TorchNorm),
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
@pytest.mark.parametrize("case", CASES)
def test_results_have_the_stock_dtype_and_roundings(case):
    make, formula = CASES[case]
    for of_x, of_weight in itertools.product([torch.float32, torch.bfloat16], repeat=2):
        stock, x = make().to(of_weight), torch.randn(16, 4, WIDTH, dtype=of_x)
        for weight in stock.parameters():
            torch.nn.init.normal_(weight)
        assert norms.mixin_of(stock) is formula
        mix_in(ours := copy.deepcopy(stock), formula)
        got, wanted = ours(x), stock(x)
        assert got.dtype == wanted.dtype
        assert torch.isclose(got, wanted, rtol=1e-5, atol=1e-6).float().mean() > 0.995


@pytest.mark.parametrize(
    "path", ["qwen3_next.Qwen3NextRMSNormGated", "nemotron.NemotronLayerNorm1P", "convnext.ConvNextLayerNorm"]
)
def test_other_formulas_are_left(path):
    assert norms.mixin_of(norm(path, WIDTH)) == "no fused equivalent"


@pytest.mark.parametrize("wrong", [norms.PlainNorm, norms.CohereNorm])
def test_the_probe_catches_a_wrong_entry_in_the_table(monkeypatch, wrong):
    monkeypatch.setattr(norms, "_mixin_for", lambda _: wrong)
    assert "probe" in norms.mixin_of(norm("llama.LlamaRMSNorm", WIDTH))


def test_what_the_kernels_would_refuse_or_someone_has_replaced_is_left():
    assert "probe" in norms.mixin_of(norm("llama.LlamaRMSNorm", WIDTH, eps=0.0))
    replaced = norm("llama.LlamaRMSNorm", WIDTH)
    replaced.forward = torch.tanh
    assert "replaced" in norms.mixin_of(replaced)
