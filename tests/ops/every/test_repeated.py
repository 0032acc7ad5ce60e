"""What a call leaves prepared must not let a later one through that only looks like it."""

import inspect

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.memory import STRIDES, map_tensors
from tests.support.samples import inputs_of, with_fresh_targets


def refusal(sample, call):
    try:
        sample.run(call)
    except ValueError as error:
        return str(error)
    return None


def test_an_option_is_judged_alike_after_an_equal_one_of_another_type(sample):
    parameters = inspect.signature(sample.function).parameters
    call = sample.make(3)
    options = {name: parameter.default for name, parameter in parameters.items()} | call
    for index, (name, value) in enumerate(options.items()):
        if type(value) in (bool, int):
            call = sample.make(50 + index)  # a shape that nothing has prepared
            first = refusal(sample, call | {name: float(value)})
            sample.run(call | {name: value})
            assert refusal(sample, call | {name: float(value)}) == first, name


def test_tensors_that_change_their_strides_in_place_are_looked_at_again(sample):
    call = sample.make(4)
    expected = sample.run(with_fresh_targets(call))
    for tensor in inputs_of(call).values():
        tensor.data = STRIDES["every other element"](tensor)
    torch.testing.assert_close(sample.run(with_fresh_targets(call)), expected)


def test_a_negated_view_is_not_taken_for_its_memory(sample):
    call = map_tensors(torch.Tensor.contiguous, sample.make(4))
    expected = sample.run(with_fresh_targets(call))
    first = next(iter(inputs_of(call).values()))
    negated = map_tensors(lambda x: torch._neg_view(-x) if x is first else x, call)
    assert_identical(sample.run(with_fresh_targets(negated)), expected)


def test_autograd_sees_a_call_that_ran_without_it_before(sample):
    call = sample.make(4)
    sample.run(with_fresh_targets(call))
    next(iter(inputs_of(call).values())).requires_grad_()
    with torch.no_grad():
        sample.run(with_fresh_targets(call))
    assert any(result.requires_grad for result in sample.run(with_fresh_targets(call)))


def test_results_are_inference_tensors_only_in_inference_mode(sample):
    call = sample.make(4)
    for mode in (False, True, False):
        with torch.inference_mode(mode):
            assert all(result.is_inference() == mode for result in sample.run(with_fresh_targets(call)))


def test_a_subclass_sees_a_call_that_plain_tensors_made_before():
    class Marked(torch.Tensor):
        pass

    x = torch.randn(3, 8)
    assert [type(attnkit.rms_norm(x.as_subclass(kind))) for kind in (torch.Tensor, Marked)] == [torch.Tensor, Marked]


def test_freed_tensors_do_not_clear_the_way_for_ones_that_overlap():
    q, k, out = (torch.randn(1, 3, 5, 7) for _ in range(3))
    for freed in (q, out):
        freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage holds 0"):
        attnkit.flash_attn(q, k, k, out=out)
    q = k.clone()
    with pytest.raises(ValueError, match="out shares memory with q"):
        attnkit.flash_attn(q, k, k, out=q)
