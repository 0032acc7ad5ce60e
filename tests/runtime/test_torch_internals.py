"""The operators on a PyTorch that has dropped or changed the private names that attnkit uses."""

import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

import attnkit
from attnkit.runtime import torch_internals
from tests.support.process import run_python, threads
from tests.support.samples import THREADED, with_fresh_targets

# PyTorch needs these names itself, so they are gone only while attnkit looks for them.
HIDDEN = """
import pytest, torch
from torch._C._dynamo import guards
from torch.autograd import forward_ad
from torch.nn.modules import module
with pytest.MonkeyPatch.context() as patch:
    {}
    import attnkit
from attnkit.runtime import torch_internals
from tests.runtime.test_torch_internals import check_samples, check_transforms
from tests.support.samples import SAMPLES
"""
_NAMES = {
    "guards": ("TensorGuards", "_empty_strided_cpu"),
    "torch._C": (
        *("_is_tracing", "_are_functorch_transforms_active", "_len_torch_dispatch_stack"),
        *("_is_torch_function_mode_enabled", "_has_storage", "__file__", "TensorBase"),
    ),
    "torch._C._functorch": ("get_interpreter_stack", "TransformType"),
    "forward_ad": ("_current_level",),
    "module": ("_global_forward_hooks", "_global_forward_pre_hooks"),
}


def without(*owners):
    return "; ".join(f"patch.delattr({owner}, {name!r})" for owner in owners for name in _NAMES[owner])


def check_samples(samples):
    for sample in samples:
        for length in (9, 9, 9, 12):
            call = sample.make(length)
            results = sample.run(with_fresh_targets(call))
            with attnkit.backend("reference"):
                for result, exact in zip(results, sample.run(with_fresh_targets(call)), strict=True):
                    torch.testing.assert_close(result, exact, rtol=0.02, atol=1 if result.dtype == torch.int8 else 0.02)


def check_transforms():
    def formula(x):
        return torch.nn.functional.rms_norm(x, (96,), eps=1e-5)

    x = torch.randn(4 * THREADED, 96)
    with threads(2):
        torch.testing.assert_close(attnkit.rms_norm(x), formula(x))
    gradients = [torch.func.grad(lambda x, norm=norm: norm(x).sin().sum())(x) for norm in (attnkit.rms_norm, formula)]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(torch.vmap(attnkit.rms_norm)(x[:3, None]), formula(x[:3, None]))
    compiled = torch.compile(attnkit.rms_norm, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), formula(x))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has a tangent"):
        attnkit.rms_norm(forward_ad.make_dual(x, x))
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage holds 0"):
        attnkit.rms_norm(x)


def test_without_any_private_name():
    checks = "check_samples(SAMPLES.values()); check_transforms(); assert torch_internals.has_global_forward_hooks()"
    run_python(HIDDEN.format(without(*_NAMES)) + checks)


@pytest.mark.parametrize(
    "change",
    [
        without("guards"),
        "patch.setattr(guards, 'TensorGuards', type('G', (), {'__init__': lambda self, tensors: None}))",
        "patch.setattr(guards, 'TensorGuards', type('G', (), {'__init__': lambda *_, **__: None, 'check': slice}))",
    ],
    ids=["missing", "another signature", "matching everything"],
)
def test_direct_calls_without_dynamos_guards(change):
    samples = "[SAMPLES[name] for name in ('flash_attn, decode', 'rms_norm', 'write_kv_cache')]"
    run_python(HIDDEN.format(change) + f"check_samples({samples}); assert not torch_internals.is_watched()")


def test_this_pytorch_gets_the_fast_ways():
    x = torch.ones(3)
    assert torch_internals.guard_of(x)(x.clone())
    assert torch_internals.tensor_abi
    assert not torch_internals.is_watched()


def test_no_other_module_names_a_private_part_of_pytorch():
    """The bench's peers are other libraries' code, called as they call it."""
    private = re.compile(r"\btorch(?!\.ops\.)(\.\w+)*\._(?!_)|from torch\b.* import .*(?<!as )\b_(?!_)|forward_ad\._")
    root = Path(attnkit.__file__).parent
    sources = [path for path in root.rglob("*.py") if path.parent.name != "peers"]
    assert [path.name for path in sources if private.search(path.read_text("utf-8"))] == ["torch_internals.py"]
