"""`install("sdpa")`: PyTorch's own function, on our kernels."""

import math
from collections import defaultdict
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa  # bound before any `install`
from torch.utils.checkpoint import checkpoint

from attnkit.backends.cpu.attention.resizing import ResizingLauncher
from attnkit.compat import _torch_sdpa, install, uninstall
from attnkit.compat._torch_sdpa import fused, limits, unfused
from attnkit.ops.checks import FLOATS
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.memory import guarded
from tests.support.process import attnkit_run, threads

pytestmark = pytest.mark.skipif(
    not (_torch_sdpa.SERVED and hasattr(torch.library, "get_kernel")), reason="PyTorch keeps its attention here"
)
FUSED = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
MATH = torch._scaled_dot_product_attention_math


@contextmanager
def installed():
    assert install("sdpa")
    try:
        yield
    finally:
        assert uninstall("sdpa")


@pytest.fixture
def served(monkeypatch):
    """The passes that our kernels have run."""
    passes = []

    def watch(owner, name, label):
        def watched(*arguments, original=getattr(owner, name), **keywords):  # noqa: B008
            result = original(*arguments, **keywords)
            passes.append(label)
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(ResizingLauncher, "run", "forward")
    watch(fused, "gradients", "backward")
    watch(unfused, "scaled_dot_product_attention", "unfused")
    fused._prepare.cache_clear()
    yield passes
    fused._prepare.cache_clear()


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(limits, "LEAST_WORK", defaultdict(lambda: 1))
    for name in ("is_faster", "is_faster_backward", "is_faster_unfused"):
        monkeypatch.setattr(limits, name, lambda dtype, *_, **__: dtype in FLOATS)


def tensors(batch=2, queries=20, keys=33, kv_heads=4, channels=16, order=(0, 1, 2), **options):
    """Return q, k and v, whose batch, head and token axes lie in memory in the given order."""
    shapes = [(batch, 4, queries), (batch, kv_heads, keys), (batch, kv_heads, keys)]
    made = (torch.randn(*(shape[axis] for axis in order), channels, **options) for shape in shapes)
    return [x.permute(*map(order.index, range(3)), 3) for x in made]


def both_passes(inputs, forward=nullcontext, backward=nullcontext, function=sdpa, **options):
    inputs = [x.detach().requires_grad_(index < 3 or x.requires_grad) for index, x in enumerate(inputs)]
    with forward():
        out = function(*inputs, **options)
    dout = torch.arange(out.numel()).sin().view(out.shape).to(out.dtype)
    with backward():
        return out, *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], dout)


def check(inputs, forward=installed, backward=installed, **options):
    ours, stock = both_passes(inputs, forward, backward, **options), both_passes(inputs, **options)
    exact = both_passes([x.double() if x.is_floating_point() else x for x in inputs], **options)
    for found, plain, wanted in zip(ours, stock, exact, strict=True):
        assert (found.dtype, found.stride()) == (plain.dtype, plain.stride())
        torch.testing.assert_close(found, wanted.to(found.dtype))


def with_hidden_row(*shape):
    mask = torch.rand(shape) > 0.3
    mask[..., 0, :] = False
    return mask


