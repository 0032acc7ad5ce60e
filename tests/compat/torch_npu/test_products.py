"""Static quantisation, the matrix products and the MLA prologs."""

import pytest
import torch

from attnkit.compat import _torch_npu as npu
from attnkit.compat._torch_npu._operator import OPERATORS
from tests.compat.torch_npu import formulas as f
from tests.compat.torch_npu.samples import outcome, prolog_arguments, samples
from tests.support.accuracy import assert_identical


def integers(*shape, end=128):
    return torch.randint(-end, end, shape, dtype=torch.int8)


def packed(values):
    return ((values.long() & 15).unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def cut(scale):
    mantissa, exponent = torch.frexp(scale)
    return torch.ldexp((mantissa * 2**11).trunc() / 2**11, exponent)


@pytest.mark.parametrize(("asked", "plain"), [(torch.qint8, torch.int8), (13, torch.uint8), (259, torch.int32)])
def test_quantize_divides_along_an_axis(asked, plain):
    x, scales, zeros = torch.randn(2, 3, 8) * 99, torch.tensor([0.5, 2.0, 2.0**-28]), torch.tensor([3, -4, 0])
    limits = torch.iinfo(plain)
    expected = (x.double() / scales[:, None] + zeros[:, None]).round().clamp(limits.min, limits.max).to(plain)
    given = {"self": x, "scales": scales, "zero_points": zeros, "dtype": asked}
    assert_identical(f.both_ways(npu.npu_quantize, given), expected)


def test_quantize_multiplies_along_the_last_axis():
    x, scales = torch.randn(2, 3, 8), torch.rand(8) * 9
    f.same_quantised(npu.npu_quantize(x, scales, None, torch.qint8, 1, False), x * scales)
    int4 = npu.npu_quantize(x, scales, None, torch.quint4x2, -1, False)
    assert_identical(int4, packed((x * scales).round().clamp(-8, 7)))


def test_the_packed_formats():
    values = integers(3, 16, end=8)
    assert_identical(npu.npu_convert_weight_to_int4pack(values.int()), packed(values))
    scale, offset = torch.tensor([1 + 7 * 2**-13, -2.0]), torch.tensor([2.5, -300])
    for mode, first in enumerate([0x3F800000, 0x3F802000]):
        expected = [1 << 46 | 2 << 37 | first, 1 << 46 | 256 << 37 | 0xC0000000]
        assert npu.npu_trans_quant_param(scale, offset, mode).tolist() == expected


def test_the_integer_product_is_exact_even_under_autocast():
    x, weight = torch.randint(100, 128, (3, 2500)).to(torch.int8), torch.randint(-128, -99, (2500, 5)).to(torch.int8)
    with torch.autocast("cpu"):
        y = npu.npu_quant_matmul(x, weight, torch.rand(5), bias=torch.arange(5).int(), output_dtype=torch.int32)
    assert_identical(y, (x.long() @ weight.long() + torch.arange(5)).int())


@pytest.mark.parametrize("form", ["int8", "int4", "transposed int4"])
def test_quant_matmul(form):
    x, weight = integers(2, 1, 3, 32, end=8), integers(4, 32, 16, end=8)
    product, scale, by_token = x.double() @ weight.double(), torch.rand(16), torch.rand(3)
    if form != "int8":
        x, weight = packed(x), packed(weight) if form == "int4" else packed(weight.mT).mT
    bias, offset = torch.randint(99, (4, 1, 16)).int(), torch.arange(16.0) - 8
    y = npu.npu_quant_matmul(x, weight, scale, offset=offset, bias=bias)
    f.same_quantised(y, (product + bias) * cut(scale) + offset)
    assert_identical(npu.npu_quant_matmul(x, weight, npu.npu_trans_quant_param(scale, offset), bias=bias), y)
    y = npu.npu_quant_matmul(x, weight, scale, pertoken_scale=by_token, bias=offset, output_dtype=torch.bfloat16)
    f.close(y, product * scale * by_token[:, None] + offset, torch.bfloat16)


@pytest.mark.parametrize("group", [0, 32, 48, 64])
@pytest.mark.parametrize("form", ["int8", "int4", "transposed int4"])
def test_weight_quant_matmul(form, group):
    x, values, bias = torch.randn(3, 96), integers(96, 16, end=8), torch.randn(16)
    weight = {"int8": values, "int4": packed(values), "transposed int4": packed(values.T).T}[form]
    scale, offset = torch.rand(2, -(-96 // (group or 96)), 16) / 4
    scales, offsets = (y.double().repeat_interleave(group or 96, 0)[:96] for y in (scale, offset))

    def run(*arguments):
        return npu.npu_weight_quant_batchmatmul(x, weight, scale, *arguments, bias=bias, antiquant_group_size=group)

    f.close(run(), x.double() @ (values * scales) + bias)
    f.close(run(offset), expected := x.double() @ ((values + offsets) * scales) + bias)
    f.same_quantised(run(offset, torch.tensor([3.0]), bias), expected * 3 + bias)


@pytest.mark.parametrize("size", [8, 512], ids=["small", "large enough for linear"])
def test_batched_products(size):
    a, b = torch.randn(3, 4, size) / size**0.5, torch.randn(4, size, size)
    expected, out = torch.einsum("mbk,bkn->mbn", a.double(), b.double()), torch.empty(3, 4, size)
    f.close(npu.npu_transpose_batchmatmul(a.transpose(0, 1), b), expected)
    y = npu.npu_transpose_batchmatmul(a, b.mT, perm_x1=[1, 0, 2], perm_x2=[0, 2, 1], batch_split_factor=2)
    f.close(y, expected.reshape(3, 2, -1).transpose(0, 1))
    scale = torch.rand(4 * size) * 9
    y = npu.npu_transpose_batchmatmul(a, b, perm_x1=[1, 0, 2], scale=npu.npu_trans_quant_param(scale))
    f.same_quantised(y, expected.reshape(3, 1, -1) * cut(scale))
    assert OPERATORS["_C_ascend", "batch_matmul_transpose"](a, b, out) is None
    f.close(out, expected)


@pytest.mark.parametrize("name", ["npu_weight_quant_batchmatmul", "npu_transpose_batchmatmul", "npu_mla_prolog"])
def test_autocast_changes_nothing(name):
    adapter, call = vars(npu)[name], samples()[name]
    with torch.autocast("cpu"):
        results = outcome(adapter, call)
    assert_identical(results, outcome(adapter, call))


def prolog(given, q_scale=1.0, k_scale=1.0):
    """q, q_rope, c, and the rows of the two caches."""
    x, dq, uq_qr, uk, dkv_kr, gamma_cq, gamma_ckv, sin, cos = (y.double() for y in given.values())
    c = f.normed(x @ dq, epsilon=1e-5)[0] * gamma_cq * q_scale
    (u, r), (latent, k) = (c @ uq_qr).unflatten(-1, (2, -1)).split([8, 16], -1), (x @ dkv_kr).split([32, 16], -1)
    q = torch.einsum("...nd,ndc->...nc", u, uk), f.interleave_rope(r, cos[..., None, :], sin[..., None, :])
    return *q, c, f.normed(latent, epsilon=1e-5)[0] * gamma_ckv * k_scale, f.interleave_rope(k, cos, sin)


@pytest.mark.parametrize("mode", ["PA_BSND", "PA_NZ"])
@pytest.mark.parametrize("rows", [(4,), (2, 2)])
@pytest.mark.parametrize("version", ["", "_v2"])
def test_the_paged_prologs(version, rows, mode):
    given, slots = prolog_arguments(*rows), torch.tensor([5, 0, 2, 7])
    caches = {"kv_cache": torch.zeros(2, 4, 1, 32), "kr_cache": torch.zeros(2, 4, 1, 16)}
    call = given | {"cache_index": slots.view(rows)} | caches
    results, (q, q_rope, _, *cached) = (
        f.both_ways(vars(npu)[f"npu_mla_prolog{version}"], call, cache_mode=mode),
        prolog(given),
    )
    f.close(results[0], q)
    f.close(results[1], q_rope)
    assert [x.shape for x in results[4:]] == [(1,)] * bool(version)
    for result, cache, tokens in zip(results[2:4], caches.values(), cached, strict=True):
        pages = torch.zeros(8, tokens.shape[-1]).double().index_copy(0, slots, tokens.flatten(0, -2)).view_as(cache)
        assert result is cache
        f.close(cache, f.nz(pages).view_as(cache) if mode == "PA_NZ" else pages)


@pytest.mark.parametrize(("mode", "rows"), [("TND", (3,)), ("BSND", (2, 3))])
def test_the_third_prolog_without_pages(mode, rows):
    given, caches = prolog_arguments(*rows), [torch.zeros(*rows, 1, width) for width in (32, 16)]
    options = {"cache_mode": mode, "query_norm_flag": True, "qc_qr_scale": 0.5, "kc_scale": 3.0}
    q, q_rope, q_scale, c, c_scale = npu.npu_mla_prolog_v3(*given.values(), *caches, **options)
    for pair in zip((q, q_rope, c, *(x.squeeze(-2) for x in caches)), prolog(given, 0.5, 3.0), strict=True):
        f.close(*pair)
    assert q_scale.shape == c_scale.shape == (0,)
