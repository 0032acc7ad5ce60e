"""What a `BlockMap` leaves of a row block: the run of keys outside which it sees nothing, and its share of that run."""

from attnkit.backends.cpu.planner.records import FULL_DENSITY, PlannerArgs, RowBlock
from attnkit.backends.cpu.planner.sequences import row_in, sequence_of, unpack_row
from attnkit.problem.attention import MAX_LENGTH, RowOrder, Tile
from attnkit.problem.view import Element
from attnkit.runtime.instructions import ceil_div, invoke, pointer
from attnkit.runtime.language import constant, step
from attnkit.runtime.strided import row_address

_BYTE = constant(Element.UINT8)
_GRAIN = 128  # a block's first key moves by whole key blocks, so that the others hold the keys that they did


@step
def make_block_map(plan: PlannerArgs) -> None:
    """Scan the dense masks, if the map is to come from them. The lengths must have passed their checks."""
    if plan.block_map.summarise:
        invoke(plan.block_map.summarise, plan.block_map.summary)


@step
def survey_block(plan: PlannerArgs, block: RowBlock) -> None:
    """Set the block's `density`, and narrow its keys. Its rows are rounded out to a rectangle of heads by positions."""
    tiles, height, width = plan.block_map.tiles, plan.block_map.queries, plan.block_map.keys
    sequence = sequence_of(plan, block.sequence, block.head)
    low, first_member = unpack_row(plan, sequence, block.row_start)
    high, last_member = unpack_row(plan, sequence, block.row_stop - 1)
    if plan.row_order == RowOrder.POSITION_MAJOR and low < high:
        first_member, last_member = 0, plan.group - 1
    elif plan.row_order == RowOrder.HEAD_MAJOR and first_member < last_member:
        low, high = 0, sequence.queries.length - 1
    first_head = block.head * plan.group + first_member
    heads = (block.heads - 1) * plan.group + last_member + 1 - first_member if tiles.head_stride else 1
    top = row_in(tiles, sequence, low) // height
    rows = row_in(tiles, sequence, high) // height + 1 - top if tiles.token_stride else 1

    first, end, seen = MAX_LENGTH, 0, 0
    first_tile, end_tile = block.key_start // width, ceil_div(block.key_stop, width)
    for head in range(first_head, first_head + heads):
        for row in range(top, top + rows):
            kinds = pointer(row_address(tiles, sequence.index, head, row), _BYTE)
            for tile in range(first_tile, end_tile):
                if kinds[tile] != Tile.HIDDEN:
                    first, end, seen = min(first, tile), max(end, tile + 1), seen + 1
    if not (plan.batch_invariant or plan.keys_in_order):
        skipped = max(first * width - block.key_start, 0) // _GRAIN * _GRAIN if seen else 0
        block.key_start += skipped
        block.key_stop = max(min(block.key_stop, end * width), block.key_start)
    keys = max(block.key_stop - block.key_start, 1)
    block.density = min(FULL_DENSITY * (seen * width // (heads * rows)) // keys, FULL_DENSITY)