CALLS = {
    "plain": lambda: (tensors(), {}),
    "by token": lambda: (tensors(order=(0, 2, 1)), {"scale": -0.3}),
    "tokens first": lambda: (tensors(order=(2, 0, 1)), {"scale": 0.0}),
    "causal": lambda: (tensors(keys=20), {"is_causal": True}),
    "causal, more keys": lambda: (tensors(), {"is_causal": True}),
    "causal, fewer keys": lambda: (tensors(keys=7), {"is_causal": True}),
    "causal decode": lambda: (tensors(queries=1), {"is_causal": True}),
    "grouped decode": lambda: (tensors(queries=1, kv_heads=2), {"enable_gqa": True}),
    "hidden row": lambda: ([*tensors(), with_hidden_row(20, 33)], {}),
    "causal and mask": lambda: ([*tensors(), with_hidden_row(2, 1, 20, 33)], {"is_causal": True}),
    "padding": lambda: ([*tensors(), torch.randn(2, 1, 1, 33)], {}),
    "bias by row": lambda: ([*tensors(), torch.randn(1, 4, 20, 1)], {}),
    "transposed bias": lambda: ([*tensors(), torch.randn(33, 20).T], {}),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("passes", [("forward", "backward"), ("forward",), ("backward",)], ids="+".join)
def test_either_pass_fits_pytorchs_other(name, passes, served, any_size):
    inputs, options = CALLS[name]()
    if name == "causal and mask" and torch.__version__ >= "2.16":
        pytest.skip("PyTorch refuses the two together")
    check(inputs, *(installed if which in passes else nullcontext for which in ("forward", "backward")), **options)
    assert tuple(served) == passes


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
def test_the_lse_of_a_masked_row_is_pytorchs(fill, served, any_size):
    inputs, mask = tensors(), torch.zeros(20, 33).masked_fill(~with_hidden_row(20, 33), fill)
    stock = FUSED(*inputs, attn_mask=mask)
    with installed():
        ours = FUSED(*inputs, attn_mask=mask)
    assert served == ["forward"]
    assert ours[1].stride() == stock[1].stride()
    if fill != -1e4:
        assert_identical(ours[1][:, :, 0], stock[1][:, :, 0])
    torch.testing.assert_close(ours[1], stock[1])
    torch.testing.assert_close(ours[0], stock[0], rtol=0, atol=1e-3 if fill == -1e4 else 1e-5)  # the sum's last bit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_launcher_serves_every_size_and_layout(dtype, served, any_size):
    sizes = [(1, 1, 1), (3, 1, 70), (1, 300, 5), (2, 17, 400), (1, 1, 401), (5, 2, 1), (1, 40, 40)]
    for index, size in enumerate(sizes):
        inputs = tensors(*size, kv_heads=2, order=[(0, 1, 2), (0, 2, 1), (2, 0, 1)][index % 3], dtype=dtype)
        inputs.append(torch.randn(size[0], 1, *size[1:], dtype=dtype))
        with installed():
            ours = sdpa(*(guarded(x, ("start", "end")[index % 2]) for x in inputs), enable_gqa=True)
        assert_accurate(ours, sdpa(*(x.double() for x in inputs), enable_gqa=True), sdpa(*inputs, enable_gqa=True))
    assert (len(served), fused._prepare.cache_info().misses) == (len(sizes), 1)


UNFUSED = {
    "mask with a gradient": lambda: [*tensors(order=(0, 2, 1)), torch.randn(4, 20, 33, requires_grad=True)],
    "five axes": lambda: [x[None] for x in tensors()],
    "broadcast batch": lambda: [tensors()[0], *tensors(batch=1)[1:], with_hidden_row(20, 33)],
    "narrow values": lambda: [*tensors()[:2], tensors(channels=8)[2]],
}


@pytest.mark.parametrize("name", UNFUSED)
def test_calls_for_the_math_kernel(name, served, any_size):
    inputs = UNFUSED[name]()
    ours, stock = both_passes(inputs, installed), both_passes(inputs)
    assert (served, ours[0].stride()) == (["unfused"], stock[0].stride())
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_dropout_drops_and_rescales(mode, served, any_size):
    q, k, _ = tensors(queries=64, keys=16)
    identity = torch.eye(16).expand_as(k)
    with installed(), mode():
        dropped = sdpa(q.clone(), k.clone(), identity.clone(), dropout_p=0.25)
    assert served == ["unfused"]
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(dropped, sdpa(q, k, identity) * (dropped != 0) / 0.75)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask(reentrant, served, any_size):
    q, k, v = tensors()
    found = []
    for run in (sdpa, lambda *arguments: checkpoint(sdpa, *arguments, use_reentrant=reentrant)):
        torch.manual_seed(0)
        with installed():
            run(leaf := q.clone().requires_grad_(), k, v, None, 0.5).sum().backward()
        found.append(leaf.grad)
    assert "unfused" in served
    assert_identical(*found)


def test_inputs_may_change_before_the_math_kernels_backward_pass(served, any_size):
    q, k, v = (x[None] for x in tensors())
    wanted = torch.autograd.grad(sdpa(q.requires_grad_(), k, v).sum(), q)
    with installed():
        out = sdpa(q, k, v)
    k.zero_()
    assert served == ["unfused"]
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q), wanted)


def nested():
    return [torch.nested.nested_tensor([x[0], x[1, :, :9]]) for x in tensors()]


def math_only(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v)


def tangent(q, k, v):
    return torch.func.jvp(sdpa, (q[None], k[None], v[None]), (k[None, :, :, :20], v[None], k[None]))


