"""Which tokens a rank gets, and what it holds and sends during a ring."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from attnkit.distributed import Sharding, _collectives, _ring, ring_attention
from tests.support.accuracy import assert_identical


def dealt(whole, **arguments):
    sharding = Sharding(**arguments)
    shard = sharding.shard(whole, -1)
    return shard, sharding.positions, sharding.gather(shard, -1)


def test_a_rank_gets_a_chunk_from_either_end(worlds):
    shards = [shard.tolist() for shard, *_ in worlds[3].run(dealt, torch.arange(13), length=13)]
    assert shards == [[0, 1, 10, 11, 12], [2, 3, 8, 9], [4, 5, 6, 7]]
    shards = [shard.tolist() for shard, *_ in worlds[3].run(dealt, torch.arange(7), length=7, balanced=False)]
    assert shards == [[0, 1], [2, 3], [4, 5, 6]]


@pytest.mark.parametrize("lengths", [(1001,), (700, 0, 333, 90), (1,) * 120, (3,) * 120], ids=lambda x: str(x[:4]))
def test_tokens_and_causal_work_are_even_and_positions_restart(world, lengths):
    whole = torch.cat([torch.arange(length) for length in lengths])
    work = []
    for shard, positions, gathered in world.run(dealt, whole, cu_seqlens=torch.tensor([0, *lengths]).cumsum(0)):
        assert_identical((positions, gathered), (shard, whole))
        assert abs(len(shard) - len(whole) / world.size) <= 3
        work.append(int((positions + 1).sum()))
    assert max(work) < 1.02 * min(work)


def events_of_a_ring(**options):
    events = []

    def noting(owner, name, event):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (events.append(event), real(*a, **k))[1])

    x = torch.randn(1, 16, 2, 32)
    with noting(dist, "batch_isend_irecv", "send"), noting(_collectives.Shift, "wait", "wait"):  # noqa: SIM117
        with noting(_ring, "flash_attn", "attend"):
            ring_attention(x, x, x, Sharding(16 * dist.get_world_size()), **options)
    return events


def test_a_block_travels_while_the_one_before_is_used(world):
    for events in world.run(events_of_a_ring, mask_mode="causal"):
        assert events == ["send", "attend", "wait"] * (world.size - 1) + ["attend"]


@pytest.mark.parametrize(("reach", "sends"), [(0, 0), (8, 2), (9, 3)])
def test_a_window_skips_the_blocks_beyond_it(worlds, reach, sends):
    for events in worlds[4].run(events_of_a_ring, mask_mode="band", win_left=reach, win_right=0):
        assert events.count("send") == sends


def blocks_held_at_the_peak():
    """The values are so narrow that only the keys weigh, and so large that the allocator gives them back at once."""

    def kibibytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    sharding, k = Sharding(8 * dist.get_world_size()), torch.ones(1100, 8, 1, 1024)
    ring_attention(k[:1], k[:1], k[:1, ..., :1], sharding)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kibibytes("VmRSS")
    ring_attention(k, k, k[..., :1], sharding)
    return (kibibytes("VmHWM") - before) * 1024 / k.nbytes


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's count of resident memory")
def test_a_rank_holds_one_block_and_one_in_flight(worlds):
    assert all(1.5 < blocks < 2.5 for blocks in worlds[4].run(blocks_held_at_the_peak))
