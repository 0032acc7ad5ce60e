"""The registered operator under PyTorch's tracers and autograd."""

import pytest
import torch

import attnkit
from attnkit import write_kv_cache
from attnkit.runtime import torch_internals
from tests.support.accuracy import assert_identical
from tests.support.cache_writes import INT8, assert_same_bits, copied, make_call
from tests.support.tracing import Recorder

RECIPES = [(torch.bfloat16, 0), (INT8, 0), (INT8, 3)]


@pytest.mark.parametrize(("stored", "mode"), RECIPES, ids=str)
def test_opcheck(stored, mode):
    call = make_call(stored, mode, offsets=True)
    with Recorder() as recorder:
        write_kv_cache(**copied(call))
    operator, arguments = recorder.calls[-1]
    assert operator is torch.ops.attnkit.write_kv_cache.default
    torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize(("stored", "mode"), RECIPES, ids=str)
def test_versions_count_what_is_written(stored, mode):
    call = make_call(stored, mode, offsets=True)
    versions = {name: x._version for name, x in call.items() if isinstance(x, torch.Tensor)}
    write_kv_cache(**call)
    scales = {"k_scale", "k_offset", "v_scale", "v_offset"} if mode else set()
    assert {name for name in versions if call[name]._version > versions[name]} == {"k_cache", "v_cache"} | scales


@pytest.mark.parametrize("stored", [torch.bfloat16, INT8], ids=str)
def test_one_compiled_graph_writes_and_attends_at_every_length(stored):
    def step(q, k, v, cache, scales, slots, table, used):
        options = {"k_scale": scales[0], "v_scale": scales[1], "k_quant_mode": 5, "v_quant_mode": 5}
        options = options if stored == INT8 else {}
        write_kv_cache(k, v, cache[:, 0], cache[:, 1], slots, **options)
        return attnkit.flash_attn(q.transpose(1, 2), *cache.unbind(1), block_table=table, seqused_kv=used, **options)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    table = torch.tensor([[6, 0, 3, 1]])
    with torch._dynamo.config.patch(error_on_recompile=True), attnkit.backend("reference"):
        for length in (5, 17, 40):
            j = torch.arange(length)
            call = {"q": torch.randn(1, 6, length, 16).bfloat16(), "table": table, "used": torch.tensor([length])}
            call |= {side: torch.randn(length, 3, 16).bfloat16() for side in "kv"}
            call |= {"cache": torch.zeros(7, 2, 11, 3, 16, dtype=stored), "scales": torch.zeros(2, 7, 3, 11)}
            call["slots"] = table[0, j // 11] * 11 + j % 11
            expected = copied(call)
            assert_identical(compiled(**call), step(**expected))
            assert call["cache"].any()
            assert_same_bits(call, expected)


@pytest.mark.parametrize(("sliced", "private"), [("inside", True), ("outside", True), ("inside", False)])
def test_inductor_writes_into_the_right_layer(sliced, private, monkeypatch):
    if not private:  # as if PyTorch had renamed what a symbolic size holds
        monkeypatch.setattr(torch_internals, "_pin_if_made_in_graph", lambda target, offset: offset.renamed)

    def write(k, cache, slots):
        write_kv_cache(k, None, cache[1] if sliced == "inside" else cache, None, slots)

    torch.compiler.reset()
    compiled = torch.compile(write, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length, layer in ((5, 1), (9, 1 if sliced == "inside" else 2)):
            k, layers, expected = torch.randn(length, 2, 16), torch.zeros(3, 7, 4, 2, 16), torch.zeros(3, 28, 2, 16)
            compiled(k, layers if sliced == "inside" else layers[layer], torch.arange(length))
            expected[layer, :length] = k
            assert_identical(layers.flatten(1, 2), expected)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_backward_through_a_written_cache_raises(compiled):
    def step(k, v, cache, slots):
        write_kv_cache(k, v, cache[0], cache[1], slots)
        return cache[1].sum()

    torch.compiler.reset()
    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    v, cache = torch.randn(1, 2, 8, requires_grad=True), torch.zeros(2, 3, 4, 2, 8)
    total = step(torch.randn(1, 2, 8), v, cache, torch.tensor([5]))
    assert_identical(cache[1, 1, 1], v[0])
    with pytest.raises(NotImplementedError, match="no backward pass"):
        total.backward()


def test_a_quantised_cache_refuses_gradients():
    call = make_call(INT8, 5)
    call["v"].requires_grad_()
    before = copied(call)
    with pytest.raises(NotImplementedError, match="v requires a gradient"):
        write_kv_cache(**call)
    assert_same_bits(call, before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    expected = make_call(INT8, 5)
    with mode():
        call = copied(expected)
        write_kv_cache(**call | {"k": expected["k"].clone().requires_grad_()})
    write_kv_cache(**expected)
    assert_same_bits(call, expected)
