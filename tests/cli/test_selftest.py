import math

import pytest
import torch

import attnkit
from attnkit.backends import current_choice
from attnkit.backends.cpu import isa
from attnkit.cli import selftest
from attnkit.cli.options import checked_isa
from attnkit.cli.selftest.attention import CASES, CPU_CASES
from attnkit.cli.selftest.flex import FLEX_CASES
from attnkit.cli.selftest.gradients import GRADIENT_CASES
from attnkit.cli.selftest.operators import LINEAR_CASES, NORM_CASES
from attnkit.cli.selftest.steps import STEP_CASES

flash_attn = attnkit.flash_attn


@pytest.fixture(autouse=True)
def _only_attention_and_norms(monkeypatch):
    """The other cases have tests of their own."""
    monkeypatch.setattr(selftest, "STEP_CASES", ())
    monkeypatch.setattr(selftest, "CPU_CASES", ())
    monkeypatch.setattr(selftest, "FLEX_CASES", ())
    monkeypatch.setattr(selftest, "MLA_CASES", ())
    monkeypatch.setattr(selftest, "LINEAR_CASES", ())
    monkeypatch.setattr(selftest, "GRADIENT_CASES", ())


def stand_in_for_the_kernels(monkeypatch, change_arguments=lambda arguments: {}, change_results=lambda *pair: pair):
    """The reference, with a fault, takes the CPU backend's place."""

    def faulty(**arguments):
        if current_choice().name == "reference":
            return flash_attn(**arguments)
        with attnkit.backend("reference"):
            return change_results(*flash_attn(**arguments | change_arguments(arguments)))

    monkeypatch.setattr(attnkit, "flash_attn", faulty)
    monkeypatch.setattr(selftest, "NORM_CASES", ())


def test_int8_precision_passes_and_a_wrong_result_would_not(monkeypatch):
    (case,), isa = CPU_CASES, checked_isa(None, "isa")
    assert case.share_of_allowed_error(isa) < 1
    stand_in_for_the_kernels(monkeypatch, lambda arguments: {"softmax_scale": 0.1})
    assert case.share_of_allowed_error(isa) > 1


def test_flex_attention_passes():
    assert max(case.share_of_allowed_error(checked_isa(None, "isa")) for case in FLEX_CASES) < 1


def test_the_kernels_pass(command, monkeypatch):
    monkeypatch.setattr(selftest, "CASES", CASES[::9])  # compiling them all would take long
    monkeypatch.setattr(selftest, "NORM_CASES", NORM_CASES[:2])
    result = command("selftest")
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "All 6 calls passed")


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case.name.split()))
def test_each_case_passes_a_right_kernel_and_fails_a_wrong_scale(monkeypatch, case):
    stand_in_for_the_kernels(monkeypatch)
    assert case.share_of_allowed_error("generic") <= 1
    stand_in_for_the_kernels(monkeypatch, lambda _: {"softmax_scale": 1.1 * case.head_size**-0.5})
    assert case.share_of_allowed_error("generic") > 1


@pytest.mark.parametrize(
    "fault",
    [
        {"change_arguments": lambda arguments: {"win_left": arguments["win_left"] + 1}},
        {"change_arguments": lambda arguments: {"sinks": arguments["sinks"] / 2}},
        {"change_results": lambda out, lse: (out, lse * math.log2(math.e))},
        {"change_results": lambda out, lse: (out.where(out != out.max(), math.nan), lse)},
    ],
    ids=["window off by one", "sinks scaled", "lse in base 2", "a NaN"],
)
def test_a_fault_fails_the_command(command, monkeypatch, fault):
    monkeypatch.setattr(selftest, "CASES", [case for case in CASES if "band" in case.features][:1])
    stand_in_for_the_kernels(monkeypatch, **fault)
    result = command("selftest")
    assert (result.exit_code, result.output.splitlines()[-1]) == (1, "1 of 1 calls failed")


