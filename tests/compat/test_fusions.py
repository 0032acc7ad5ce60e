"""Fused layers give the stock results in few launches, and step aside whenever they would skip something."""

import copy
import functools
import inspect
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrize
from transformers import AutoModel, AutoModelForSpeechSeq2Seq, DynamicCache, DynamicLayer, StaticCache
from transformers.models.llama import modeling_llama as llama

from attnkit.compat.transformers import attention, fusions, patch
from attnkit.compat.transformers.fusions import projection
from attnkit.compat.transformers.fusions.recognition import code_of, names_checksum, original, source_checksum
from attnkit.nn import QuantisedWeight
from attnkit.ops import flash_attn
from tests.compat.tiny_models import (
    DECODERS,
    SIZES,
    assert_agree,
    assert_gradients_agree,
    build,
    generated_logits,
    padding,
    relative_error,
    stock,
    tokens,
)

GROUPED = DECODERS["llama"]
CAUSAL = {
    **{name: DECODERS[name] for name in ("mistral", "qwen3", "gemma2", "gemma3_text", "gpt2")},
    "llama": GROUPED | {"attention_bias": True, "mlp_bias": True},
    "qwen2": GROUPED,
    "gemma": GROUPED,
    "phi": {"qk_layernorm": True},
    "phi3": {"num_key_value_heads": 2, "partial_rotary_factor": 0.5},
}
WHISPER = {
    **{"vocab_size": 96, "d_model": 24, "num_mel_bins": 4, "max_source_positions": 6, "init_std": 0.3},
    **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 32))},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None},
}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def pair(family, *auto, **options):
    """Patched and stock, with no bias or norm's weight left at its start, where it would hide a mistake."""
    models = build(family, *auto, **options)
    for model in models:
        generator = torch.Generator().manual_seed(0)
        for parameter in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return models


def new_causal(family="llama", **options):
    return pair(family, **SIZES | CAUSAL[family] | options)


causal = functools.cache(new_causal)


def generate(model, kind="left", **options):
    return generated_logits(model, tokens(), padding(kind), **options)


@pytest.fixture
def launches(monkeypatch):
    """Counts the fused calls that ran, by what they did besides their plain job."""
    counts, extras = Counter(), ("norm_weight", "weight1", "weight2", "residual", "k_cache", "q_norm_weight")

    def watch(module, name):
        def spy(tensors, *options):
            label = " ".join([name, *(extra for extra in extras if extra in tensors)])
            result = real(tensors, *options)
            counts.update([label] * (result is not None))
            return result

        real = getattr(module, name)
        monkeypatch.setattr(module, name, spy)

    watch(projection, "fused_linear")
    watch(fusions.attention, "fused_rope")
    return counts


@pytest.mark.parametrize("path", fusions.ORIGINALS)
def test_each_original_is_the_code_that_was_read(path):
    """If transformers has changed one, bring its mixin up to date, and then its checksums."""
    code = code_of(original(path))
    assert [hex(names_checksum(code)), hex(source_checksum(code))] == list(map(hex, fusions.ORIGINALS[path][:2]))


def test_an_original_that_has_changed_stays_stock_and_is_reported(monkeypatch):
    for path, (names, source, mixin) in fusions.ORIGINALS.items():
        monkeypatch.setitem(fusions.ORIGINALS, path, (names, source + 1, mixin))
    report = patch(stock("llama", **SIZES))
    assert not [name for name in report.swapped if name.startswith("fused")]
    assert report.left["fusion: LlamaDecoderLayer (none is written for its code)"] == 2


@pytest.mark.parametrize("family", CAUSAL)
def test_generation(family, launches):
    for kind in ("none", "left", "holes"):
        assert_agree(causal(family), lambda model, kind=kind: generate(model, kind))
    assert_agree(causal(family), lambda model: generate(model, num_beams=2))
    linear = sum(count for label, count in launches.items() if label.startswith("fused_linear"))
    assert linear == 4 * 3 * SIZES["num_hidden_layers"] * 4
    assert all(isinstance(layer, fusions.layers.Layer) for layer in layers_of(causal(family)[0]))
    assert any("k_cache" in label for label in launches) == (family not in ("mistral", "gpt2", "phi"))


def layers_of(model):
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


