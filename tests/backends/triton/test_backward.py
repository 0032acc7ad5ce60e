"""The paths of the backward pass and of dropout that depend on the GPU: its tiles, its processors and its gates."""

import pytest
import torch
from triton import OutOfResources

import attnkit
from attnkit.backends.triton import tiles
from attnkit.backends.triton.attention.backward import launcher
from attnkit.backends.triton.gpu import Gpu, Launch
from attnkit.ops.flash_attn import compressed_mask
from tests.support.accuracy import assert_identical, attend
from tests.support.cases import Case
from tests.support.gradients import check_gradients, gradients, ours

DROPOUT = {"dropout_p": 0.3, "dropout_seed": torch.tensor(-0x123456789ABCDEF)}


@pytest.fixture
def small_tiles(change_gpu):
    def use(*sizes, **changes):
        small = tiles.GradientTiles(16, 16, 4, 1, *sizes)
        table = Gpu.of(torch.device("cpu")).tiles
        change_gpu(tiles=table._replace(gradient=(small,) * 5, float32_gradient=small), **changes)

    return use


@pytest.fixture
def grids(monkeypatch):
    """The grid of each kernel of the backward pass."""
    seen = {}

    def spy(gpu, kernel, grid, *arguments, **options):
        seen[kernel.__name__] = grid
        return Launch(gpu, kernel, grid, *arguments, **options)

    monkeypatch.setattr(launcher, "Launch", spy)
    return seen


def on_the_reference(function, *arguments):
    with attnkit.backend("reference"):
        return function(*arguments)


@pytest.mark.parametrize(
    "changes",
    [
        {"options": {"mask_mode": "band", "win_left": 7, "win_right": 2}},
        {"extras": ("key_ranges",), "layout_q": "TND", "seed": 1},
    ],
    ids=["band", "key_ranges"],
)
def test_a_key_block_finds_the_row_blocks_that_see_it(small_tiles, changes):
    small_tiles()
    check_gradients(Case((19,), (41,), 1, 3).call(**changes))


def test_a_wide_head_is_cut_into_slices(small_tiles, grids):
    small_tiles(16, 32)
    check_gradients(Case((5,), (9,), 1, head_size=40, value_size=72, rope_size=24, extras=("alibi_slopes",)).call())
    assert (grids["dq_kernel"][2], grids["dkv_kernel"][2]) == (2, 3)


@pytest.mark.parametrize(("shape", "grid"), [((1, 1, 1, 9), (1, 4)), ((2, 1, 20, 9), (4, 1)), ((1, 2, 20, 9), (4, 1))])
def test_programs_share_a_small_bias(small_tiles, grids, shape, grid):
    """One sequence has more row blocks than is typical."""
    small_tiles(processors=1)
    check_gradients(Case((20, 2), (9, 5), 1, layout_q="TND").call() | {"attn_bias": torch.randn(shape)})
    assert grids["dbias_kernel"] == grid


@pytest.mark.parametrize("layout", ["BSND", "TND"])
@pytest.mark.parametrize("lengths", [((0,), (3,)), ((3,), (0,))], ids=["no queries", "no keys"])
def test_an_empty_side_leaves_the_other_zeros(triton_backend, lengths, layout):
    call = Case(*lengths, 1, layout_q=layout, extras=("sinks",)).call() | {"attn_bias": torch.ones(1, 1, 1, 3)}
    assert not any(gradient.any() for gradient in gradients(ours, call).values())


def test_every_kernel_finds_the_same_huge_scores(triton_backend):
    """Each row then has one key, with a probability of exactly 1, and no score has a gradient."""
    call = Case((7,), (20,), 1, 3).call() | {"attn_bias": torch.randn(1, 3, 7, 20), "softmax_scale": 1e8}
    found = gradients(ours, call, (0,))
    assert not any(found[name].any() for name in ("q", "k", "attn_bias"))
    torch.testing.assert_close(found["v"], on_the_reference(gradients, ours, call, (0,))["v"])


def test_all_the_kernels_shrink_if_one_does_not_fit(monkeypatch, interpreter):
    def refusing(gpu, kernel, grid, batch, tile, *arguments, **options):
        def run(operands):
            if kernel is launcher.dkv_kernel and tile.BLOCK_N.value > 64:
                raise OutOfResources(2, 1, "shared memory")
            ran.append(tile.BLOCK_N.value)
            Launch(gpu, kernel, grid, batch, tile, *arguments, **options)(operands)

        return run

    ran = []
    monkeypatch.setattr(launcher, "Launch", refusing)
    check_gradients(Case((3,), (40,), 1).call())
    assert ran == [128, 128, 64, 64, 64]


@pytest.mark.parametrize("explicit", [False, True])
def test_only_the_wanted_one_of_two_gated_passes_writes(monkeypatch, triton_backend, explicit):
    """The compressed mask is 8 by 8 here, and the host is taken not to know its contents."""
    monkeypatch.setattr(compressed_mask, "_SIZE", 8)
    monkeypatch.setattr(compressed_mask, "COMPRESSED_MASK", (8, 8))
    monkeypatch.setattr(compressed_mask, "checks_contents", lambda mask: False)
    monkeypatch.setattr(compressed_mask, "is_explicit", lambda problem, operands: torch.tensor(explicit))
    call = Case((8,), (8,), 1, options={"mask_mode": "causal"}).call() | {"attn_bias": torch.randn(1, 1, 8, 8)}
    mask = torch.rand(8, 8) < 0.5
    expected = gradients(ours, call | {"attn_mask": mask[None] if explicit else None})
    assert_identical(gradients(ours, call | {"attn_mask": mask}), expected)


@pytest.mark.parametrize(
    "case",
    [
        Case((40, 3), (150, 20), 1, 2, dtype=torch.bfloat16, layout_q="TND", options={"mask_mode": "causal"}),
        Case((1,), (530,), 1, 3, layout_kv="PA_BBND"),
    ],
    ids=["prefill", "paged split-KV"],
)
def test_dropout_keeps_what_the_reference_keeps(triton_backend, case):
    """Each key's value is a channel of its own, so `out` is the probabilities."""
    call = case.call(value_size=max(case.kv_lengths)) | DROPOUT
    slots = call["v"].flatten(0, -3)
    slots.copy_(torch.eye(slots.shape[-1])[torch.arange(len(slots)) % slots.shape[-1], None])
    (out, lse), (expected, expected_lse) = attend(call), on_the_reference(attend, call)
    assert_identical(out == 0, expected == 0)
    torch.testing.assert_close((out, lse), (expected, expected_lse))


def test_dropout_in_the_backward_pass(small_tiles):
    small_tiles()
    call = Case((9, 2), (20, 5), 1, extras=("sinks", "attn_bias")).call() | DROPOUT
    torch.testing.assert_close(gradients(ours, call), on_the_reference(gradients, ours, call))
