"""Mask types, logN and the clamp."""

import math

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.unpad import Batch, batch_of, check_unpad

READ = ["norm", "alibi", "look_ahead", "alibi_compress_128"]
ALIBI = ["alibi_compress", "alibi_compress_sqrt", "alibi_compress_left_align"]
LONG = Batch("encoder", (40, 3), (140, 9))


@pytest.mark.parametrize("form", READ + ALIBI)
@pytest.mark.parametrize(("kind", "bnsd"), [("nd", True), ("prefix_cache", False), ("relay", False)])
def test_each_mask_type_after_logn_and_the_clamp(backend, many_rows, kind, bnsd, form):
    batch = batch_of(kind, many_rows, bnsd=bnsd)
    check_unpad(batch.call() | batch.mask(form) | batch.logn() | {"is_clamp": True, "clamp_min": -1, "clamp_max": 1.5})


@pytest.mark.parametrize(
    ("options", "means"),
    [
        ({"mask_type": "causal_mask"}, [2.5, 3, 3.5]),
        ({"mask_type": "norm", "is_triu_mask": True}, [2.5, 3, 3.5]),
        ({"mask_type": "swa_norm", "window_size": 3}, [3, 4, 5]),
        ({"mask_type": "swa_compress", "window_size": 1}, [4, 5, 6]),
        ({"mask_type": "swa_norm", "window_size": 2**31 - 1}, [2.5, 3, 3.5]),
        ({"mask": torch.ones(3, 6).triu(1).bool()}, [1, 1.5, 2]),
        ({"mask": torch.eye(6)[[0, 0, 0]].bool(), "is_triu_mask": True}, [3, 3.5, 4]),
        ({"mask": torch.tensor([[0.0] * 6, [-math.inf] * 6, [-1e30] * 6])}, [3.5, 0, 3.5]),
        ({"mask_type": "causal_mask", "kv_seq_len": [2]}, [0, 1, 1.5]),
    ],
)
def test_mean_of_the_visible_keys_counted_from_one(backend, options, means):
    v = torch.arange(1.0, 7).view(1, 6, 1)
    call = {"type": "nd", "q_seq_len": [3], "kv_seq_len": [6]} | options
    out = attnkit.unpad_flash_attention(torch.zeros(3, 1, 1), torch.randn_like(v), v, **call)
    assert out.flatten().tolist() == pytest.approx(means)


@pytest.mark.parametrize(
    ("kind", "mask_dtype", "hides"),
    [
        ("encoder", torch.bool, True),
        ("encoder", torch.bfloat16, True),
        ("encoder", torch.float16, False),
        ("encoder", torch.float32, False),
        ("fp32", torch.float16, True),
        ("fp32", torch.float32, False),
        ("mla", torch.float16, False),
        ("mla_high_precision", torch.float16, True),
    ],
)
def test_a_one_hides_the_key_or_is_added_to_its_score(backend, kind, mask_dtype, hides):
    k, mask = torch.tensor([[0.0], [1.0]]), torch.tensor([[0, 1]]).to(mask_dtype)
    call = {"type": kind, "head_size": 1, "q_seq_len": [1], "kv_seq_len": [2], "mask": mask}
    out = attnkit.unpad_flash_attention(torch.zeros(1, 1), k, None if "mla" in kind else k, **call)
    assert out.item() == pytest.approx(0 if hides else math.e / (1 + math.e))


@pytest.mark.parametrize("flag", [-1, 1e-40, math.nan, math.inf])
def test_any_flag_but_zero_hides(backend, flag):
    batch = batch_of("encoder")
    call, hidden = batch.call(), batch.mask("norm", torch.bool)["mask"]
    flags = torch.full(hidden.shape, -0.0).masked_fill(hidden, flag).bfloat16()
    assert_identical(attnkit.unpad_flash_attention(**call, mask=flags), check_unpad(call | {"mask": hidden}))


@pytest.mark.parametrize("shape", [(45, 150), (1, 45, 150), (2, 1, 45, 150), (1, 4, 45, 150)])
def test_masks_broadcast(shape, dtype):
    check_unpad(LONG.call(dtype=dtype) | {"mask": torch.randn(shape).to(dtype)})