@pytest.fixture
def recorded(monkeypatch):
    """Makes tiny inputs count as large ones, and lists the calls of the operators that have gradients."""
    calls = []
    monkeypatch.setattr(fusions.module.Fused, "_least_recorded", 1)
    for module, name in ((fusions.attention, "rope"), (projection, "swiglu")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, **k: calls.append(real) or real(*a, **k))
    return calls


@pytest.mark.parametrize("family", CAUSAL)
def test_gradients(family, recorded):
    assert_gradients_agree(causal(family), lambda model: model(tokens(), labels=tokens()).loss)
    assert len(recorded) == {"gpt2": 0, "phi": 2}.get(family, 4)


@pytest.mark.parametrize(("family", "kind", "calls"), [("llama", "none", 0), ("llama", "left", 2), ("gpt2", "none", 0)])
def test_small_attention_under_autograd_stays_with_sdpa(family, kind, calls, monkeypatch):
    def loss(model):
        return model(tokens(), attention_mask=padding(kind)).logits[:, 3:].square().mean()

    models, seen = [stock(family, implementation="sdpa", **SIZES | CAUSAL[family]) for _ in range(2)], []
    patch(models[0])
    monkeypatch.setattr(attention, "flash_attn", lambda *a, **k: seen.append(1) or flash_attn.flash_attn(*a, **k))
    assert_gradients_agree(models, loss)
    assert len(seen) == calls
    monkeypatch.setattr(attention.speed, "_LEAST_RECORDED_ATTENTION", 0)
    loss(models[0])
    assert len(seen) == calls + 2


@pytest.mark.parametrize("family", ["llama", exhaustive("gemma3_text"), exhaustive("gpt2")])
@torch.no_grad()
def test_bfloat16_is_as_close_as_stock(family):
    def decode(model):
        cache = model(tokens()).cache
        return torch.cat([model(part, cache=cache).logits for part in tokens(6).split([1, 1, 4], 1)], 1).float()

    models = [model.bfloat16() for model in new_causal(family)]
    exact = decode(copy.deepcopy(models[1]).float())
    ours, theirs = (relative_error(decode(model), exact) for model in models)
    assert ours <= 2 * theirs


@torch.no_grad()
def test_a_decode_step_is_six_launches_a_layer_and_lowers_nothing(launches, monkeypatch):
    model, _ = causal()
    cache = model(tokens()).cache
    model(tokens(1), cache=cache)
    address, calls = cache.layers[0].keys.data_ptr(), []
    launches.clear()
    monkeypatch.setattr(flash_attn, "lower", lambda *_: pytest.fail("attention was lowered again"))
    monkeypatch.setattr(attention, "flash_attn", lambda *a, **k: calls.append(1) or flash_attn.flash_attn(*a, **k))
    model(tokens(1), cache=cache)
    assert launches == {
        "fused_linear norm_weight weight1 weight2": 2,
        "fused_rope k_cache": 2,
        "fused_linear norm_weight weight1": 2,
        "fused_linear residual": 4,
    }
    assert (len(calls), cache.layers[0].keys.data_ptr()) == (2, address)


@pytest.mark.parametrize(
    ("family", "window", "kind"),
    [("llama", None, "left"), ("qwen3", 26, "none"), exhaustive("phi3", 99, "left"), exhaustive("mistral", 26, "left")],
)
def test_repeated_steps_are_played_from_a_record(family, window, kind, launches):
    """A window of 26 is full after six steps. Its layer then writes its own cache, and has no record."""
    models = new_causal(family, sliding_window=window)
    assert_agree(models, lambda model: generate(model, kind, steps=10))
    late = {"qwen3": 3, "mistral": 6}.get(family, 0)
    writes = ["k_cache" in label for label in launches.elements() if label.startswith("fused_rope")]
    assert (writes.count(True), writes.count(False)) == (4, 2 + late)
    assert_agree(models, lambda model: generate(model, kind, steps=10, num_beams=2))


