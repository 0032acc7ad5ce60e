"""The guide's tables are true, and its example runs under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import attnkit
from attnkit.distributed import Sharding, head_parallel_attention, ring_attention
from attnkit.distributed._arguments import DECODE, HEAD_PARALLEL, RING
from benchmarks import traffic_model

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/distributed.md").read_text("utf-8")


def test_the_table_of_options():
    rows = re.findall(r"^\| (`.*`) \| (yes|no) \| (yes|no) \| (yes|no) \|$", GUIDE, re.MULTILINE)
    listed = {
        name.strip("`"): [cell == "yes" for cell in cells] for names, *cells in rows for name in names.split(", ")
    }
    options = attnkit.flash_attn.__kwdefaults__
    assert listed == {name: [name in taken for taken in (RING, HEAD_PARALLEL, DECODE)] for name in options}


def bytes_sent(layer):
    sharding, heads = Sharding(layer.tokens), (layer.q_heads, layer.kv_heads, layer.kv_heads)
    shards = [torch.ones(1, len(sharding.positions), count, layer.head_size).bfloat16() for count in heads]
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as shifts:
        ring_attention(*shards, sharding, mask_mode="causal")
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges:
        head_parallel_attention(*shards, sharding, mask_mode="causal")
    ring = sum(move.tensor.nbytes for call in shifts.mock_calls for move in call.args[0] if move.op is dist.isend)
    messages = [call.args[1] for call in exchanges.mock_calls if call.args[1].is_floating_point()]
    return ring, sum(message.nbytes for message in messages) * (1 - 1 / dist.get_world_size())


def test_the_model_counts_the_bytes_that_are_sent(worlds):
    assert traffic_model.table() in GUIDE
    layer = traffic_model.Layer(tokens=64, q_heads=8, kv_heads=2, head_size=32)
    assert worlds[4].run(bytes_sent, layer) == [(layer.ring_bytes(4), layer.head_parallel_bytes(4))] * 4


def test_the_example_under_torchrun():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command, environment = (
        [*launch, "--nproc-per-node=2", ROOT / "examples/long_context.py"],
        {"GLOO_SOCKET_IFNAME": "lo"},
    )
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            output, _ = torchrun.communicate(timeout=180)
        finally:
            torchrun.terminate()  # unlike a kill, this lets it stop its ranks
    assert torchrun.returncode == 0
    assert output.count("of one process") == 3
