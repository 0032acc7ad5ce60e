import pytest

import attnkit
from attnkit.backends.cpu.attention.records import AttentionArgs
from attnkit.backends.cpu.planner.records import RowBlock
from attnkit.runtime import threads
from tests.support.process import stop_replays


@pytest.fixture(params=[False, True], ids=["few rows", "many rows"])
def many_rows(request):
    """Takes `batch_of` to each kernel."""
    return request.param


@pytest.fixture
def planned_pairs(monkeypatch):
    """Gives the rows and the keys of each KV head of each block that the CPU backend runs for a call."""
    blocks, launch = [], threads.launch
    stop_replays(monkeypatch)

    def recording(kernel, address, count):
        planned = AttentionArgs.from_address(address).plan
        for block in (RowBlock * planned.block_count).from_address(planned.blocks):
            blocks.extend([(block.row_stop - block.row_start, block.key_stop - block.key_start)] * block.heads)
        launch(kernel, address, count)

    def plan(call):
        monkeypatch.setattr(threads, "launch", recording)
        with attnkit.backend("cpu"):
            attnkit.unpad_flash_attention(**call)
        return blocks

    return plan