def test_a_record_follows_the_cache_and_the_inputs():
    def run(model):
        def steps(count, batch=2, **options):
            return [model(ids, cache=cache, **options).logits.flatten() for ids in tokens(count, batch).split(1, 1)]

        cache = model(tokens(2)).cache
        logits = steps(66)  # which outgrow the buffers
        cache.crop(-3)
        logits += (
            steps(3) + steps(1, attention_mask=padding("holes", 69)) + steps(1, attention_mask=padding("left", 70))
        )
        cache.batch_select_indices(torch.tensor([1]))
        return torch.cat(logits + steps(3, batch=1))

    assert_agree(causal(), run)


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn.o_proj", "mlp", "mlp.act_fn"])
@torch.no_grad()
def test_no_record_skips_a_hook(name):
    model, seen = new_causal()[0], []
    with layers_of(model)[0].get_submodule(name).register_forward_hook(lambda *_: seen.append(name)):
        generate(model, steps=6)
    assert len(seen) == 6


@torch.no_grad()
def test_a_record_keeps_no_buffer_of_the_cache():
    model, _ = causal()
    cache = model(tokens()).cache
    for _ in range(4):
        model(tokens(1), cache=cache)
    memory = StorageWeakRef(cache.layers[0].keys.untyped_storage())
    cache.reset()
    assert memory.expired()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_cache_outgrows_its_buffers_and_changes_mode(family):
    def run(model):
        with torch.inference_mode():
            cache = model(tokens(1), cache=model(tokens()).cache).cache
        logits = [model(tokens(count), cache=cache).logits for count in (1, 43, 1, 1)]
        cache.crop(-3)
        return torch.cat([*logits, model(tokens(2), cache=cache).logits], dim=1)

    assert_agree(causal(family), run)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "mpnet"])
def test_encoders(family, launches):
    models = pair(family, AutoModel, **SIZES, hidden_dim=32)
    for kind in ("none", "right"):
        assert_agree(models, lambda model, kind=kind: model(tokens(), padding(kind)).last_hidden_state)
    assert launches["fused_linear weight1 weight2"] == 4
    assert launches["fused_linear residual"] == (4 if family == "mpnet" else 8)


def test_vit(launches):
    models, pixels = pair("vit", AutoModel, **SIZES, image_size=8, patch_size=4), torch.randn(2, 3, 8, 8)
    assert_agree(models, lambda model: model(pixels).last_hidden_state)
    assert launches.total() == 8 == 2 * launches["fused_linear residual"]


@pytest.mark.parametrize("beams", [1, 2])
def test_whisper(launches, beams):
    def run(model):
        options = {"return_dict_in_generate": True, "output_logits": True, "num_beams": beams}
        return torch.stack(model.generate(audio, min_new_tokens=3, max_new_tokens=3, **options).logits)

    audio = torch.randn(2, 4, 12)
    assert_agree(pair("whisper", AutoModelForSpeechSeq2Seq, **WHISPER), run)
    assert launches["fused_linear norm_weight weight1 weight2"] == 1 + 3
    assert launches["fused_linear weight1"] == 1  # the encoder's keys and values


def test_a_mixture_keeps_its_experts_and_fuses_the_rest(launches):
    assert_agree(pair("mixtral", **SIZES | GROUPED, num_local_experts=2), generate)
    assert launches["fused_linear residual"] == launches["fused_linear norm_weight weight1 weight2"] == 6


# Stepping aside


def doubled(output):
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


def replace_forward(module):
    module.forward = lambda *args, forward=module.forward, **kwargs: doubled(forward(*args, **kwargs))


def subclass(module):
    class Changed(type(module)):
        def forward(self, *args, **kwargs):
            return doubled(super().forward(*args, **kwargs))

    module.__class__ = Changed


def double_input(module, args, kwargs):
    return (doubled(args), kwargs) if args else (args, kwargs | {"hidden_states": 2 * kwargs["hidden_states"]})


CHANGES = {
    "hook": lambda module: module.register_forward_hook(lambda module, args, output: doubled(output)),
    "pre-hook": lambda module: module.register_forward_pre_hook(double_input, with_kwargs=True),
    "forward": replace_forward,
    "subclass": subclass,
}


@pytest.mark.parametrize(
    ("family", "change"),
    [
        *(("qwen3", change) for change in ("hook", "forward")),
        *(exhaustive("qwen3", change) for change in ("pre-hook", "subclass")),
        *(exhaustive(family, "hook") for family in ("gemma3_text", "gpt2", "phi", "phi3")),
    ],
)
def test_a_change_to_any_module_of_a_layer_is_seen(family, change):
    models = new_causal(family)
    for name, _ in layers_of(models[1])[1].named_modules():
        changed = copy.deepcopy(models)
        for model in changed:
            CHANGES[change](layers_of(model)[1].get_submodule(name))
        assert_agree(changed, lambda model: generate(model, steps=2))