@pytest.mark.parametrize(
    ("given", "shape", "same_as"),
    [
        ({"mask_type": "norm", "is_triu_mask": True}, (128, 128), "causal_mask"),
        ({"mask_type": "norm", "is_triu_mask": True}, (2, 128, 128), "causal_mask"),
        ({"mask_type": "swa_norm", "window_size": 9}, (2, 2), "swa_norm"),
        ({"mask_type": "swa_compress", "window_size": 9}, (512, 512), "swa_norm"),
        ({"mask_type": "alibi"}, (256, 256), "alibi_compress"),
        ({"mask_type": "alibi", "is_alibi_mask_sqrt": True}, (256, 256), "alibi_compress_sqrt"),
        ({"mask_type": "alibi", "alibi_left_align": True}, (0,), "alibi_compress_left_align"),
        ({"mask_type": "alibi_compress", "is_alibi_mask_sqrt": True}, (256, 256), "alibi_compress"),
        ({"mask_type": "alibi_compress_sqrt", "alibi_left_align": True}, (256, 256), "alibi_compress_sqrt"),
    ],
)
def test_a_closed_form_never_reads_its_mask(given, shape, same_as):
    call, mask = LONG.call() | {"alibi_coeff": -torch.rand(4)}, torch.empty(shape)
    mask.untyped_storage().resize_(0)
    expected = check_unpad(call | {"mask_type": same_as, "window_size": given.get("window_size", 0)})
    assert_identical(attnkit.unpad_flash_attention(**call | given, mask=mask), expected)


def test_128_columns_are_a_compressed_form_only_beside_more_keys(backend):
    """The shapes are the same in both calls, so nothing cached by shape may decide it."""
    call, coefficients = Batch("nd", (5,), (129,)).call(), torch.ones(4)
    table = LONG.mask("alibi_compress_128")["mask"].nan_to_num(3.0)
    for keys in (128, 129):
        check_unpad(call | {"kv_seq_len": [keys], "mask": torch.randn(128, 128), "is_triu_mask": True})
        check_unpad(call | {"kv_seq_len": [keys], "mask": table, "mask_type": "alibi", "alibi_coeff": coefficients})


def test_left_aligned_alibi_adds_the_coefficient_times_the_key():
    call, slopes = LONG.call(), torch.rand(4) / 8
    dense = (slopes[:, None, None] * torch.arange(140)).expand(4, 40, 140)
    closed = check_unpad(call | {"mask_type": "alibi_compress_left_align", "alibi_coeff": slopes})
    torch.testing.assert_close(closed, check_unpad(call | {"mask_type": "alibi", "mask": dense, "is_triu_mask": True}))


def test_the_alibi_type_overrides_the_mask_type():
    batch = batch_of("alibi")
    check_unpad(batch.call() | batch.mask("alibi", torch.bfloat16) | {"mask_type": "none"})


@pytest.mark.parametrize("kind", ["encoder", "decoder", "prefix_cache"])
def test_logn_in_the_dtype_of_q(backend, kind, dtype):
    batch = batch_of(kind, dtype=dtype)
    check_unpad(batch.call() | batch.logn("logn"))


def test_the_clamp_keeps_nan_and_may_have_one_side(backend, many_rows):
    call = batch_of("encoder", many_rows).call() | {"is_clamp": True, "clamp_min": -math.inf, "clamp_max": 0.5}
    call["k"][0, 0, 0] = math.nan
    out = check_unpad(call)
    assert out[0, 0].isnan().all()
    assert out[-1].isfinite().all()


def test_scores_are_not_rounded_to_16_bits(backend, many_rows):
    """They are 4096 and 4097, which float16 and bfloat16 would make equal."""
    rows = 40 if many_rows else 1
    q, k = torch.tensor([64.0, 1]).expand(rows, 1, 2).half(), torch.tensor([[[64.0, 0]], [[64.0, 1]]]).half()
    out = attnkit.unpad_flash_attention(q, k, k[..., 1:], type="encoder", q_seq_len=[rows], kv_seq_len=[2], tor=1.0)
    assert_identical(out, torch.full_like(out, math.e / (1 + math.e)))


def test_a_scale_of_zero_is_honoured():
    call = batch_of("encoder").call() | {"tor": 0.0}
    torch.testing.assert_close(check_unpad(call)[0, 0], call["v"][:70, 0].mean(0))