LEFT = {
    "float64": lambda: both_passes(tensors(dtype=torch.float64)),
    "float64 dropout": lambda: both_passes(tensors(dtype=torch.float64), dropout_p=0.5),
    "huge heads": lambda: both_passes(tensors(channels=1040)),
    "huge heads, three axes": lambda: both_passes([x[0] for x in tensors(channels=1040)]),
    "no batch": lambda: sdpa(*tensors(batch=0)),
    "no queries": lambda: sdpa(*tensors(queries=0)),
    "no keys": lambda: sdpa(*tensors(keys=0)),
    "no channels": lambda: sdpa(*tensors(channels=0)),
    "infinite scale": lambda: sdpa(*tensors(), scale=math.inf),
    "nested": lambda: sdpa(*nested()).unbind(),
    "meta": lambda: sdpa(*tensors(device="meta"), dropout_p=0.5).shape,
    "math only": lambda: math_only(*tensors()),
    "forward mode": lambda: tangent(*tensors()),
    "vmap of dropout": lambda: torch.vmap(sdpa, randomness="different")(*tensors(), dropout_p=0.5),
    "probabilities": lambda: torch._scaled_dot_product_attention_math(*tensors()),
    "probabilities, by another name": lambda: MATH(*tensors()),
    "probabilities, by torch.ops": lambda: getattr(torch.ops.aten, unfused.OPERATOR)(*tensors()),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", LEFT)
def test_the_rest_is_left_to_pytorch(name, served, any_size):
    results = []
    for context in (installed, nullcontext):
        torch.manual_seed(0)
        with context():
            results.append(LEFT[name]())
    assert not served
    assert_identical(*results)


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: sdpa(q, k[..., :8], v),
        lambda q, k, v: sdpa(q, k, v, torch.zeros(3, 3)),
        lambda q, k, v: sdpa(q[0], k[0], v[0], torch.zeros(20, 33), is_causal=True),
        lambda q, k, v: FUSED(q, k, v, attn_mask=torch.zeros(20, 32)),
        lambda q, k, v: FUSED(q, k, v, 0.5),
    ],
)
def test_errors_are_pytorchs(call, any_size):
    with pytest.raises(RuntimeError) as stock:
        call(*tensors())
    with installed(), pytest.raises(RuntimeError) as ours:
        call(*tensors())
    assert str(ours.value) == str(stock.value)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_of_grad(served, any_size):
    inputs = [torch.stack([x, 2 * x]) for x in tensors()]
    per_sample = torch.vmap(torch.func.grad(lambda *qkv: sdpa(*qkv).sum()))
    with installed():
        ours = per_sample(*inputs)
    assert set(served) == {"forward", "backward"}
    torch.testing.assert_close(ours, per_sample(*inputs), rtol=1e-4, atol=1e-4)


def test_compiled_graphs_follow_install_and_uninstall(served, any_size):
    def attend(q, k, v):
        return sdpa(q, k, v) + sdpa(q[None], k[None], v[None])

    inputs, compiled = tensors(), torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    with installed():
        ours = both_passes(inputs, function=compiled)
    torch.compiler.reset()
    torch.testing.assert_close(ours, both_passes(inputs, function=compiled))
    assert served == ["forward", "backward"]


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("masks", [(), ("padding",), ("scores",), ("padding", "scores"), ("hidden row",)], ids=str)
def test_the_fast_path_of_the_modules(masks, served, any_size):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 32, batch_first=True).eval()
    torch.nn.init.normal_(layer.self_attn.in_proj_bias)
    x, hidden = torch.randn(2, 20, 64), None
    padding = torch.arange(20) >= torch.tensor([[20], [9]]) if "padding" in masks else None
    if {"scores", "hidden row"} & set(masks):
        hidden = torch.ones(20, 20, dtype=torch.bool).triu(masks.count("scores"))

    @torch.no_grad()
    def run():
        attended = [layer.self_attn(x, x, x, padding, weights, hidden) for weights in (False, True)]
        return layer(x, hidden, padding), attended

    with installed():
        ours = run()
    assert served == ["forward"] * (0 if "hidden row" in masks else 2)
    torch.testing.assert_close(ours, run(), equal_nan=True)


def test_only_calls_that_repay_it_are_served_and_every_time(served):
    small, large = tensors(), tensors(queries=512, keys=512)
    with installed(), threads(2):
        sdpa(*small)
        sdpa(*small, dropout_p=0.1)
        assert not served
        assert_identical(sdpa(*large), sdpa(*large))
    sdpa(*large)
    assert served == ["forward"] * 2


def test_installing_twice_needs_one_uninstall(served, any_size):
    assert [install("sdpa"), install("sdpa"), uninstall("sdpa"), uninstall("sdpa")] == [True, True, True, False]
    sdpa(*tensors())
    assert not served
    with pytest.raises(ValueError, match="version is given"):
        install("sdpa", version="2.6.3")
    with pytest.raises(ValueError, match="name is 'flash_attn'"):
        uninstall("flash_attn")


def test_other_hardware_keeps_pytorchs_attention(monkeypatch):
    monkeypatch.setattr(_torch_sdpa, "SERVED", frozenset())
    with pytest.warns(UserWarning, match="leaves PyTorch's attention"):
        assert not install("sdpa")
    assert not uninstall("sdpa")


def test_the_flag_installs_it(tmp_path):
    (script := tmp_path / "script.py").write_text("import attnkit.compat\nprint(attnkit.compat.uninstall('sdpa'))")
    result = attnkit_run("--sdpa", script)
    assert (result.stdout, result.stderr) == ("True\n", "")
