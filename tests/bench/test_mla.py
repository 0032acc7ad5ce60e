"""MLA in the bench and in the self-test."""

import importlib

import pytest

import attnkit
from attnkit.backends import current_choice
from attnkit.bench.catalogue import WORKLOADS
from attnkit.bench.peers import ATTNKIT, PEERS
from attnkit.bench.report import _ALLOWED_ROUNDINGS
from attnkit.bench.workloads.mla import MlaLayerWorkload, MlaPreprocessWorkload
from attnkit.cli import selftest
from attnkit.cli.selftest.operators import MLA_CASES
from attnkit.samples import MlaSizes, distance

SIZES = MlaSizes(128, 2, 64, 16, 32, 16)


def forms_of(library, workload):
    return getattr(importlib.import_module(library.module), workload.family)(workload).values()


def accurate(workload, form, inputs):
    call, exact = form(inputs), workload.exact_sample()
    call.run()
    error = distance(workload.sample(call.result(call.run())), exact)
    return error <= _ALLOWED_ROUNDINGS * distance(workload.rounded(exact), exact)


@pytest.mark.parametrize("library", [ATTNKIT, PEERS["torch"]], ids=lambda library: library.name)
@pytest.mark.parametrize(
    "work", [MlaPreprocessWorkload(1, SIZES), MlaPreprocessWorkload(9, SIZES), MlaLayerWorkload(140, SIZES)], ids=repr
)
def test_each_form_is_accurate(library, work):
    assert {accurate(work, form, work.inputs()) for form in forms_of(library, work)} == {True}


@pytest.mark.parametrize("name", ["uq_descale", "kv_norm_weight", "sin"])
def test_a_form_that_ignores_an_argument_is_inaccurate(name):
    workload = MlaPreprocessWorkload(9, SIZES)
    (form,), inputs = forms_of(ATTNKIT, workload), workload.inputs()
    inputs[name].fill_(inputs[name].mean())
    assert not accurate(workload, form, inputs)


def test_the_work_of_deepseek_v3():
    projections, absorbed = 7168 * 2112 + 1536 * 24576, 128 * 128 * 512
    assert WORKLOADS["M1-32"].flops == 2 * 32 * (projections + absorbed)
    assert WORKLOADS["M1-1"].streamed_bytes == projections + 2 * absorbed


def test_m1_names_all_its_token_counts(command, monkeypatch):
    chosen = []
    monkeypatch.setattr("attnkit.cli.bench.measure", lambda report, names, *_: chosen.extend(names))
    assert command("bench", "m1", "M1-32", "--peers", "none").exit_code == 0
    assert chosen == ["M1-1", "M1-32", "M1-512"]


def test_the_kernels_pass_the_selftest(command, monkeypatch):
    for name in vars(selftest):
        if name.endswith("CASES") and name != "MLA_CASES":
            monkeypatch.setattr(selftest, name, ())
    result = command("selftest")
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "All 4 calls passed")


@pytest.mark.parametrize("case", MLA_CASES, ids=lambda case: " ".join(case.name.split()))
@pytest.mark.parametrize("wrong", range(4))
def test_a_fault_in_any_result_fails_the_selftest(monkeypatch, case, wrong):
    def faulty(function=attnkit.mla_preprocess, **call):
        results = function(**call)
        if current_choice().name == "cpu":
            (*results, call["kv_cache"], call["rope_cache"])[wrong].mul_(0.96)
        return results

    monkeypatch.setattr(attnkit, "mla_preprocess", faulty)
    assert case.share_of_allowed_error(None) > 1