@pytest.mark.parametrize("case", [case for case in CASES if case.cache], ids=lambda case: " ".join(case.name.split()))
def test_each_quantised_case_fails_a_kernel_that_takes_the_scales_of_k_for_v(monkeypatch, case):
    def swapped(arguments):
        scale = arguments["v_scale"]
        return {"v_scale": arguments["k_scale"][..., : scale.shape[-1]]}

    stand_in_for_the_kernels(monkeypatch, swapped)
    assert case.share_of_allowed_error("generic") > 1


@pytest.mark.parametrize("case", GRADIENT_CASES, ids=lambda case: " ".join(case.name.split()))
def test_each_gradient_case_passes_and_fails_a_fault_in_any_gradient(monkeypatch, case):
    best = isa.native_names()[0]
    assert case.share_of_allowed_error(best) <= 1
    for name in "qkv":

        def faulty(name=name, **arguments):
            arguments[name].register_hook(lambda gradient: gradient * 0.95)
            return flash_attn(**arguments)

        monkeypatch.setattr(attnkit, "flash_attn", faulty)
        assert case.share_of_allowed_error(best) > 1


@pytest.mark.parametrize("step", STEP_CASES, ids=lambda step: step.title)
def test_the_other_operators_pass(step):
    assert step.share_of_allowed_error(isa.native_names()[0]) <= 1


def test_all_runs_each_isa_once(command, monkeypatch):
    seen = []
    monkeypatch.setattr(selftest, "CASES", CASES[:1])
    stand_in_for_the_kernels(monkeypatch, lambda _: seen.append(current_choice().isa) or {})
    assert command("selftest", "--isa", "all", "--isa", "generic").exit_code == 0
    assert seen == isa.native_names() + isa.twin_names()


def stand_in_for_a_norm(monkeypatch, case, change):
    function = getattr(attnkit, case.function)

    def faulty(**arguments):
        if current_choice().name == "reference":
            return function(**arguments)
        with attnkit.backend("reference"):
            results = function(**arguments)
        return tuple(map(change, range(len(results)), results)) if isinstance(results, tuple) else change(0, results)

    monkeypatch.setattr(attnkit, case.function, faulty)


@pytest.mark.parametrize("case", NORM_CASES, ids=lambda case: " ".join(case.name.split()))
def test_each_norm_case_passes_a_right_kernel_and_fails_a_fault_in_any_result(monkeypatch, case):
    def share(change):
        with monkeypatch.context() as patch:
            stand_in_for_a_norm(patch, case, change)
            return case.share_of_allowed_error("generic")

    seen = []
    assert share(lambda index, result: seen.append(index) or result) <= 1
    assert seen
    for wrong in seen:
        assert share(lambda i, result, wrong=wrong: (result * 0.97).to(result.dtype) if i == wrong else result) > 1


def test_int8_values_that_are_all_near_but_often_wrong_fail_the_command(command, monkeypatch):
    (case,) = (case for case in NORM_CASES if case.options.get("quant") == "static")
    monkeypatch.setattr(selftest, "CASES", ())
    monkeypatch.setattr(selftest, "NORM_CASES", [case])
    stand_in_for_a_norm(monkeypatch, case, lambda _, quantised: torch.where(quantised > 0, quantised - 1, quantised))
    result = command("selftest")
    assert (result.exit_code, result.output.splitlines()[-1]) == (1, "1 of 1 calls failed")


@pytest.mark.parametrize("case", LINEAR_CASES, ids=lambda case: " ".join(case.name.split()))
def test_each_linear_case_passes_and_fails_a_kernel_that_drops_the_bias(command, monkeypatch, case):
    monkeypatch.setattr(selftest, "CASES", ())
    monkeypatch.setattr(selftest, "NORM_CASES", ())
    monkeypatch.setattr(selftest, "LINEAR_CASES", [case])
    assert command("selftest").output.splitlines()[-1] == "All 1 calls passed"
    linear = attnkit.linear

    def faulty(bias, **arguments):
        return linear(bias=bias if current_choice().name == "reference" else None, **arguments)

    monkeypatch.setattr(attnkit, "linear", faulty)
    assert command("selftest").exit_code == 1
