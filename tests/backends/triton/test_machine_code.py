"""What the compiler makes of the kernels, through Triton's own launch path."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from tests.support.gpu_shapes import FURTHER, MAIN, SPARSE
from tests.support.offline_gpu import MODELS

ROOT = Path(__file__).parents[3]
OLDEST = Path(os.environ.get("ATTNKIT_TRITON_3_6", Path(sys.prefix, "triton-3.6")))  # `make test` puts it there
TUNED = (80, 90)
UNTUNED = [capability for capability in MODELS if capability not in TUNED]
BACKWARD = ("statistics_kernel", "dq_kernel", "dkv_kernel", "dbias_kernel")
USUAL_TRAINING = ("training, D64", "training, dropout", "training, D64, dropout", "training, bias", "training, float32")


def compiled(release, capability, names, cache):
    if release == "3.6" and not OLDEST.exists():
        pytest.skip(f"Triton 3.6 is not in {OLDEST}")
    paths = [str(OLDEST)] * (release == "3.6") + os.environ.get("PYTHONPATH", "").split(os.pathsep)
    changes = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "tests.support.gpu_shapes", str(capability), *names]
    lines = subprocess.check_output(command, cwd=ROOT, env=os.environ | changes, text=True).splitlines()
    calls = {line["call"]: line["kernels"] for line in map(json.loads, lines)}
    assert list(calls) == [name for name in names if not name.isdigit()]
    return calls


def uses(kernel, instruction):
    return any(name.startswith(instruction) for name in kernel["instructions"])


def check_kernels(calls, capability):
    for call, kernels in calls.items():
        assert kernels, call
        for kernel in kernels:
            assert kernel["shared_bytes"] <= MODELS[capability].shared_bytes, call
            if (
                kernel["name"] in ("attention_kernel", "gemm_kernel", "linear_kernel", "rank_kernel", *BACKWARD)
                and "float32" not in call
            ):
                assert uses(kernel, ("mma.", "wgmma.mma")), call


def builds(*by_default):
    """Each release for each tuned GPU. Those not named need `--exhaustive`."""
    every = product(["current", "3.6"], TUNED)
    cases = [pytest.param(*build, marks=() if build in by_default else pytest.mark.large) for build in every]
    return pytest.mark.parametrize(("release", "capability"), cases)


@builds(("current", 80), ("current", 90), ("3.6", 90))
def test_the_main_shapes(release, capability, tmp_path):
    calls = compiled(release, capability, MAIN, tmp_path)
    check_kernels(calls, capability)
    for call, kernels in calls.items():
        assert [kernel["spilled_bytes"] for kernel in kernels] == [0] * len(kernels), call
    for call in ("prefill", "decode", "MLA decode", "linear, int8, many rows"):
        assert uses(calls[call][0], "cp.async.cg"), f"{call} does not pipeline whole vectors"
        assert not uses(calls[call][0], "ld.global.b16"), f"{call} loads single elements"
    assert [kernel["name"] for kernel in calls["training"]] == ["attention_kernel", *BACKWARD[:3]]
    assert not any(uses(kernel, ("ld.global.b16", "atom.", "red.")) for kernel in calls["training"])
    for call in ("add + RMSNorm", "norm backward", "cache write", "rope", "swiglu"):
        assert all(uses(calls[call][0], f"{access}.global.v4") for access in ("ld", "st")), call
    assert [kernel["name"] for kernel in calls["MLA decode"]] == ["attention_kernel", "merge_kernel"]
    assert [uses(kernel, "ld.global.b16") for kernel in calls["norm, aligned and not"]] == [False, True, False]
    if capability == 90:
        assert all(uses(calls["prefill"][0], instruction) for instruction in ("wgmma.mma", "cp.async.bulk.tensor"))


@builds(("current", 90))
def test_the_main_sparse_shapes(release, capability, tmp_path):
    calls = compiled(release, capability, ["prefill, mask", "sparse MLA decode", "indexer, decode"], tmp_path)
    check_kernels(calls, capability)
    for call, kernels in calls.items():
        assert not any(kernel["spilled_bytes"] for kernel in kernels), call
        assert any(uses(kernel, "cp.async.cg") for kernel in kernels), f"{call} does not pipeline whole vectors"


@builds()
def test_every_sparse_shape(release, capability, tmp_path):
    calls = compiled(release, capability, SPARSE, tmp_path)
    check_kernels(calls, capability)
    for call, kernels in calls.items():
        assert not any(uses(kernel, ("atom.", "red.")) for kernel in kernels), call
        assert release != "current" or not any(kernel["spilled_bytes"] for kernel in kernels), call


@builds()
def test_further_shapes(release, capability, tmp_path):
    calls = compiled(release, capability, FURTHER, tmp_path)
    check_kernels(calls, capability)
    for call in USUAL_TRAINING if release == "current" else ():
        assert not any(kernel["spilled_bytes"] for kernel in calls[call] if kernel["name"] in BACKWARD), call
    assert not any(kernels[0]["spilled_bytes"] for call, kernels in calls.items() if call.startswith("linear"))


def test_a_decisive_shape_fits_each_other_gpu(tmp_path):
    """The widest head, float8's own conversion, Blackwell's GEMM, and the largest tiles that cannot shrink."""
    chosen = {86: "decode, D1024", 89: "decode, fp8", 100: "prefill", 120: "MLA preprocessing, 64 tokens"}
    first, *others = (str(word) for pair in chosen.items() for word in pair)
    calls = compiled("current", first, others, tmp_path)
    for capability, call in chosen.items():
        check_kernels({call: calls[call]}, capability)
        assert all(kernel["target"].startswith(f"sm_{capability}") for kernel in calls[call])


@pytest.mark.large
@pytest.mark.parametrize("capability", UNTUNED)
@pytest.mark.parametrize("release", ["current", "3.6"])
def test_every_shape_fits_the_other_gpus(release, capability, tmp_path):
    check_kernels(compiled(release, capability, MAIN | SPARSE | FURTHER, tmp_path), capability)
