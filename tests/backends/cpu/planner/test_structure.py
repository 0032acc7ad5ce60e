"""Kernels, sections, costs, and the memory that a plan needs."""

from itertools import pairwise
from random import Random

import pytest
import torch

import attnkit
from attnkit.backends.cpu.attention.records import AttentionArgs
from attnkit.backends.cpu.planner import PlanTables, describe_sizes
from attnkit.backends.cpu.planner.records import KernelKind, PlannerArgs
from attnkit.runtime import threads as team
from tests.backends.cpu.planner.pairs import random_request
from tests.support.process import stop_replays, threads

PARTIALS_EACH = 26  # 16 whole KV splits, a short one for each of up to 8 blocks, and 2 where a block is split
LLAMA = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128}


def sections(plan):
    """The KV heads of each. A section ends where the turn goes back to an earlier worker."""
    found, before = [], plan.workers
    for piece in plan.pieces():
        if piece.worker < before:
            found.append(set())
        found[-1].add((piece.sequence, piece.kv_head))
        before = piece.worker
    return found


def test_large_prefill_goes_a_few_whole_heads_at_a_time():
    found = sections(attnkit.plan(4096, 4096, batch_size=4, **LLAMA, sparse_mode=3, workers=8))
    head_bytes = 2 * 128 * 2 * (4096 + 4 * 4096)  # K and V; q and the result of all 4 query heads
    assert max(map(len, found)) * head_bytes <= 32 << 20
    assert all(max(earlier) < min(later) for earlier, later in pairwise(found))


def test_what_is_read_once_or_fits_the_cache_is_one_section():
    assert len(sections(attnkit.plan(1, 65536, batch_size=16, **LLAMA, workers=8))) == 1
    assert len(sections(attnkit.plan(512, 512, **LLAMA, workers=2))) == 1


def test_sections_follow_the_bytes_of_each_tensor():
    def count(**changes):
        return len(sections(attnkit.plan(512, 8192, batch_size=8, **LLAMA | changes, workers=2)))

    by_width = [count(kv_dtype=dtype) for dtype in ("int4", torch.float8_e4m3fn, torch.bfloat16, "float32")]
    assert by_width == sorted(set(by_width))
    assert count(head_dim_v=16) < count() < count(q_dtype="float32")
    assert count(num_heads=128) > count()


def test_heads_of_more_than_4_gib_get_a_section_each():
    assert len(sections(attnkit.plan(8192, 2**23, num_heads=3, head_dim=128, workers=2))) == 3


def test_each_sequence_of_a_mixed_batch_gets_its_own_kernel():
    q_lens, kernels = (
        [1, 512, 1, 2, 100],
        [KernelKind.DECODE, KernelKind.PREFILL, KernelKind.DECODE, KernelKind.DECODE, KernelKind.PREFILL],
    )
    blocks, pieces, _ = attnkit.plan(q_lens, 4096, num_heads=8, num_kv_heads=4, sparse_mode=3, workers=5)._schedule
    assert {(blocks[piece.block].sequence, blocks[piece.block].kernel) for piece in pieces} == set(enumerate(kernels))


def test_cost_multiplies_rows_by_keys_and_counts_only_visible_ones():
    def load(*lengths, **options):
        return attnkit.plan(*lengths, num_heads=1, workers=1, **options).loads[0]

    assert 3 < load(256, 8192) / load(128, 4096) <= 4
    assert load(1, 4097) - load(1, 4096) == pytest.approx(load(1, 4096) - load(1, 4095))
    assert load(1, 9000, sparse_mode=4, pre_tokens=99) == load(1, 100)


def test_loads_count_the_keys_of_each_piece():
    plan = attnkit.plan(1, 100_003, num_heads=4, num_kv_heads=1, workers=7)
    for piece in plan.pieces():
        alone = attnkit.plan(1, piece.key_stop - piece.key_start, num_heads=4, num_kv_heads=1, workers=1)
        assert plan.loads[piece.worker] == alone.loads[0]


def test_tables_and_partials_keep_their_bounds():
    random = Random(0)
    for _ in range(400):
        request, workers = random_request(random), random.randint(1, 132)
        edges = [random.choice([1, 127, 128, 129, 255, 256, 257, 513]) for _ in request["q_lens"]]
        request["q_lens"] = random.choice([request["q_lens"], edges])
        request["kv_lens"] = [n * random.choice([1, 1000]) for n in request["kv_lens"]]
        plan, job = attnkit.plan(**request, workers=workers), PlannerArgs()
        describe_sizes(job, len(plan.q_lens), plan._header[0])
        blocks, pieces, _ = plan._schedule
        assert len(blocks) <= PlanTables(job, sum(plan.q_lens)).most_blocks
        assert len(pieces) < len(blocks) + workers
        assert sum(block.partials for block in blocks) <= PARTIALS_EACH * workers


@pytest.mark.parametrize(("batch_invariant", "partials_each"), [(False, PARTIALS_EACH), (True, 32)])
def test_split_scratch_does_not_grow_with_the_keys(monkeypatch, batch_invariant, partials_each):
    partials, launch = [], team.launch

    def count_and_launch(kernel, address, count):
        partials.append(AttentionArgs.from_address(address).plan.partials)
        launch(kernel, address, count)

    stop_replays(monkeypatch)
    monkeypatch.setattr(team, "launch", count_and_launch)
    with threads(3), attnkit.backend("cpu"):
        for keys in (65_536, 655_360):
            cache = torch.randn(16).expand(2, keys, 1, 16)
            attnkit.flash_attn(torch.randn(2, 1, 2, 16), cache, cache, batch_invariant=batch_invariant)
    fewer, more = sorted(partials)
    assert 0 < fewer <= more <= partials_each * (3 - batch_invariant)
