"""Every operator under PyTorch's compiler, modes and autograd."""

from contextlib import contextmanager

import pytest
import torch

from tests.support.accuracy import assert_identical
from tests.support.memory import STRIDES, map_tensors
from tests.support.samples import inputs_of, with_fresh_targets


def test_one_compiled_graph_serves_every_length(sample, compile_only_once):
    compiled = torch.compile(sample.run, fullgraph=not sample.takes_functions, dynamic=True, backend="aot_eager")
    for length in (37, 5, 40):
        call = map_tensors(STRIDES["outer axes reversed"], sample.make(length))
        results, expected = (run(with_fresh_targets(call)) for run in (compiled, sample.run))
        torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)


def test_fake_results_are_laid_out_like_real_ones(sample):
    call = map_tensors(STRIDES["outer axes reversed"], sample.make(5))
    call.pop("metadata", None)
    real, fake = sample.run(call), sample.run(map_tensors(lambda x: x.to("meta"), call))
    assert [(x.dtype, x.shape, x.stride()) for x in fake] == [(x.dtype, x.shape, x.stride()) for x in real]


@contextmanager
def other_defaults():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.each_value
def test_modes_and_defaults_change_nothing(backend, sample):
    if backend == "triton" and sample.takes_functions:
        pytest.skip("PyTorch's function runs")
    call = sample.make(2)
    with other_defaults(), torch.inference_mode():
        direct = sample.run(with_fresh_targets(call))
    for tensor in inputs_of(call).values():
        tensor.requires_grad_()
    with torch.no_grad():
        expected = sample.run(with_fresh_targets(call))
        with other_defaults(), torch.device("meta"):
            dispatched = sample.run(with_fresh_targets(call))
    assert_identical((direct, dispatched), (expected, expected))


def with_input(call, place, tensor):
    name, index = place
    value = [*call[name][:index], tensor, *call[name][index + 1 :]] if isinstance(call[name], list) else tensor
    return with_fresh_targets(call | {name: value})


def test_a_batch_of_gradients_is_each_one_alone(sample):
    """`jacobian(vectorize=True)` passes such batches. They look like plain tensors, but have no memory."""
    if not sample.differentiable:
        pytest.skip("it has no backward pass")
    call = sample.make(5)
    place, tensor = next(iter(inputs_of(call).items()))
    leaf = tensor.detach().requires_grad_()
    result = sample.run(with_input(call, place, leaf))[0]
    seeds = torch.randn(2, *result.shape).to(result.dtype)
    alone = [torch.autograd.grad(result, leaf, seed, retain_graph=True)[0] for seed in seeds]
    assert_identical(torch.autograd.grad(result, leaf, seeds, is_grads_batched=True)[0], torch.stack(alone))


def test_a_gradient_is_found_or_refused_and_never_dropped(sample):
    def loss(tensor, place):
        results = sample.run(with_input(call, place, tensor))
        assert all(map(torch.equal, results, expected))
        return sum(result.square().sum() for result in results if result.is_floating_point())

    call = sample.make(5)
    expected = sample.run(with_fresh_targets(call))
    for place, tensor in inputs_of(call).items():
        leaf = tensor.detach().requires_grad_()
        total = loss(leaf, place)
        if sample.differentiable:
            total.backward()
            assert leaf.grad.any(), place
            assert_identical(torch.func.grad(loss)(tensor, place), leaf.grad)
            continue
        with pytest.raises(NotImplementedError, match="has no backward pass"):
            total.backward()
        with pytest.raises(NotImplementedError, match="has no backward pass"):
            torch.func.grad(loss)(tensor, place)
