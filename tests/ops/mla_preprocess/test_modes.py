"""Every mode, layout and size, against the formula."""

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.mla import CACHE_MODES, QUANT_MODES, check_call, copied, make_call, outcome, through_module, to_nz
from tests.support.process import threads

each_quant_mode = pytest.mark.parametrize("quant_mode", QUANT_MODES)


@each_quant_mode
@pytest.mark.parametrize("cache_mode", CACHE_MODES)
def test_modes(backend, dtype, quant_mode, cache_mode):
    check_call(make_call(quant_mode, cache_mode, dtype))


@each_quant_mode
def test_without_query_compression(backend, quant_mode):
    check_call(make_call(quant_mode, rank=0))


@each_quant_mode
@pytest.mark.parametrize("tokens", [0, 1, 2, 3, 4, 5, 6, 7, 97, 200])
def test_token_counts(backend, quant_mode, tokens):
    check_call(make_call(quant_mode, "combined", torch.float32, tokens=tokens))


@each_quant_mode
@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden": 3, "heads": 1, "rank": 3, "nope": 1, "latent": 1, "rotary": 2},
        {"hidden": 77, "heads": 5, "rank": 45, "nope": 21, "latent": 83, "rotary": 38},
        {"hidden": 8256, "heads": 1, "rank": 32, "nope": 131, "latent": 32, "rotary": 16},
        {"hidden": 64, "heads": 1, "rank": 1100, "nope": 16, "latent": 1030, "rotary": 16},
        {"hidden": 33, "heads": 2, "rank": 0, "nope": 3, "latent": 7, "rotary": 2050},
    ],
    ids=["least", "odd", "long input", "long latents", "wide rotary"],
)
def test_sizes(backend, quant_mode, sizes):
    check_call(make_call(quant_mode, "combined", torch.float32, tokens=17, **sizes))


@pytest.mark.parametrize(("tokens", "nope"), [(1, 2), (8, 18), (8, 17)])
def test_bfloat16_takes_w_uk_in_pairs_of_rows_or_singly(backend, tokens, nope):
    check_call(make_call(tokens=tokens, hidden=77, rank=45, nope=nope, latent=83))


@pytest.mark.parametrize(
    "absent",
    [
        ("cos", "sin"),
        ("input_norm_weight",),
        ("input_norm_bias", "q_norm_bias"),
        ("input_offset", "q_offset", "down_bias", "uq_bias"),
    ],
    ids=" ".join,
)
def test_optional_arguments(backend, absent):
    check_call(make_call("per_tensor_asymm") | dict.fromkeys(absent))


def test_other_forms_of_the_small_arguments(backend):
    call = make_call("per_tensor_asymm", "int8_nz")
    call["q_nope_scale"] = call["q_nope_scale"][:1].expand(3)
    other = {"quant_mode": 0, "cache_mode": 2, "q_nope_scale": call["q_nope_scale"][:1]}
    other |= {"cos": call["cos"].float(), "sin": call["sin"].float(), "slot_mapping": call["slot_mapping"].int()}
    other |= {name: call[name].view(torch.int32).long() + (7 << 32) for name in ("down_descale", "uq_descale")}
    assert_identical(outcome(copied(call) | other), outcome(call))


NZ_FORMS = {"rank 3": lambda w: w, "leading 1": lambda w: w[None], "tiles": lambda w: w.unflatten(1, (-1, 16))}


@pytest.mark.parametrize("form", NZ_FORMS)
@pytest.mark.parametrize("quant_mode", ["per_token_symm", "none"])
@pytest.mark.parametrize("groups", [1, 5])
def test_nz_weights(backend, form, quant_mode, groups):
    depth = groups * (16 if quant_mode == "none" else 32)
    call = make_call(quant_mode, hidden=depth, rank=depth, nope=32)
    nz = {name: NZ_FORMS[form](to_nz(call[name])) for name in ("w_down", "w_uq")} | {"w_uk": to_nz(call["w_uk"])}
    expected = outcome(copied(call))
    assert_identical(outcome(copied(call) | nz), expected)
    assert_identical(outcome(call | nz, through_module), expected)


@pytest.mark.parametrize("cache_mode", CACHE_MODES)
@pytest.mark.parametrize("unit_axis", [(), (1,)], ids=["rank 3", "rank 4"])
def test_caches_declared_as_rows(backend, cache_mode, unit_axis):
    call = make_call(cache_mode=cache_mode)
    expected = outcome(copied(call))
    rows = {name: x.view(len(x), 5, *unit_axis, -1) for name, x in call.items() if name.endswith("_cache")}
    assert_identical(outcome(call, lambda **call: attnkit.mla_preprocess(**call | rows)), expected)


@each_quant_mode
def test_a_token_depends_on_neither_its_batch_nor_the_threads(quant_mode):
    call = make_call(quant_mode, dtype=torch.float32, tokens=101, hidden=1536, heads=5)
    with threads(1):
        expected = outcome(copied(call))
    with threads(3):
        assert_identical(outcome(copied(call)), expected)
    alone = call | {name: call[name][99:100] for name in ("x", "cos", "sin", "slot_mapping")}
    assert_identical(outcome(alone)[:3], tuple(x[99:100] for x in expected[:3]))
