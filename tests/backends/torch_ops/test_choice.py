"""Which backend a device gets, with stand-ins for the devices, and what `patch` and the command make of it."""

import sys
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from typer.testing import CliRunner

import attnkit
from attnkit import backends, cli
from attnkit.backends import Choice, checks_contents, has_kernels, torch_ops
from attnkit.cli import selftest
from attnkit.compat._flash_attn._plain import unserved_attention
from tests.support.process import run_python

CUDA, MPS, DEFAULT = torch.device("cuda:1"), torch.device("mps:0"), Choice(None, None)
SLOW = "(the torch backend is slower than the stock code)"


@pytest.fixture(autouse=True)
def _forget_devices():
    caches = backends.why_no_kernels, backends._has_kernels, backends._announce_torch
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def machine(monkeypatch):
    def pretend(capability=(8, 0), triton="3.6.0", hip=None, driver_error=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", {CUDA: capability}.__getitem__)
        monkeypatch.setattr(torch.version, "hip", hip)
        module = Mock(__version__=triton, **{"runtime.driver.active.get_current_target.side_effect": driver_error})
        monkeypatch.setitem(sys.modules, "triton", triton and module)

    return pretend


def tensor_on(device, dtype=torch.float16):
    facts = {"is_cpu": False, "is_meta": False, "is_cuda": device.type == "cuda", "dim": lambda: 1, "shape": (8,)}
    return SimpleNamespace(device=device, dtype=dtype, **facts)


@pytest.mark.parametrize(
    ("device", "facts", "why"),
    [
        (MPS, {}, "mps"),
        (torch.device("xpu"), {}, "xpu"),
        (CUDA, {"capability": (9, 4), "hip": "6.4"}, "ROCm"),
        (CUDA, {"capability": (7, 5)}, "this GPU has 7.5"),
        (CUDA, {"triton": None}, r"attnkit\[gpu\]"),
        (CUDA, {"triton": "3.5.1"}, "this is 3.5.1"),
        (CUDA, {"driver_error": RuntimeError("Failed to find C compiler")}, "driver.*C compiler"),
    ],
)
def test_a_device_without_kernels_gets_torch_and_one_warning(machine, monkeypatch, device, facts, why):
    machine(**facts)
    monkeypatch.setattr(torch_ops, "backend_for", lambda *_: "the torch backend")
    with pytest.warns(UserWarning, match=why) as said:
        assert [DEFAULT.load(device) for _ in range(2)] == ["the torch backend"] * 2
    assert (len(said), has_kernels(device), checks_contents(tensor_on(device))) == (1, False, True)
    assert [unserved_attention(*[tensor_on(device, x)] * 2) for x in (torch.half, torch.double)] == [None, "float64"]


@pytest.mark.parametrize(("capability", "triton"), [((8, 0), "3.6.0"), ((8, 6), "3.6.0+git12ab"), ((12, 0), "3.10.0")])
def test_a_gpu_with_kernels_gets_triton(machine, capability, triton):
    machine(capability, triton)
    assert (DEFAULT.name_for(CUDA), checks_contents(tensor_on(CUDA))) == ("triton", False)


def test_a_backend_that_was_asked_for_is_not_replaced(machine):
    machine(triton="3.5.1")
    with pytest.raises(ImportError, match=r"need Triton 3\.6, and this is 3\.5\.1"):
        Choice("triton", None).load(CUDA)
    with pytest.raises(NotImplementedError, match="cpu backend does not run on mps"):
        Choice("cpu", None).load(MPS)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Choice("torch", None).load(CUDA)


@pytest.mark.large
def test_the_environment_chooses_it(monkeypatch):
    monkeypatch.setenv("ATTNKIT_BACKEND", "torch")
    run_python("""
        import sys, attnkit, torch
        assert attnkit.flash_attn(*torch.ones(3, 1, 1, 1, 16)).sum() == 16
        assert "attnkit.backends.torch_ops" in sys.modules and "numba" not in sys.modules
    """)


def test_patch_leaves_layers_and_says_why():
    with attnkit.backend("torch"):
        report = attnkit.patch(torch.nn.Sequential(torch.nn.Linear(512, 512)))
    assert (report.swapped, report.left) == ({}, {f"linear: Linear {SLOW}": 1})


def test_patch_leaves_a_model_on_an_old_gpu_and_a_patched_one_falls_back(machine):
    pytest.importorskip("transformers")
    from attnkit.compat.transformers.fallback import why_not_for
    from tests.compat.tiny_models import SIZES, stock

    model = stock("llama", implementation="sdpa", **SIZES)
    with FakeTensorMode():
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                module._parameters[name] = torch.empty(parameter.shape, device=CUDA)
    machine(capability=(7, 5))
    report = attnkit.patch(model)
    assert (report.swapped, report.left) == ({}, {f"model: LlamaForCausalLM {SLOW}": 1})
    assert model.config._attn_implementation == "sdpa"
    assert why_not_for(tensor_on(CUDA)) == "it has no kernels for tensors on cuda:1"


def test_info_shows_each_gpus_backend(machine, monkeypatch):
    machine(capability=(7, 0))
    monkeypatch.setattr(cli, "gpus", lambda: [CUDA])
    words = " ".join(CliRunner().invoke(cli.app, "info").output.split())
    assert "Backend cpu Backend on cuda:1 torch (attnkit's kernels need compute capability 8.0," in words
    with attnkit.backend("torch"):
        assert "Backend torch Backend on cuda:1 torch ISA" in " ".join(
            CliRunner().invoke(cli.app, "info").output.split()
        )


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.large), 30], ids=["whole", "first of each kind"])
def test_the_selftest_passes(monkeypatch, step):
    for cases in ("CASES", "GRADIENT_CASES", "NORM_CASES", "LINEAR_CASES", "MLA_CASES", "STEP_CASES"):
        monkeypatch.setattr(selftest, cases, getattr(selftest, cases)[::step])
    with attnkit.backend("torch"):
        result = CliRunner().invoke(cli.app, "selftest")
    assert (result.exit_code, result.output.startswith("The torch backend on cpu")) == (0, True), result.output
