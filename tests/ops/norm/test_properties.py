"""Seeded random calls, over options, dtypes, shapes, strides and thread counts."""

from random import Random

import pytest
import torch

from tests.support.accuracy import assert_identical
from tests.support.memory import STRIDES, map_tensors
from tests.support.norms import EVERY_KIND, LONG, SHAPES, check_norm, full_call, random_call, run
from tests.support.process import THREAD_COUNTS, threads

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("shapes", SHAPES)
def test_random_calls(name, shapes, dtype):
    for seed in range(5 if shapes == "long" else 10):
        random = Random(f"{name} {shapes} {dtype} {seed}")
        call = random_call(random, name, SHAPES[shapes], dtype)
        before = map_tensors(torch.clone, call)
        with threads(random.choice(THREAD_COUNTS)):
            results = check_norm(name, call)
        assert all(result.is_contiguous() for result in results.values())
        assert_identical(*([x for x in each.values() if torch.is_tensor(x)] for each in (call, before)))


def test_ada_layer_norm(dtype):
    for seed, (groups, width) in enumerate(
        [((1,), 64), ((6,), 1), ((2,), 33), ((3, 2), 64), ((6, 4), 7), ((1, 4), 19)]
    ):
        random = Random(seed)
        call = {"x": torch.randn(6, 4, width).to(dtype), "scale": torch.randn(*groups, width).to(dtype)}
        call["shift"] = torch.randn(*groups, width).to(random.choice([dtype, torch.float32]))
        check_norm("ada_layer_norm", call, eps=0.01)
        check_norm("ada_layer_norm", {key: random.choice([*STRIDES.values()])(x) for key, x in call.items()})


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_gather_pre_rms_norm(dtype, index_dtype):
    sizes = [(40, 7, 64), (40, 1, 33), (1, 3, 100), (33, 50, 1), (3, 2, LONG), (70, 9, 600)]
    for (rows, table, width), strides in zip(sizes, STRIDES.values(), strict=True):
        call = {"x": torch.randn(rows, width).to(dtype), "residual": torch.randn(table, width).to(dtype)}
        call |= {"indices": torch.randint(table, (rows,), dtype=index_dtype), "weight": torch.randn(1, width)}
        with threads(2):
            check_norm("gather_pre_rms_norm", map_tensors(strides, call), eps=0.01)


def test_rms_norm_backward(dtype):
    sizes = [((300,), (128,)), ((3, 9), (33,)), ((9,), (3, 16)), ((3,), (LONG,)), ((), (100,)), ((70,), (2,))]
    for (rows, row), strides in zip(sizes, STRIDES.values(), strict=True):
        call = {key: torch.randn(rows + row).to(dtype) for key in ("grad_out", "x")}
        call |= {"rstd": torch.rand(rows).flatten() + 0.5, "weight": torch.randn(row).to(dtype)}
        with threads(3):
            check_norm("rms_norm_backward", map_tensors(strides, call))


@pytest.mark.parametrize(("name", "quant"), EVERY_KIND[:-1])
def test_the_thread_count_changes_no_bit(name, quant):
    call = full_call(name, (134, 257), torch.bfloat16, quant)
    with threads(1):
        alone = run(name, call)
    with threads(3):
        assert_identical(run(name, call), alone)


@pytest.mark.parametrize(("name", "quant"), EVERY_KIND)
def test_no_rows_give_empty_results(name, quant):
    call = full_call(name, (4, 128), torch.float16, quant)
    by_row = {"x", "grad_out", "rstd", "indices"} | (set() if "indices" in call else {"residual"})
    check_norm(name, call | {key: call[key][:0] for key in by_row & call.keys()})


@pytest.mark.parametrize("axis", range(3))
def test_inputs_may_be_expanded(name, axis):
    call = full_call(name, (5, 7, 40))
    expanded = {key: call[key].narrow(axis, 0, 1).expand(5, 7, 40) for key in ("x", "residual")}
    expanded["weight"] = call["weight"][:1].expand(40)
    check_norm(name, call | expanded, return_rstd=False, **({"return_mean": False} if name == "layer_norm" else {}))
