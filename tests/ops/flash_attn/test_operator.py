"""The registered operator under PyTorch's tracers, transforms, autograd and modes."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import attnkit
from tests.support import tracing
from tests.support.accuracy import assert_identical, attend
from tests.support.cases import EXTRAS, FEW_ROWS, Case, indices
from tests.support.memory import STRIDES, map_tensors
from tests.support.quantisation import Scheme
from tests.support.tracing import torchscript

OPERATOR = torch.ops.attnkit.flash_attn.default
pytestmark = pytest.mark.usefixtures("compile_only_once")


def operator_arguments(call):
    return tracing.operator_arguments(OPERATOR, lambda: attnkit.flash_attn(**call))


@pytest.mark.parametrize(
    "changes",
    [
        {"layout_q": "BSND"},
        {"layout_q": "BNSD", "value_size": 8, "options": {"layout_out": "BSND", "return_softmax_lse": True}},
        {"layout_q": "TND", "layout_kv": "PA_NZ", "extras": EXTRAS, "options": {"return_softmax_lse": True}},
    ],
    ids=lambda changes: changes["layout_q"],
)
def test_opcheck(changes):
    call = map_tensors(STRIDES["outer axes reversed"], FEW_ROWS.call(padding=0.0, **changes))
    torch.library.opcheck(OPERATOR, operator_arguments(call))


def test_opcheck_with_quantised_inputs(scheme):
    call = FEW_ROWS.call(padding=0.0, dtype=torch.float16, layout_kv="PA_BBND", scheme=scheme, rope_size=8)
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if scheme.stored != "fp8":  # this check compares the inputs with `allclose`, which has no float8 kernel
        checks.append("test_schema")
    torch.library.opcheck(OPERATOR, operator_arguments(call), test_utils=checks)


@pytest.mark.parametrize(
    "scheme", [Scheme("int4", 5, 5, offsets=True), Scheme("fp4", 6, 6), Scheme("fp8", 7, 7, q_mode=7)], ids=str
)
def test_one_compiled_graph_serves_every_quantised_batch(scheme):
    def step(tensors):
        return attnkit.flash_attn(**tensors, **options, return_softmax_lse=True)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in [((520, 1, 2, 3, 1), (800, 9, 9, 9, 9)), ((700, 5, 1, 1, 1, 1), (1700, 9, 1, 2, 3, 4))]:
        case = Case(*lengths, 3, 4, 64, dtype=torch.float16, layout_kv="PA_BBND", page_size=13, rope_size=8)
        call = case.call(scheme=scheme)
        options = {name: call.pop(name) for name in list(call) if not isinstance(call[name], torch.Tensor)}
        assert_identical(compiled(call), step(call))


def test_one_compiled_graph_serves_every_length():
    def step(q, new, cache, used):
        cache[:, : new.shape[1]] = new
        options = {"seqused_kv": used, "mask_mode": "band", "win_left": 9, "win_right": 0, "return_softmax_lse": True}
        return attnkit.flash_attn(q.transpose(1, 2), cache, cache[..., :8], **options)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    cache, eager_cache = torch.zeros(2, 48, 3, 16), torch.zeros(2, 48, 3, 16)
    for length in (5, 6, 16, 17, 33, 40):
        q, new, used = torch.randn(2, 12, length, 16), torch.randn(2, length, 3, 16), indices(length, length - 2)
        results, expected = compiled(q, new, cache, used), step(q, new, eager_cache, used)
        torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)
        assert_identical(cache, eager_cache)


def test_one_compiled_graph_serves_every_packed_batch_and_hint():
    def step(call, longest):
        return attnkit.flash_attn(**call, max_seqlen_q=longest, mask_mode="causal")

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in [(5, 90, 7, 3, 3), (20, 3, 1), (7, 7, 40, 1, 2, 9, 4)]:
        call = Case(lengths, lengths, layout_q="TND", layout_kv="PA_BBND", page_size=13, extras=("sinks",)).call()
        assert_identical(compiled(call, max(lengths)), step(call, max(lengths)))


def test_a_compiled_call_fills_out():
    call = FEW_ROWS.call()
    out = STRIDES["every other element"](torch.zeros_like(call["q"]))
    torch.compile(attnkit.flash_attn, fullgraph=True, backend="aot_eager")(**call, out=out)
    assert_identical(out, attnkit.flash_attn(**call))


class Attention(torch.nn.Module):
    def forward(self, q, k, v, used):
        return attnkit.flash_attn(q, k, v, seqused_kv=used, mask_mode="causal")


TRACERS = {
    "make_fx": lambda inputs: make_fx(Attention())(*inputs),
    "make_fx, fake": lambda inputs: make_fx(Attention(), tracing_mode="fake")(*inputs),
    "make_fx, symbolic": lambda inputs: make_fx(Attention(), tracing_mode="symbolic")(*inputs),
    "make_fx, before dispatch": lambda inputs: make_fx(Attention(), pre_dispatch=True)(*inputs),
    "jit.trace": lambda inputs: torchscript().trace(Attention(), inputs),
    "export": lambda inputs: torch.export.export(Attention(), inputs, strict=False).module(),
    "export, strict": lambda inputs: torch.export.export(Attention(), inputs, strict=True).module(),
    "functionalize": lambda inputs: torch.func.functionalize(Attention()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_records_the_call_and_not_its_result(tracer):
    def inputs(*used):
        return torch.randn(2, 5, 4, 16), torch.randn(2, 9, 2, 16), torch.randn(2, 9, 2, 16), indices(*used)

    traced, others = TRACERS[tracer](inputs(9, 6)), inputs(3, 8)
    assert_identical(traced(*others), Attention()(*others))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_equals_a_loop():
    call = FEW_ROWS.call()
    queries = torch.randn(3, *call["q"].shape)
    looped = torch.stack([attend(call, q=q)[0] for q in queries])
    assert_identical(torch.vmap(lambda q: attend(call, q=q)[0])(queries), looped)


@pytest.mark.parametrize("name", ["k_scale", "v_offset", "q_rope", "k_rope"])
def test_backward_raises_beside_a_quantised_cache(name):
    call = FEW_ROWS.call(dtype=torch.float16, scheme=Scheme("int8", 3, 3, offsets=True), rope_size=8)
    call[name].requires_grad_()
    with pytest.raises(NotImplementedError, match="paged or quantised cache, has no backward pass"):
        attnkit.flash_attn(**call).sum().backward()


@pytest.mark.parametrize("way", ["compiled", "through out"])
def test_backward_through_pages_raises_only_once_it_runs(way):
    call = FEW_ROWS.call(layout_kv="PA_BBND")
    call["q"].requires_grad_()
    if way == "compiled":
        out = torch.compile(attnkit.flash_attn, fullgraph=True, backend="aot_eager")(**call)
    else:
        out = attnkit.flash_attn(**call, out=torch.empty(call["q"].shape))
    with pytest.raises(NotImplementedError, match="paged or quantised cache, has no backward pass"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_tangent_is_never_dropped():
    call = FEW_ROWS.call()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="q has a tangent"):
        attend(call, q=forward_ad.make_dual(call["q"], torch.ones_like(call["q"])))
    with pytest.raises(NotImplementedError, match="v has a tangent"):
        torch.func.jvp(lambda v: attend(call, v=v), (call["v"],), (call["v"],))


def test_autograd_notices_that_out_was_overwritten():
    call = FEW_ROWS.call()
    out = torch.ones_like(call["q"])
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    attend(call, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_out_that_overlaps_is_refused_under_a_mode_too():
    q = torch.ones(1, 4, 2, 16)
    with torch.device("cpu"), pytest.raises(ValueError, match="out shares memory with q"):
        attnkit.flash_attn(q, q * 2, q * 3, out=q)
    assert q.eq(1).all()


def test_a_plan_on_the_host_serves_a_call_on_a_gpu():
    plan = attnkit.plan(1, 9, num_heads=2, head_dim=16)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        q, k = (torch.empty(1, tokens, 2, 16, device="cuda") for tokens in (1, 9))
        assert attnkit.flash_attn(q, k, k, metadata=plan).device == q.device
