"""`MLAPreprocess` as a module: what it holds, and how that travels."""

import copy
import pickle

import pytest
import torch

from attnkit.nn import MLAPreprocess
from tests.support.accuracy import assert_identical
from tests.support.mla import (
    CACHE_MODES,
    CALL_ARGUMENTS,
    QUANT_MODES,
    copied,
    make_call,
    outcome,
    through_module,
    to_nz,
)


def module_for(call):
    return MLAPreprocess(**{name: value for name, value in call.items() if name not in CALL_ARGUMENTS})


def assert_does_the_call(module, call):
    actual = outcome(copied(call), lambda **call: module(*map(call.get, CALL_ARGUMENTS)))
    assert_identical(actual, outcome(copied(call)))


@pytest.fixture
def call():
    return make_call("per_tensor_asymm", "int8_nz", torch.float32)


@pytest.mark.parametrize("quant_mode", QUANT_MODES)
@pytest.mark.parametrize("cache_mode", CACHE_MODES)
def test_it_returns_what_the_function_returns(quant_mode, cache_mode):
    call = make_call(quant_mode, cache_mode, rank=0) | {"return_q_latent": False, "eps": 0.1}
    assert_identical(outcome(copied(call), through_module), outcome(call))


def test_it_owns_plain_contiguous_weights(call):
    given = copied(call) | {"w_down": to_nz(call["w_down"]), "w_uq": call["w_uq"].T.contiguous().T}
    module = module_for(given)
    given["w_uk"].zero_()
    for name, weight in module.state_dict().items():
        assert weight.is_contiguous()
        assert_identical(weight, call[name])


@pytest.mark.parametrize("travel", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_copies(call, travel):
    module = module_for(call)
    assert_does_the_call(module, call)
    twin = travel(module)
    module.w_down.zero_()
    assert_does_the_call(twin, call)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_loading_a_state_dict(call, device):
    module = module_for(make_call("per_tensor_asymm", "int8_nz", torch.float32)).to(device)
    module.load_state_dict(module_for(call).state_dict(), assign=device == "meta")
    assert_does_the_call(module, call)


def test_a_cast_leaves_the_scales_exact(call):
    floats = [name for name, x in call.items() if torch.is_tensor(x) and x.is_floating_point() and "scale" not in name]
    assert_does_the_call(module_for(call).bfloat16(), call | {name: call[name].bfloat16() for name in floats})


def test_compiled(call):
    torch.compiler.reset()
    assert_does_the_call(torch.compile(module_for(call), fullgraph=True, backend="aot_eager"), call)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w_up": torch.ones(1)}, "w_up is not an argument"),
        ({"w_uk": None}, "w_uk is None"),
        ({"w_down": torch.ones(3)}, "w_down has shape"),
        ({"uq_descale": torch.ones(3)}, "uq_descale has shape"),
        ({"q_scale": 0.5}, "q_scale is of type float"),
        ({"cache_mode": "paged"}, "cache_mode is 'paged'"),
    ],
)
def test_bad_weights_are_refused_at_once(call, changes, message):
    with pytest.raises(ValueError, match=message):
        module_for(call | changes)
