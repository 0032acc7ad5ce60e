"""What the sparse paths visit, and how they cut their work: block lists, `key_indices` and the indexer."""

import math
from collections import Counter

import pytest
import torch

import attnkit
from attnkit.backends.triton.attention import block_lists, kernel, scores
from attnkit.backends.triton.attention.backward import tile
from tests.support.accuracy import assert_identical, attend, check_attention
from tests.support.cases import Case
from tests.support.gradients import check_gradients, gradients, ours

BLOCK = 16
TILES = ["WE.", ".EW"]  # whole, edge and hidden


@pytest.fixture
def tiles_seen(monkeypatch, interpreter):
    """How many tiles were summarised, how many visited, and how many of those read the mask."""
    seen = Counter()

    def watch(module, name, event):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: (seen.update([event]), function(*arguments))[1])

    watch(block_lists, "apply_dense", "summarised")
    watch(kernel, "apply_options", "visited")
    watch(tile, "apply_options", "visited")
    watch(scores, "apply_dense", "masked")
    return seen


def hidden_by(picture):
    """A mask with a tile for each character. An edge tile hides one pair."""
    kinds = {"W": torch.zeros(BLOCK, BLOCK), ".": torch.ones(BLOCK, BLOCK), "E": torch.zeros(BLOCK, BLOCK)}
    kinds["E"][3, 5] = 1
    return torch.cat([torch.cat([kinds[kind] for kind in row], 1) for row in picture]).bool()


def bias_of(hidden, value=-math.inf):
    return torch.zeros(1, 1, *hidden.shape).masked_fill(hidden, value)


@pytest.mark.parametrize("name", ["attn_mask", "attn_bias"])
def test_hidden_tiles_are_not_visited_and_whole_ones_read_no_mask(small_blocks, tiles_seen, name):
    small_blocks()
    hidden = hidden_by(TILES)
    call = Case((32,), (48,), 1, 1, 16).call() | {name: hidden if name == "attn_mask" else bias_of(hidden)}
    check_attention(call)
    assert tiles_seen == {"summarised": 6, "visited": 4, "masked": 2}
    tiles_seen.clear()
    attend(call, q=call["q"].requires_grad_())[0].sum().backward()  # one kernel forward, and three backward
    assert tiles_seen == {"summarised": 2 * 6, "visited": 4 * 4, "masked": 4 * 2}


@pytest.mark.parametrize(("shape", "summaries"), [((1, 1), 1), ((2, 1), 2), ((1, 2), 2)], ids=str)
def test_heads_and_sequences_that_share_a_mask_share_its_summary(small_blocks, tiles_seen, shape, summaries):
    small_blocks()
    masks = [bias_of(hidden_by([row])) for row in ("W.", ".E")[:summaries]]
    check_attention(Case((16, 16), (32, 32), 2, 1, 16).call(), attn_bias=torch.cat(masks).view(*shape, 16, 32))
    assert (tiles_seen["summarised"], tiles_seen["visited"]) == (2 * summaries, 4)


def test_a_finite_bias_hides_nothing_and_every_tile_of_it_has_a_gradient(small_blocks):
    """The second row block has the least float32 for every key, and so attends to them all."""
    small_blocks()
    call = Case((32,), (32,), 1, 1, 16).call()
    out, _ = attend(call, attn_bias=bias_of(hidden_by(["W.", ".."]), torch.finfo(torch.float32).min))
    torch.testing.assert_close(out[0, 16:], call["v"][0].mean(0).expand(16, 1, 16))
    check_gradients(call | {"attn_bias": bias_of(hidden_by(["W.", "EW"]))})


def test_lists_follow_packed_lengths_groups_and_the_window(small_blocks):
    small_blocks()
    band = {"mask_mode": "band", "win_left": 30, "win_right": 9}
    call = Case((3, 0, 13), (20, 5, 45), 1, 2, 16, layout_q="TND", options=band).call()
    check_gradients(call | {"attn_mask": hidden_by([".WE"])[:13, :45].expand(3, 13, 45)})


def test_kv_splits_share_a_list_and_read_no_hidden_page(change_gpu):
    change_gpu(processors=2)
    call = Case((1,), (640,), 1, layout_kv="PA_BBND", page_size=128).call()
    call["attn_mask"] = torch.tensor([0, 1, 0, 1, 0]).bool().repeat_interleave(128)[None]
    call["attn_mask"][0, 7] = True
    expected = check_attention(call)
    call["v"][call["block_table"][0, 1::2].long()] = math.nan  # a probability of 0 would not hide it
    assert_identical(attend(call), expected)


def test_kv_splits_share_a_querys_list(triton_backend):
    check_attention(Case((1,), (90,), 1, layout_kv="PA_BBND").call(), key_indices=torch.randint(90, (1, 1, 1, 600)))


def test_dk_and_dv_are_summed_over_head_blocks_list_blocks_and_chunks(small_blocks):
    small_blocks(workspace=2 * 32 * 32)  # two queries at a time
    call = Case((3,), (9,), 1, 20, 16).call()
    check_gradients(call | {"key_indices": torch.randint(9, (1, 3, 1, 20))})


def test_keys_that_no_list_names_are_not_read(triton_backend):
    call = Case((2,), (9,), 1).call() | {"key_indices": torch.tensor([[4, 1, -1, 0], [1, 8, 8, 2]]).view(1, 2, 1, 4)}
    expected = attend(call), gradients(ours, call)
    call["k"][0, [0, 3, 5]] = call["v"][0, [0, 3, 5]] = math.nan
    assert_identical((attend(call), gradients(ours, call)), expected)


@pytest.mark.parametrize(("heads", "channels"), [(3, 48), (20, 16)])
def test_the_indexer_goes_by_chunks_of_queries_and_blocks_of_heads(small_blocks, heads, channels):
    """Small integers make every score exact, with many ties."""
    small_blocks(processors=2, workspace=2 * 2 * 24)
    queries = 5 if heads == 3 else 3
    q, k, weights = (
        torch.randint(-2, 3, shape).float()
        for shape in ((1, queries, heads, channels), (1, 24, 1, channels), (1, queries, heads))
    )
    options = {"topk": 23, "mask_mode": "causal", "return_scores": True}
    with attnkit.backend("reference"):
        expected = attnkit.lightning_indexer(q, k, weights, **options)
    assert_identical(attnkit.lightning_indexer(q, k, weights, **options), expected)
