"""Blocks for shared `Prefixes`. Each becomes a sequence whose queries are those of all who chose it.

They are attended to in a pass of their own, before the rest, so a prefix is read once.
"""

from attnkit.backends.cpu.planner.blocks import cut_sequence
from attnkit.backends.cpu.planner.records import Block, Job
from attnkit.backends.cpu.planner.sequences import entry
from attnkit.backends.cpu.planner.visibility import hull, sequence_of, visible_keys
from attnkit.runtime.language import step


@step
def cut_prefixes(job: Job) -> None:
    _gather_members(job)
    for index in range(job.batch, job.batch + job.prefixes):
        first_block = job.block_count
        if job.sequences[index].queries.length:
            cut_sequence(job, index)
        for at in range(first_block, job.block_count):
            _find_keys(job, job.blocks[at])


@step
def _gather_members(job: Job) -> None:
    """A counting sort of the sequences by their prefix."""
    prefixes, start = job.sequences + job.batch, 0
    for index in range(job.prefixes):
        prefix = prefixes[index]
        prefix.segment, prefix.keys.length = job.listed + index, entry(job.prefix_lengths, index, 0)
        prefix.keys.start = prefix.queries.length = 0
    for index in range(job.batch):
        if job.sequences[index].shared_keys:
            prefixes[entry(job.chosen_prefix, index, 0)].queries.length += 1
    for index in range(job.prefixes):
        start += prefixes[index].queries.length
        prefixes[index].queries.start = start
    for index in range(job.batch - 1, -1, -1):
        if job.sequences[index].shared_keys:
            members = prefixes[entry(job.chosen_prefix, index, 0)].queries
            members.start -= 1
            job.members[members.start] = index


@step
def _find_keys(job: Job, block: Block) -> None:
    prefix, first, end = job.sequences[block.sequence], 0, 0
    for position in range(block.row_start // job.group, (block.row_stop - 1) // job.group + 1):
        member = sequence_of(job, job.members[prefix.queries.start + position], block.head)
        seen_first, seen_end = visible_keys(job, member, 0)
        first, end = hull(first, end, seen_first, seen_end)
    block.key_start, block.key_stop = min(first, prefix.keys.length), min(end, prefix.keys.length)
