"""The registered operator under PyTorch's tracers and autograd."""

import pytest
import torch

from attnkit import mla_preprocess
from tests.support.accuracy import assert_identical
from tests.support.memory import map_tensors
from tests.support.mla import CACHES, copied, make_call, outcome
from tests.support.tracing import operator_arguments


@pytest.mark.parametrize("modes", [("none", "combined"), ("per_tensor_asymm", "int8_nz")], ids=" ".join)
def test_opcheck(modes):
    operator, call = torch.ops.attnkit.mla_preprocess.default, make_call(*modes)
    torch.library.opcheck(operator, operator_arguments(operator, lambda: mla_preprocess(**call)))


def test_versions_count_what_is_written():
    call = make_call()
    versions = map_tensors(lambda x: x._version, call)
    mla_preprocess(**call)
    assert {name for name, x in call.items() if torch.is_tensor(x) and x._version > versions[name]} == set(CACHES)


def test_meta_tensors_give_the_shapes():
    results = mla_preprocess(**map_tensors(lambda x: x.to("meta"), make_call(cache_mode="int8_nz")))
    assert [(x.shape, x.dtype) for x in results[:2]] == [((9, 3, 64), torch.int8), ((9, 3, 16), torch.bfloat16)]


def test_one_inductor_graph_writes_into_the_right_layer_at_every_length(compile_only_once):
    def step(layers, call):
        return mla_preprocess(**call, kv_cache=layers[1])

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for tokens in (7, 23, 40):
        call = make_call("per_token_symm", "combined", tokens=tokens)
        del call["kv_cache"]
        layers, expected = (torch.zeros(3, 11, 5, 1, 80, dtype=torch.bfloat16) for _ in range(2))
        assert_identical(compiled(layers, call), step(expected, call))
        assert expected[1].any()
        assert_identical(layers, expected)


def test_numbered_modes_compile():
    call = make_call("per_tensor_asymm", "int8_nz")
    compiled = torch.compile(mla_preprocess, fullgraph=True, dynamic=True, backend="eager")
    assert_identical(compiled(**copied(call) | {"quant_mode": 0, "cache_mode": 2}), mla_preprocess(**call))


def test_int8_results_refuse_gradients():
    call = make_call(cache_mode="int8_nz")
    expected = outcome(copied(call))
    call["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="x requires a gradient"):
        mla_preprocess(**call)
    with torch.no_grad():
        assert_identical(outcome(call), expected)