def new_weight(module):
    if hasattr(module, "weight"):
        module.weight = nn.Parameter(2 * module.weight)


def new_data(module):
    if hasattr(module, "weight"):
        module.weight.data = 2 * module.weight.data


def transposed_data(module):
    if hasattr(module, "weight") and len(set(module.weight.shape)) == 1:
        module.weight.data = module.weight.data.t()


def swapped(module):
    if hasattr(module, "weight"):
        torch.utils.swap_tensors(module.weight, nn.Parameter(2 * module.weight))


def new_child(module):
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, Adapter(child))


def new_epsilon(module):
    vars(module).update({name: 0.5 for name in ("eps", "variance_epsilon") if name in vars(module)})


@pytest.mark.parametrize(
    ("family", "change"),
    [
        *(("qwen3", change) for change in (CHANGES["hook"], new_weight)),
        *(exhaustive("qwen3", change) for change in (*list(CHANGES.values())[1:], new_child, new_epsilon)),
        *(("gpt2", change) for change in (new_data, transposed_data, swapped)),  # these two read weights through views
        *(exhaustive("phi3", change) for change in (new_data, swapped)),
    ],
)
def test_a_change_between_two_steps_is_seen(family, change):
    def run(model, name):
        cache = model(tokens()).cache
        for _ in range(2):  # the second is recorded
            model(tokens(1), cache=cache)
        change(layers_of(model)[1].get_submodule(name))
        return model(tokens(1), cache=cache).logits

    for name, _ in layers_of(causal(family)[1])[1].named_modules():
        assert_agree(copy.deepcopy(causal(family)), functools.partial(run, name=name))


@torch.no_grad()
def test_steps_share_their_bindings_until_the_model_or_the_cache_goes(monkeypatch):
    model = new_causal()[0]
    caches = [model(tokens(1), cache=model(tokens()).cache).cache for _ in range(2)]
    with monkeypatch.context() as patched:
        patched.setattr(projection, "operands_of", lambda _: pytest.fail("a layer was bound again"))
        model(tokens(1), cache=caches[0])
    weight, cache = weakref.ref(layers_of(model)[0].mlp.up_proj.weight), weakref.ref(caches.pop())
    del model
    assert weight() is cache() is None


@pytest.mark.parametrize("family", ["llama", exhaustive("phi3"), exhaustive("gpt2")])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantised_weights(family, weights, launches):
    ours, theirs = new_causal(family)
    patch(ours, weights=weights)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.data = mine.dequantize() if isinstance(mine, QuantisedWeight) else mine.data
    assert isinstance(next(layers_of(ours)[0].mlp.parameters()), QuantisedWeight)
    assert_agree((ours, theirs), generate)
    assert launches.total() >= 4 * 3 * SIZES["num_hidden_layers"]


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight

    def forward(self, x):
        return self.base(x) + x[..., :1]


def test_replaced_children_and_parametrised_weights(launches):
    models = new_causal()
    generate(models[0])
    for first, second in map(layers_of, models):
        first.self_attn.v_proj, first.mlp.up_proj = Adapter(first.self_attn.v_proj), Adapter(first.mlp.up_proj)
        first.input_layernorm, second.mlp.act_fn = nn.Identity(), nn.Tanh()
        for module in (second.self_attn.o_proj, second.post_attention_layernorm):
            parametrize.register_parametrization(module, "weight", nn.Tanh())
    launches.clear()
    assert_agree(models, generate)
    assert launches["fused_linear norm_weight weight1 weight2"] == 3  # the second layer's


