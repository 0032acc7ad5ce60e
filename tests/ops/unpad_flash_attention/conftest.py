import pytest

import attnkit
from attnkit.backends.cpu.attention.records import Call
from attnkit.backends.cpu.planner.records import Block
from attnkit.runtime import threads


@pytest.fixture(params=[False, True], ids=["few rows", "many rows"])
def many_rows(request):
    """Takes `batch_of` to each kernel."""
    return request.param


@pytest.fixture
def planned_pairs(monkeypatch):
    """Gives the rows and the keys of each KV head of each block that the CPU backend runs for a call."""
    blocks, launch = [], threads.launch

    def recording(kernel, address, count):
        job = Call.from_address(address).job
        for block in (Block * job.block_count).from_address(job.blocks):
            blocks.extend([(block.row_stop - block.row_start, block.key_stop - block.key_start)] * block.heads)
        launch(kernel, address, count)

    def plan(call):
        monkeypatch.setattr(threads, "launch", recording)
        with attnkit.backend("cpu"):
            attnkit.unpad_flash_attention(**call)
        return blocks

    return plan
