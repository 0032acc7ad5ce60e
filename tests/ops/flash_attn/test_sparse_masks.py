"""Dense masks and biases that are large enough for the CPU to sum them up in a block map."""

import ctypes
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnkit
from attnkit.backends.cpu import isa
from attnkit.backends.cpu.attention import dense_masks
from attnkit.backends.cpu.attention.launch import AttentionLauncher
from attnkit.compat._torch_sdpa import fused
from attnkit.problem.attention import Tile
from tests.support import formula
from tests.support.accuracy import assert_accurate, assert_identical, assert_stays_inside, attend, check_attention
from tests.support.process import threads
from tests.support.unpad import Batch, check_unpad


def patches(*shape):
    """Return a mask of rectangles that hide everything, nothing, or single pairs, and line up with no tile."""
    *leading, queries, keys = shape
    kinds = torch.randint(4, (*leading, -(-queries // 45), -(-keys // 83)))
    kinds = kinds.repeat_interleave(45, -2).repeat_interleave(83, -1)[..., :queries, :keys]
    hidden = (kinds < 2) | (kinds == 2) & (torch.rand(shape) < 0.002)
    hidden[..., 3] = False
    return hidden


def as_bias(hidden, dtype=torch.float32, hiding=-math.inf):
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, hiding)


def tokens(queries=150, keys=421, dtype=torch.float32, layout="BSND"):
    sizes = {"q": (queries, 4), "k": (keys, 2), "v": (keys, 2)}
    call = {name: torch.randn(2, *size, 32).to(dtype) for name, size in sizes.items()}
    return call if layout == "BSND" else {name: x.transpose(1, 2) for name, x in call.items()} | {"layout_q": layout}


MASKS = {
    "shared": lambda: {"attn_mask": patches(150, 421)},
    "each head's": lambda: {"attn_mask": patches(2, 4, 150, 421).to(torch.int8) * -3},
    "key padding": lambda: {"attn_mask": torch.arange(421) < torch.tensor([290, 17]).view(2, 1, 1)},
    "query padding": lambda: {"attn_mask": (torch.arange(150)[:, None] > 70).expand(-1, 421)},
    "transposed": lambda: {"attn_mask": patches(150, 421).T.contiguous().T},
    "causal": lambda: {"attn_mask": patches(2, 150, 421), "mask_mode": "causal"},
    "band": lambda: {"attn_mask": patches(150, 421), "mask_mode": "band", "win_left": 40, "win_right": 9},
    "lengths": lambda: {
        "attn_mask": patches(200, 500),
        "seqused_q": torch.tensor([150, 37]),
        "seqused_kv": torch.tensor([50, 400]),
    },
    "bias": lambda: {"attn_bias": as_bias(patches(1, 4, 150, 421))},
    "both": lambda: {
        "attn_mask": patches(2, 1, 1, 421),
        "attn_bias": as_bias(patches(1, 4, 150, 421)) + torch.randn(150, 421) * patches(150, 421),
    },
}


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
@pytest.mark.parametrize("name", MASKS)
def test_result(name, layout):
    call = tokens(layout=layout) | MASKS[name]()
    with threads(2):
        check_attention(call)


@pytest.mark.parametrize("name", isa.native_names())
def test_each_instruction_set_scans(name):
    with attnkit.backend("cpu", isa=name):
        check_attention(tokens() | MASKS["both"]())


@pytest.mark.parametrize("name", ["shared", "each head's", "key padding", "causal", "bias", "both"])
def test_gradients(name):
    call, dout = tokens() | MASKS[name](), torch.randn(2, 150, 4, 32)

    def gradients(function, dtype, **options):
        leaves = {key: call[key].to(dtype).requires_grad_() for key in ("q", "k", "v", "attn_bias") if key in call}
        return torch.autograd.grad(function(**call | leaves, **options)[0], list(leaves.values()), dout.to(dtype))

    exact, plain = (gradients(formula.flash_attn, dtype, precision=dtype) for dtype in (torch.float64, torch.float32))
    with threads(2):
        ours = gradients(attnkit.flash_attn, torch.float32, return_softmax_lse=True)
    for result in zip(ours, exact, plain, strict=True):
        assert_accurate(*result)


@pytest.mark.parametrize(("queries", "keys"), [(150, 421), (2, 4501), (3, 3001)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_skipping_changes_no_bit(queries, keys, dtype, monkeypatch):
    call = tokens(queries, keys, dtype) | {"attn_mask": patches(2, queries, keys), "batch_invariant": True}
    skipping = check_attention(call)
    monkeypatch.setattr(dense_masks, "_LEAST_SCORES", math.inf)
    assert_identical(attend(call, attn_mask=call["attn_mask"].to(torch.uint8)), skipping)  # a new problem


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_each_tile_gets_its_kind(dtype, monkeypatch):
    hidden, maps, run = patches(1, 1, 151, 421), [], AttentionLauncher.run

    def recording(launcher, operands, buffers):
        run(launcher, operands, buffers)
        maps.append(list(ctypes.string_at(buffers.of_call["block map"].reserve(0), 10 * 27)))

    monkeypatch.setattr(AttentionLauncher, "run", recording)
    attend(tokens(151) | ({"attn_mask": hidden} if dtype == torch.bool else {"attn_bias": as_bias(hidden, dtype)}))
    share = torch.nn.functional.avg_pool2d(hidden.double(), 16, ceil_mode=True).flatten()
    assert maps[0] == [{0: Tile.WHOLE, 1: Tile.HIDDEN}.get(x, Tile.EDGE) for x in share.tolist()]


def test_a_mask_may_change_between_repeated_calls():
    call = tokens(600, 600) | {"attn_mask": torch.zeros(600, 600, dtype=torch.bool)}
    with threads(2):
        for _ in range(4):
            attend(call)
        for _ in range(2):
            call["attn_mask"].copy_(patches(600, 600))
            check_attention(call)


def test_a_masks_rows_beyond_the_lengths_change_no_bit():
    hidden = (torch.arange(421) % 128 < 48).repeat(2, 20, 1)
    call = tokens(20) | {"attn_mask": hidden, "seqused_q": torch.tensor([20, 5])}
    expected = check_attention(call)
    hidden[1, 5:] = False
    assert_identical(attend(call), expected)


def test_a_finite_bias_hides_nothing():
    hidden = patches(1, 1, 150, 421)
    hidden[..., 30:100, :] = True
    call = tokens() | {"attn_bias": as_bias(hidden, hiding=torch.finfo(torch.float32).min)}
    mean = call["v"].mean(1, keepdim=True).repeat_interleave(2, 2).expand(-1, 70, -1, -1)
    torch.testing.assert_close(attnkit.flash_attn(**call)[:, 30:100], mean)


def test_a_nan_counts_only_where_it_is_seen():
    call, bias = tokens(), torch.zeros(1, 1, 150, 421)
    bias[..., 100:390] = -math.inf
    expected = attnkit.flash_attn(**call, attn_bias=bias)
    call["k"][:, 100:390] = call["v"][:, 128:384] = math.nan  # values are not even read, in whole key blocks
    bias[..., 77, 420], expected[:, 77] = math.nan, math.nan
    assert_identical(attnkit.flash_attn(**call, attn_bias=bias), expected)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("name", ["shared", "key padding", "bias"])
def test_the_scan_stays_inside_the_mask(name, side):
    assert_stays_inside(tokens() | MASKS[name](), side)


def test_int8_prefill_skips_too():
    call = tokens(dtype=torch.bfloat16) | {"attn_mask": patches(150, 421)}
    exact, rounded = formula.flash_attn(**call)[0], attnkit.flash_attn(**call, precision="int8")
    assert (rounded - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("kind", "form", "dtype"),
    [
        ("encoder", "norm", torch.bfloat16),
        ("prefix_cache", "norm", torch.float32),
        ("encoder", "look_ahead", torch.bool),
    ],
)
def test_unpadded_batches_find_their_rows(kind, form, dtype):
    batch = Batch(kind, (70, 0, 37, 101), (300, 20, 37, 233), dtype=torch.float32 if dtype == torch.bool else dtype)
    mask = batch.mask(form)
    hidden = patches(*mask["mask"].shape)
    flags = hidden if dtype == torch.bool else hidden * -2.0  # with zeros of either sign
    check_unpad(batch.call() | mask | {"mask": as_bias(hidden) if dtype == torch.float32 else flags.to(dtype)})


def test_one_launcher_serves_large_and_small_calls_of_sdpa():
    for queries, keys, rows, causal in [(150, 421, 150, False), (9, 20, 9, False), (300, 200, 1, True)]:
        q, k, v = (tokens(queries, keys, layout="BNSD")[name] for name in "qkv")
        bias = as_bias(patches(2, 1, rows, keys))
        ours, _ = fused._attend(q, k, v, is_causal=causal, attn_mask=bias)
        bias = bias + as_bias(torch.ones(queries, keys, dtype=torch.bool).triu(1 if causal else keys))
        torch.testing.assert_close(ours, scaled_dot_product_attention(q, k, v, bias, enable_gqa=True))
