"""`out` and `sum_out`, the ends of tensors, and temporaries."""

import sys

import pytest
import torch

from tests.support.accuracy import assert_identical
from tests.support.memory import STRIDES, among_nans, guarded, map_tensors, spread
from tests.support.norms import EVERY_KIND, LONG, QUANTS, full_call, run
from tests.support.process import run_python, threads

SHAPES = [(70, 37), (2, LONG)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("out", "sum_out", "quant"),
    [
        *[(*pair, None) for pair in [("x", "residual"), ("residual", "x"), ("x", None), (None, "residual")]],
        *[(None, sum_out, quant) for sum_out in ("x", "residual") for quant in QUANTS],
    ],
)
def test_in_place(backend, name, shape, out, sum_out, quant):
    call = full_call(name, shape, torch.bfloat16, quant)
    before, expected = map_tensors(torch.clone, call), run(name, call)
    with threads(2):
        results = run(name, call, out=call.get(out), sum_out=call.get(sum_out), return_sum=sum_out is None)
    assert_identical(results, expected)
    for key in ("x", "residual"):
        if key in (out, sum_out):
            assert any(result is call[key] for result in results)
        else:
            assert_identical(call[key], before[key])


def test_in_place_on_rows_of_several_strided_axes(backend, name, dtype):
    call = map_tensors(STRIDES["all axes reversed"], full_call(name, (5, 3, 20), dtype)) | {"begin_norm_axis": 1}
    expected = run(name, call)
    assert_identical(run(name, call, out=call["x"], sum_out=call["residual"]), expected)


@pytest.mark.parametrize("quant", [None, "dynamic_symmetric"])
@pytest.mark.parametrize("part", [(..., slice(1, 41)), (..., slice(1, None, 2))], ids=["run", "every other"])
def test_targets_are_wholly_written_and_nothing_else_is(backend, name, part, quant):
    call = full_call(name, (3, 5, 40), torch.float16, quant)
    expected = run(name, call)
    wanted = [expected[0], expected[3 if quant else 1]]
    buffers = [result.new_full((3, 5, 80), 77) for result in wanted]
    run(name, call, out=buffers[0][part], sum_out=buffers[1][part])
    for buffer, result in zip(buffers, wanted, strict=True):
        marked = torch.full_like(buffer, 77)
        marked[part] = result
        assert_identical(buffer, marked)


def test_targets_may_be_interleaved_with_the_inputs(backend, name):
    call = full_call(name, (9, 40))
    x, out, sum_out = torch.stack([call["x"]] * 3, dim=1).unbind(1)
    assert_identical(run(name, call, x=x, out=out, sum_out=sum_out), run(name, call))


@pytest.mark.parametrize(("name", "quant"), EVERY_KIND)
@pytest.mark.each_value
def test_no_access_outside_the_tensors(backend, name, quant):
    for width, dtype in [(1, torch.float32), (13, torch.float16), (48, torch.float32), (LONG, torch.bfloat16)]:
        call = full_call(name, (2, width), dtype, quant)
        if "zoom_scale" in call:
            call |= {"out": torch.empty_like(run(name, call)[0]), "sum_out": torch.empty_like(call["x"])}
        for side in ("start", "end"):
            fenced = map_tensors(lambda x, side=side: guarded(x, side), call)
            expected = run(name, map_tensors(among_nans, fenced))
            assert_identical(run(name, fenced), expected)


def far_apart(rows):
    """A copy of three rows, of which the last starts past element 2**31."""
    return spread(rows, length=3, stride=2**30 + 64).copy_(rows)


def test_rows_may_lie_past_element_2_to_the_31(backend, name):
    call = full_call(name, (3, 40), torch.bfloat16)
    x, residual = far_apart(call["x"]), far_apart(call["residual"])
    assert_identical(run(name, call, x=x, residual=residual, out=residual, sum_out=x), run(name, call))


def test_gathered_rows_and_gradients_may_lie_past_element_2_to_the_31(backend):
    call = full_call("gather_pre_rms_norm", (3, 40), torch.bfloat16) | {"indices": torch.tensor([2, 0, 2]).int()}
    far = far_apart(call["residual"][:3])
    assert_identical(run("gather_pre_rms_norm", call, residual=far), run("gather_pre_rms_norm", call))
    call = full_call("rms_norm_backward", (3, 40), torch.bfloat16)
    far = {key: far_apart(call[key]) for key in ("x", "grad_out")}
    assert_identical(run("rms_norm_backward", call | far), run("rms_norm_backward", call))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_no_temporary_is_as_large_as_the_input():
    run_python("""
        import ctypes, re, torch, attnkit
        ctypes.CDLL(None).mallopt(-3, 1 << 20)  # M_MMAP_THRESHOLD: what is freed is not kept to hide the next one

        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

        def calls(x, residual, quantised):
            weight, rows = torch.ones_like(x[0]), torch.zeros(len(x), dtype=torch.int64)
            rstd, leaf = torch.ones(len(x)), x[None].detach().requires_grad_()
            in_place = {"residual": residual, "sum_out": residual}
            yield 0, lambda: attnkit.rms_norm(x, weight, out=x, **in_place)
            yield 0, lambda: attnkit.layer_norm(x, weight, quant="dynamic_asymmetric", out=quantised, **in_place)
            yield 0, lambda: attnkit.layer_norm(x[:, ::2], begin_norm_axis=0, out=x[:, ::2])
            yield 1, lambda: attnkit.ada_layer_norm(x[None], weight[None], weight[None])
            yield 3, lambda: attnkit.gather_pre_rms_norm(x, residual, rows, weight)
            yield 1, lambda: attnkit.rms_norm_backward(residual, x, rstd, weight)
            yield 2, lambda: torch.autograd.grad(attnkit.rms_norm(leaf, weight), leaf, residual[None])

        with attnkit.backend("cpu"):
            for shape in [(32, 64), (2048, 4096), (32, 1 << 18)]:  # the first loads the kernels
                x = torch.ones(shape, dtype=torch.bfloat16)
                for index, (results, call) in enumerate(calls(x, x.clone(), x.to(torch.int8))):
                    with open("/proc/self/clear_refs", "w") as file:
                        file.write("5")  # resets the peak
                    before = peak()
                    call()
                    grown = (peak() - before) / x.nbytes
                    assert shape == (32, 64) or grown < results + 0.5, (shape, index, grown)
    """)