@pytest.mark.parametrize("before", [True, False], ids=["before patch", "after patch"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((kind, "forward") for kind in (llama.LlamaDecoderLayer, llama.LlamaAttention, llama.LlamaMLP, nn.Linear)),
        (type(llama.ACT2FN["silu"]), "forward"),
        (llama, "apply_rotary_pos_emb"),
        (llama, "rotate_half"),
        (DynamicCache, "update"),
        (DynamicLayer, "update"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_monkeypatches(monkeypatch, owner, name, before):
    models, function = None if before else new_causal(), getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(function)(lambda *a, **k: doubled(function(*a, **k))))
    assert_agree(models or new_causal(), generate)


def test_a_global_hook_sees_every_module(launches):
    def calls(model):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
            generate(model)
        return seen

    assert calls(causal()[0]) == calls(causal()[1])
    assert not launches


def test_backward_hooks_run(recorded):
    model, seen = new_causal()[0], []
    mlp = layers_of(model)[0].mlp
    for module in (mlp, layers_of(model)[1].mlp.act_fn):
        module.register_full_backward_hook(lambda module, *_: seen.append(module))
    model(tokens()).logits.sum().backward()
    assert (len(seen), len(recorded)) == (2, 2)  # the rotations


@pytest.mark.filterwarnings("ignore:attnkit leaves this attention")
@pytest.mark.parametrize("wanted", ["hidden_states", "attentions"])
def test_outputs_are_captured_and_the_hooks_cost_nothing_afterwards(launches, wanted):
    models = new_causal()
    assert_agree(models, lambda model: torch.stack(model(tokens(), **{f"output_{wanted}": True})[wanted]))
    launches.clear()
    assert_agree(models, lambda model: model(tokens()).logits)
    assert launches["fused_linear residual"] == 4


@pytest.mark.parametrize(
    ("family", "auto", "options"),
    [
        ("gpt2", AutoModel, SIZES | {"attn_pdrop": 0.0}),
        ("phi3", AutoModel, SIZES | {"resid_pdrop": 0.3}),
        ("bert", AutoModel, SIZES | {"attention_probs_dropout_prob": 0.0}),
        ("whisper", AutoModel, WHISPER | {"activation_dropout": 0.3}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dropout_in_training_mode(family, auto, options):
    def run(model):
        torch.manual_seed(0)
        inputs = {"input_features": torch.randn(2, 4, 12), "decoder_input_ids": tokens()}
        return model.train()(**inputs if family == "whisper" else {"input_ids": tokens()}).last_hidden_state

    assert_agree(pair(family, auto, **options), run)


@torch.no_grad()
def test_autocast_tracers_and_other_devices(launches):
    model, _ = new_causal()
    with torch.autocast("cpu", torch.bfloat16):
        assert model(tokens()).logits.dtype == torch.bfloat16
    mlp, x = layers_of(model)[0].mlp, torch.randn(3, 32)
    results = [torch.compile(mlp, backend="eager", fullgraph=True)(-x)]
    if hasattr(torch.jit, "trace"):
        results.append(torch.jit.trace(mlp, x, check_trace=False)(-x))
    assert copy.deepcopy(mlp).to("meta")(x.to("meta")).is_meta
    assert not launches
    assert all(relative_error(result, mlp(-x)) < 1e-4 for result in results)


class Doubling(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, 2 * values, *args, **kwargs)


@pytest.mark.parametrize("make", [Doubling, functools.partial(StaticCache, max_cache_len=32)], ids=["own", "static"])
def test_other_caches_do_their_own_writing(launches, make):
    assert_agree(causal(), lambda model: generate(model, cache=make(config=model.config)))
    assert (launches["fused_rope"], launches["fused_rope k_cache"]) == (6, 0)


def test_a_class_is_known_by_its_code_and_not_by_its_name():
    class Renamed(llama.LlamaMLP):
        def forward(self, x):
            down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
            return down_proj

    class LlamaMLP(llama.LlamaMLP):
        def forward(self, x):
            down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) + self.up_proj(x))
            return down_proj

    model = stock("llama", **SIZES)
    for layer, kind in zip(layers_of(model), (Renamed, LlamaMLP), strict=True):
        layer.mlp.__class__ = kind
    assert [name for name in patch(model).swapped if "MLP:" in name] == ["fused MLP: Renamed"]


def test_a_layer_keeps_its_signature_and_its_errors():
    ours, theirs = (layers_of(model)[0] for model in causal())
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    x = torch.randn(1, 2, 32)
    with torch.no_grad():
        for call in (lambda: ours.mlp(x, x), lambda: ours.mlp(x, x=x), ours.mlp):
            with pytest.raises(TypeError):
                call()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            ours.mlp(x[..., :5])
