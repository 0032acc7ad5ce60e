"""`precision="int8"`, which may round q, k, v and the probabilities to 8 bits."""

import math

import pytest
import torch

import attnkit
from attnkit.backends.cpu import isa
from tests.support import formula
from tests.support.accuracy import assert_identical, attend
from tests.support.cases import EXTRAS, FEW_ROWS, LAYOUTS, MANY_ROWS, Case
from tests.support.process import threads
from tests.support.quantisation import Scheme

CASE = MANY_ROWS.but(dtype=torch.bfloat16, head_size=64, spare=3)
INT8 = Scheme("int8", 0, 0, per_tensor=True, q_mode=3)
_COMPILED = ("reference", "torch", isa.native_names()[0], "avx2")
LEAST_COSINE = 0.999
LSE_ERROR = 0.05  # five times what rounding q and k does to one score of about 1


@pytest.fixture
def served(backend, request):
    if backend not in _COMPILED and not request.config.getoption("exhaustive"):
        pytest.skip("its kernels take long to compile")
    if backend == "triton":
        pytest.skip("it refuses the option")


def check(call):
    """This bound on the error's norm implies the cosine, and also shows a wrong scale."""
    (out, lse), (exact, exact_lse) = attend(call, precision="int8"), formula.flash_attn(**call)
    assert out.dtype == formula.result_dtype(**call)
    assert (out.double() - exact).norm() <= math.sqrt(2 * (1 - LEAST_COSINE)) * exact.norm()
    assert not out[exact == 0].any()
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=LSE_ERROR)
    return out


@pytest.mark.usefixtures("served")
@pytest.mark.parametrize("scheme", [None, INT8], ids=["floats", "int8"])
def test_every_layout_with_nan_in_unused_storage(scheme):
    for seed, (layout_q, layout_kv) in enumerate(LAYOUTS):
        case = CASE.but(layout_q=layout_q, layout_kv=layout_kv, scheme=scheme, seed=seed, rope_size=16 * (seed % 2))
        out = check(case.call() | {"mask_mode": "causal"})
        assert_identical(out, attend(case.call(padding=0.0), mask_mode="causal", precision="int8")[0])


@pytest.mark.usefixtures("served")
@pytest.mark.parametrize(
    ("head_size", "value_size"), [(3, 5), (40, 72), (80, 17), (128, 128), (200, 130), (1024, 1024)]
)
def test_head_sizes(head_size, value_size):
    check(CASE.call(head_size=head_size, value_size=value_size, kv_heads=1))


@pytest.mark.usefixtures("served")
def test_large_constant_channels_change_neither_the_softcap_nor_the_sinks_nor_the_lse():
    options = {"mask_mode": "band", "win_left": 90, "win_right": 1, "softcap": 30.0, "softmax_scale": -0.1}
    call = CASE.call(extras=EXTRAS, options=options)
    call["k"][..., 5::16] += torch.tensor([100, -50, 30, 20])
    check(call)


@pytest.mark.usefixtures("served")
@pytest.mark.parametrize("head_size", [64, 144])
def test_large_constant_channels_in_both_q_and_k(head_size):
    """The softmax is peaked, so an lse is off by as much as one score is. The constants must not add to that."""
    call = CASE.call(head_size=head_size)
    call["q"][..., 5::16] += 100
    call["k"][..., 5::16] += 100
    (out, lse), (exact, exact_lse) = attend(call, precision="int8"), formula.flash_attn(**call)
    assert torch.cosine_similarity(out.double().flatten(), exact.flatten(), dim=0) >= LEAST_COSINE
    assert (lse - exact_lse)[exact_lse.isfinite()].abs().mean() <= LSE_ERROR / 2


@pytest.mark.usefixtures("served")
def test_one_huge_query_does_not_coarsen_the_others():
    call = CASE.call()
    call["q"][:, 7] = 1e4
    out, exact = attend(call, precision="int8")[0][:, 8:], formula.flash_attn(**call)[0][:, 8:]
    assert torch.cosine_similarity(out.double().flatten(), exact.flatten(), dim=0) >= LEAST_COSINE


@pytest.mark.usefixtures("served")
def test_equal_signs_and_sizes_overflow_no_sum():
    """These come nearest to the bounds on sums of 16 bits. Both sides of a GEMM round by up to half a step in 31."""
    signs = torch.tensor([1.0, -1.0]).repeat(128)[None, :, None, None].expand(1, 256, 1, 128)
    for q in (signs, signs * 0):
        call = {"q": q / 4, "k": signs, "v": (signs + 1) / 2, "mask_mode": "causal"}
        for rounded, exact in zip(attend(call, precision="int8"), formula.flash_attn(**call), strict=True):
            torch.testing.assert_close(rounded.double(), exact, rtol=1 / 31, atol=1 / 31)


def test_it_rounds_in_prefill_and_not_in_decode(dtype):
    for case, rounds in ((CASE, True), (FEW_ROWS, False)):
        call = case.call(dtype=dtype)
        assert torch.equal(check(call), attend(call)[0]) != rounds


@pytest.mark.parametrize("size", [0, 1e-20, 1e20])
def test_values_of_any_size(size):
    call = CASE.call()
    out = attend(call, v=call["v"] * size, precision="int8")[0].double()
    assert (out - (exact := formula.flash_attn(**call)[0] * size)).norm() <= 0.045 * exact.norm()


def test_nan_in_a_key_reaches_only_the_rows_that_see_it():
    q, k, v = torch.randn(3, 1, 100, 1, 32)
    k[0, 70, 0, 3] = q[0, 20, 0, 1] = math.nan
    out = attnkit.flash_attn(q, k, v, mask_mode="causal", precision="int8")
    assert out[0, :, 0].isnan().any(-1).tolist() == [row == 20 or row >= 70 for row in range(100)]


def test_threads_may_share_the_keys_and_a_batch_may_be_invariant():
    call = Case((20,), (3001,), kv_heads=1, group=4, head_size=64).call(extras=("sinks",))
    alone = attend(call, precision="int8", batch_invariant=True)
    with threads(3):
        check(call)
        assert_identical(attend(call, precision="int8", batch_invariant=True), alone)


def test_gradients_are_those_of_the_default():
    leaves, dout = [torch.randn(1, 80, 1, 16, requires_grad=True) for _ in "qkv"], torch.randn(1, 80, 1, 16)
    rounded, default = (
        torch.autograd.grad(attnkit.flash_attn(*leaves, precision=x), leaves, dout) for x in ("int8", None)
    )
    assert_identical(rounded, default)


def test_a_compiled_call_keeps_it():
    call = CASE.call() | {"precision": "int8"}
    compiled = torch.compile(lambda: attnkit.flash_attn(**call), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(), attnkit.flash_attn(**call))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (CASE.call() | {"precision": "fp8"}, ValueError),
        (CASE.call() | {"precision": torch.int8}, ValueError),
        (CASE.call() | {"dropout_p": 0.5}, NotImplementedError),
        (CASE.call(scheme=Scheme("int8", 3, 3)), NotImplementedError),
        (CASE.call(scheme=INT8._replace(stored="fp8")), NotImplementedError),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(call, error):
    with pytest.raises(error, match=r"^precision is"):
        attnkit.flash_attn(**{"precision": "int8"} | call)


def test_triton_refuses_it():
    pytest.importorskip("triton")
    with attnkit.backend("triton"), pytest.raises(NotImplementedError, match="precision"):
        attnkit.flash_attn(**CASE.call(), precision="int8")
