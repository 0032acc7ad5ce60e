"""Writing and reading caches."""

from functools import partial

import pytest
import torch

from attnkit.compat import _torch_npu as npu
from tests.compat.torch_npu import formulas as f
from tests.support.accuracy import assert_identical
from tests.support.memory import STRIDES, guarded, map_tensors


def random_values(*shape, dtype):
    return torch.randint(-128, 128, shape).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("size", [32, 24])  # with 24, groups of NZ span heads
@pytest.mark.parametrize("mode", ["reshape", "Norm", None, "default"])
def test_scatter(mode, size, dtype):
    tokens, slots = (
        [random_values(3, 4, width, dtype=dtype) for width in (size, 64)],
        torch.tensor([9, -1, 2], dtype=torch.int32),
    )
    plain = [random_values(3, 4, 4, width, dtype=dtype) for width in (size, 64)]
    stored = f.nz if mode == "default" else torch.clone
    caches = list(map(stored, plain))
    arguments = dict(zip(("key", "value", "key_cache", "value_cache"), tokens + caches, strict=True))
    if mode == "reshape":
        result = f.both_ways(npu._npu_reshape_and_cache, arguments | {"slot_indices": slots})
    else:
        keywords = {} if mode == "default" else {"cache_mode": mode}
        result = f.both_ways(npu.npu_scatter_pa_kv_cache, arguments | {"slot_mapping": slots}, **keywords)
    for cache, new in zip(plain, tokens, strict=True):
        cache[2, 1], cache[0, 2] = new[0], new[2]
    assert_identical((result, caches), (None, list(map(stored, plain))))


@pytest.mark.parametrize(("seq_lens", "cumsum"), [([5, 0, 6], False), ([0, 5, 5, 11], True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float8_e4m3fn])
def test_gather(seq_lens, cumsum, dtype):
    caches, targets = (
        [random_values(5, 4, 2, size, dtype=dtype) for size in (8, 3)],
        [torch.ones(12, 2, size).to(dtype) for size in (8, 3)],
    )
    arguments = {"key_cache": caches[0], "value_cache": caches[1]}
    arguments |= {"block_tables": torch.tensor([[3, 1, -1], [0, 0, 0], [2, 4, 5]]), "seq_lens": torch.tensor(seq_lens)}
    arguments |= {"key": targets[0], "value": targets[1]}
    f.both_ways(npu.npu_gather_pa_kv_cache, arguments, seq_offset=torch.tensor([0, 0, 7]), is_seq_lens_cumsum=cumsum)
    for cache, target in zip(caches, targets, strict=True):
        missing, spare = torch.zeros_like(cache[0, :2]), torch.ones_like(cache[0, :1])
        assert_identical(target, torch.cat([cache[3], cache[1, :1], cache[4], missing, spare]))


@pytest.mark.parametrize("quantised", [(), (1,), (0, 1)])
@pytest.mark.parametrize("mode", ["Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"])
def test_kv_rmsnorm_rope_cache(mode, quantised):
    kv, gamma, (cos, sin) = torch.randn(2, 1, 6, 96) / 100, torch.randn(64), torch.randn(2, 2, 1, 6, 32)
    index = torch.tensor([[3, 0, -1, 7, 2, 5], [1, 2, 3, 4, 5, -1]])
    slots = (index + torch.tensor([[0], [8]])).where(index >= 0, -1).flatten()
    if "BLK" in mode:
        index, slots = torch.tensor([8, 0, -1, 4]), torch.tensor([8, 9, 10, 11, 0, 1, -1, -1, -1, -1, 4, 5])
    elif mode != "Norm":
        index = slots
    scales = [torch.rand(width) * 50 if side in quantised else None for side, width in enumerate((32, 64))]
    shape = (2, 1, 8) if mode == "Norm" else (4, 4, 1)
    caches = [torch.zeros(*shape, 32 << side, dtype=torch.int8 if side in quantised else None) for side in (0, 1)]
    arguments = {"kv": kv, "gamma": gamma, "cos": cos, "sin": sin, "index": index}
    arguments |= {"k_cache": caches[0], "ckv_cache": caches[1]}
    keywords = {"k_rope_scale": scales[0], "c_kv_scale": scales[1]} | ({} if mode == "Norm" else {"cache_mode": mode})
    results = f.both_ways(npu.npu_kv_rmsnorm_rope_cache, arguments, **keywords, is_output_kv=True)

    assert list(map(id, results[:2])) == list(map(id, caches))
    exact = f.interleave_rope(kv[..., 64:], cos, sin), f.normed(kv[..., :64], epsilon=1e-5)[0] * gamma
    for cache, returned, tokens, scale in zip(caches, results[2:], exact, scales, strict=True):
        f.close(returned, tokens)
        rows = torch.zeros(16, tokens.shape[-1], dtype=torch.float64)
        rows[slots[slots >= 0]] = tokens.flatten(0, 2)[slots >= 0] * (1 if scale is None else scale)
        if "NZ" in mode:
            rows = rows.view(4, 4, -1, 16 if scale is None else 32).transpose(1, 2)
        (f.close if scale is None else f.same_quantised)(cache, rows.reshape(cache.shape))


def latent_call(mode, dtype=torch.float32):
    kv, gamma, (cos, sin) = torch.randn(2, 1, 3, 48).to(dtype), torch.randn(32).to(dtype), torch.randn(2, 3, 16)
    shape = (2, 1, 8) if mode == "Norm" else (4, 4, 1)
    index = torch.tensor([8, 0] if "BLK" in mode else [3, 0, -1, 7, 2, 5]).int()
    caches = {"k_cache": torch.zeros(*shape, 16, dtype=dtype), "ckv_cache": torch.zeros(*shape, 32, dtype=dtype)}
    return {"kv": kv, "gamma": gamma, "cos": cos, "sin": sin, "index": index, **caches, "cache_mode": mode}


@pytest.mark.parametrize("mode", ["Norm", "PA", "PA_NZ", "PA_BLK_NZ"])
def test_the_prepared_launches_give_what_the_operators_do(backend, mode):
    call = latent_call(mode, torch.bfloat16)
    for placed in STRIDES.values():
        given = call | {name: guarded(placed(call[name]), "end") for name in ("kv", "gamma", "cos", "index")}
        twin = map_tensors(torch.clone, given)
        twin["kv"].requires_grad_()  # which only the operators serve
        wanted = tuple(x.detach() for x in npu.npu_kv_rmsnorm_rope_cache(**twin))
        assert_identical(npu.npu_kv_rmsnorm_rope_cache(**given), wanted)


@pytest.mark.parametrize("mode", ["Norm", "PA"])
def test_an_index_that_changes_in_place_is_read_again(mode):
    call = latent_call(mode)
    call["index"] = index = call["index"].long().view(2, 3)
    for _ in range(2):
        call["k_cache"].zero_()
        k_cache, *_ = npu.npu_kv_rmsnorm_rope_cache(**call)
        slots = index + torch.tensor([[0], [8 * (mode == "Norm")]])
        assert k_cache.view(16, 16)[:, 0].nonzero().flatten().tolist() == sorted(slots[index >= 0].tolist())
        index[0, 0] = 6


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("other", [torch.float16, torch.bfloat16, torch.float64])
def test_latent_weights_and_tables_of_any_float_dtype(other, stored):
    call = latent_call("PA", torch.bfloat16)
    call |= {name: call[name].to(other) for name in ("gamma", "cos")} | {"k_cache": call["k_cache"].to(stored)}
    *_, k_rope, c_kv = npu.npu_kv_rmsnorm_rope_cache(
        **call, k_rope_scale=torch.ones(1) if stored == torch.int8 else None
    )
    f.close(k_rope, f.interleave_rope(call["kv"][..., 32:], call["cos"], call["sin"]), torch.bfloat16)
    f.close(c_kv, f.normed(call["kv"][..., :32], epsilon=1e-5)[0] * call["gamma"], torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: {"index": call["index"] + 9}, "index"),
        (lambda call: {"index": call["index"][1:]}, r"index has shape \(5,\)"),
        (lambda call: {"cos": torch.ones(3, 18)}, r"cos has shape \(3, 18\)"),
        (lambda call: {"sin": None}, "sin is of type NoneType"),
        (lambda call: {"k_cache": call["ckv_cache"][..., 8:24]}, "k_cache shares memory with ckv_cache"),
        (lambda call: {"k_cache": call["k_cache"][:1].expand(4, 4, 1, 16)}, "k_cache has strides"),
        (lambda call: {"epsilon": -1.0}, "epsilon"),
        (lambda call: {"cache_mode": ["PA"]}, "cache_mode"),
    ],
)
def test_a_bad_call_leaves_the_latent_caches(change, message):
    call = latent_call("PA")
    with pytest.raises(ValueError, match=message):
        npu.npu_kv_rmsnorm_rope_cache(**call | change(call))
    assert not call["k_cache"].any()
    assert not call["ckv_cache"].any()


