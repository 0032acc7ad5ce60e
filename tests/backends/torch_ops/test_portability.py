"""What the torch backend asks of a device: which dtypes, which operators, and how much memory."""

import re
from functools import cache, partial
from importlib.resources import files

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnkit
from attnkit.backends.reference import linear, sequence
from attnkit.cli.selftest import CASES, MLA_CASES, STEP_CASES
from attnkit.compat._flash_attn import flash_attn_interface
from tests.support.accuracy import assert_identical, check_attention
from tests.support.cases import Case, indices
from tests.support.samples import SAMPLES, inputs_of

_SHARED = torch._C.DispatchKey.CompositeExplicitAutograd
_MADE_OF_OTHERS = torch._C.DispatchKey.CompositeImplicitAutograd


@pytest.fixture(autouse=True)
def _on_torch():
    with attnkit.backend("torch"):
        yield


class Watch(TorchDispatchMode):
    """Records PyTorch's operators under the torch backend, also inside attnkit's, with what they make."""

    def __init__(self):
        super().__init__()
        self.operators, self.dtypes, self.multiplied, self.largest = set(), set(), set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with self:
            if function.namespace == "attnkit":
                return function._op_dk(_SHARED, *args, **kwargs or {})
            if function.has_kernel_for_dispatch_key(_MADE_OF_OTHERS):
                return function._op_dk(_MADE_OF_OTHERS, *args, **kwargs or {})
        results = function(*args, **kwargs or {})
        self.operators.add(function)
        for result in filter(torch.is_tensor, tree_leaves(results)):
            self.dtypes.add(result.dtype)
            self.largest = max(self.largest, result.untyped_storage().nbytes())
            if function in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
                self.multiplied.add(result.dtype)
        return results


@cache
def lacking_on_mps():
    """The operators that have kernels of their own, but none for mps, by the table that PyTorch is built from."""
    table = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = {text.partition("(")[0]: text for text in re.sub("#.*", "", table).split("- func: ")[1:]}

    def lacks(text):
        if delegate := re.search(r"structured_delegate: (\S+)", text):
            return not re.search(r"\bMPS\b", text) and lacks(entries[delegate[1]])
        return bool(re.search(r"\bCPU\b", text)) and not re.search(r"\bMPS\b|\bComposite\w+:", text)

    return {f"aten::{name}" for name, text in entries.items() if lacks(text)}


def assert_portable(watch):
    assert watch.operators
    assert torch.float64 not in watch.dtypes
    if torch.__version__ >= (2, 13):
        assert not {operator.name() for operator in watch.operators} & lacking_on_mps()


def test_the_watch_sees_inside_operators_and_knows_what_mps_lacks():
    with attnkit.backend("reference"), Watch() as watch:
        attnkit.rms_norm(torch.ones(2, 8))
    assert torch.float64 in watch.dtypes
    assert {"aten::segment_reduce", "aten::mm"} & lacking_on_mps() == {"aten::segment_reduce"}


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_every_operator_and_its_gradient(sample):
    call = sample.make(8)
    leaves = [x.requires_grad_() for x in inputs_of(call).values()] if sample.differentiable else []
    with Watch() as watch:
        result = sample.run(call)[0]
        if leaves:
            result.sum().backward()
    assert_portable(watch)


def test_gradients_for_each_packed_sequence():
    (q, k, v), slopes, starts = torch.randn(3, 9, 2, 8), torch.rand(2, 2, requires_grad=True), indices(0, 4, 9)
    lengths = {"layout_q": "TND", "cu_seqlens_q": starts, "cu_seqlens_kv": starts}
    with Watch() as watch:
        attnkit.flash_attn(q, k, v, alibi_slopes=slopes, **lengths).sum().backward()
    assert_portable(watch)


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.large), 4])
def test_the_selftests_quantised_calls(monkeypatch, step):
    watch = Watch()

    def watched(target, function, arguments):
        with watch:
            return function(**arguments)

    for module in ("attention", "operators", "steps"):
        monkeypatch.setattr(f"attnkit.cli.selftest.{module}.run_on", watched)
    for case in [*(case for case in CASES if case.quantised()), *MLA_CASES, *STEP_CASES][::step]:
        assert case.share_of_allowed_error(None) <= 1, case.name
    assert_portable(watch)


def test_gemms_are_float32_even_under_autocast(dtype):
    """A T4 has none in bfloat16."""
    q = torch.randn(1, 9, 2, 8, dtype=dtype)
    with torch.autocast("cpu"), Watch() as watch:
        flash_attn_interface.flash_attn_func(q, q, q, causal=True)
    with torch.autocast("cpu"):
        found = attnkit.flash_attn(q, q, q)
    assert watch.multiplied == {torch.float32}
    assert_identical(found, attnkit.flash_attn(q, q, q))


def largest_tensor(run):
    with Watch() as watch:
        run()
    return watch.largest


def train(length):
    q = torch.randn(1, length, 1, 4, requires_grad=True)
    attnkit.flash_attn(q, q, q, mask_mode="causal", dropout_p=0.1, sinks=torch.zeros(1)).sum().backward()


def test_memory_is_linear_in_the_length():
    short, long = (largest_tensor(partial(train, length)) for length in (256, 1024))
    assert long <= 4 * short < 1024 * 1024 * 4


def test_long_rows_go_fewer_at_a_time(monkeypatch):
    monkeypatch.setattr(sequence, "_SCORES_AT_ONCE", 1024)
    assert largest_tensor(partial(train, 128)) <= 1024 * 8
    check_attention(Case((50, 3), (70, 900), group=2).call(dtype=torch.float32))


@pytest.mark.parametrize("stored", ["int8", "int4"])
def test_weights_are_widened_a_block_at_a_time(monkeypatch, stored):
    x, (weight, scale) = torch.randint(9, (1, 64)).float(), attnkit.quantise_weight(torch.randn(99, 64), stored)
    run = partial(attnkit.linear, x, weight, weight_scale=scale)
    whole = run()
    monkeypatch.setattr(linear, "_WEIGHTS_AT_ONCE", 8 * 64)
    assert largest_tensor(run) <= 99 * 64
    torch.testing.assert_close(run(), whole, atol=1e-4, rtol=1e-5)
