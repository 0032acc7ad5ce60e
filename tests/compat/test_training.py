"""Models train with attention dropout, in the kernel."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from attnkit.compat.transformers import attention
from attnkit.problem.dropout import draw_seed, kept
from tests.compat.tiny_models import DECODERS, SIZES, assert_gradients_agree, build, padding, relative_error, tokens

pytestmark = pytest.mark.filterwarnings("error:attnkit")
AUTO = {"bert": AutoModelForMaskedLM}
OPTIONS = {"bert": {}, "gpt2": {}} | {x: DECODERS[x] | {"attention_dropout": 0.3} for x in ("mistral", "deepseek_v3")}


def models_of(family, patched=True):
    auto = AUTO.get(family, AutoModelForCausalLM)
    return [model.train() for model in build(family, auto, patched, **SIZES | OPTIONS[family])]


def loss(model, kind="right", **options):
    torch.manual_seed(1)
    mask = padding(kind)
    return model(tokens(), attention_mask=mask, use_cache=False, **options).logits[mask.bool()].square().mean()


def use_the_kernels_mask(monkeypatch, model):
    """Make `eager` drop what the kernel does. The model's other dropouts then get the same random numbers too."""
    file = sys.modules[type(model).__module__]
    eager = file.eager_attention_forward

    def attend(module, query, key, value, mask, dropout, **options):
        _, p = eager(module, query, key, value, mask, dropout=0.0, **options)
        batch, heads, queries, keys = p.shape
        p = p * kept(dropout, draw_seed(p.device), torch.arange(batch), heads, torch.arange(queries), keys)
        out = p @ value.repeat_interleave(heads // value.shape[1], 1) / (1 - dropout)
        return out.transpose(1, 2).contiguous(), None

    monkeypatch.setattr(file, "eager_attention_forward", attend)


@pytest.mark.parametrize(("kind", "patched"), [("none", False), ("left", True), ("holes", True)])
@pytest.mark.parametrize("family", OPTIONS)
def test_gradients_are_those_of_eager_with_the_same_mask(family, kind, patched, monkeypatch):
    models = models_of(family, patched)
    use_the_kernels_mask(monkeypatch, models[1])
    assert_gradients_agree(models, lambda model: loss(model, kind))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_checkpointing_replays_the_mask(family, reentrant):
    model, gradients = models_of(family)[0], []
    for _ in range(2):
        loss(model).backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
        model.zero_grad()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert relative_error(*gradients) < 1e-6


def test_a_training_step_compiles_into_one_graph():
    torch.compiler.reset()
    model = models_of("bert")[0]
    del model.bert.encoder.layer[1:]
    assert_gradients_agree([torch.compile(model, fullgraph=True, backend="eager"), model], loss)


def test_a_layer_in_eval_mode_drops_nothing_whatever_it_passes():
    layer, x = torch.nn.Module().eval(), torch.randn(1, 2, 5, 8)
    assert torch.equal(*(attention.attend(layer, x, x, x, None, rate, is_causal=False)[0] for rate in (0.5, 0.0)))
