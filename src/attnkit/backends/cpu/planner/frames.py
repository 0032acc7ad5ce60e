"""Blocks for `Frames`. A block's rows all see the same part of each frame, so its keys are counted without the rest.

The engines then see one unbroken run of keys, and mask nothing.
"""

from attnkit.backends.cpu.planner.blocks import add_wide_blocks, has_blocks
from attnkit.backends.cpu.planner.records import Block, Frames, Job
from attnkit.runtime.language import step


@step
def cut_frames(job: Job) -> None:
    frames = job.frames
    for index in range(job.batch):
        sequence = job.sequences[index]
        for head in range(job.kv_heads if has_blocks(job, sequence) else 0):
            start = 0
            while start < sequence.queries.length:
                stop, first_block = _end_of_run(frames, start, sequence.queries.length), job.block_count
                add_wide_blocks(job, index, head, start * job.group, stop * job.group)
                first, unseen = _view_of_frames(frames, start)
                for at in range(first_block, job.block_count):
                    block = job.blocks[at]
                    block.first_in_frame, block.unseen_in_frame = first, unseen
                    block.key_start, block.key_stop = 0, sequence.keys.length - frames.key_frames * unseen
                start = stop


@step
def token_of(frames: Frames, block: Block, key: int, stop: int) -> tuple[int, int]:
    """Which token a key of the block is, and how many keys before `stop` follow it without a gap."""
    seen = frames.length - block.unseen_in_frame
    if not block.unseen_in_frame or key >= frames.key_frames * seen:
        return key + frames.key_frames * block.unseen_in_frame, stop - key
    return key // seen * frames.length + block.first_in_frame + key % seen, min(stop - key, seen - key % seen)


@step
def _view_of_frames(frames: Frames, position: int) -> tuple[int, int]:
    """The first key that a query sees in each frame, and how many it does not see."""
    if position >= frames.query_frames * frames.length:
        return 0, 0
    tile = position % frames.length // frames.tile
    first = max(tile - frames.before, 0) * frames.tile
    end = min((tile + frames.after + 1) * frames.tile, frames.length)
    return first, frames.length - max(end - first, 0)


@step
def _end_of_run(frames: Frames, start: int, length: int) -> int:
    """The first position after `start` that sees other keys."""
    (first, unseen), position = _view_of_frames(frames, start), start
    while position < frames.query_frames * frames.length:
        position += min(frames.tile, frames.length - position % frames.length)
        next_first, next_unseen = _view_of_frames(frames, position)
        if next_first != first or next_unseen != unseen:
            return position
    return length