def test_format_cast_returns_its_tensor():
    x = torch.ones(2)
    assert npu.npu_format_cast(x, 29) is npu.npu_format_cast(tensor=x, format=2) is x
    assert npu.npu_format_cast(x, acl_format=29, customize_dtype=torch.int8, input_dtype=258) is x


def test_float_values_are_refused_by_a_quantised_cache():
    key, cache = random_values(1, 4, 32, dtype=torch.int8), torch.zeros(2, 4, 4, 32, dtype=torch.int8)
    with pytest.raises(ValueError, match=r"value is torch\.float32"):
        npu._npu_reshape_and_cache(key, key.float(), cache, cache.clone(), torch.tensor([0]))


@pytest.mark.parametrize("dtypes", [(torch.int8, torch.bfloat16), (torch.float16, torch.int8)])
@pytest.mark.parametrize("mode", ["reshape", "Norm", "PA_NZ"])
def test_keys_and_values_of_different_dtypes(mode, dtypes):
    tokens, plain = ([random_values(*shape, 4, 32, dtype=dtype) for dtype in dtypes] for shape in [(2,), (3, 4)])
    stored = f.nz if mode == "PA_NZ" else torch.clone
    scatter = partial(npu.npu_scatter_pa_kv_cache, cache_mode=mode)
    write, slots = npu._npu_reshape_and_cache if mode == "reshape" else scatter, torch.tensor([9, 2])
    caches = list(map(stored, plain))
    for value, value_cache in [(tokens[1][:1], caches[1]), (tokens[1], caches[1][:2]), (tokens[1][..., :8], caches[1])]:
        with pytest.raises(ValueError, match="value"):
            write(tokens[0], value, caches[0], value_cache, slots)
    assert_identical(caches, list(map(stored, plain)))
    write(*tokens, *caches, slots)
    for cache, new in zip(plain, tokens, strict=True):
        cache[2, 1], cache[0, 2] = new
    assert_identical(caches, list(map(stored, plain)))
