"""Reads the scales and offsets of a key block for `quantised_decode`, as float32 with the keys in the lanes."""

from attnkit.backends.cpu.attention import operands
from attnkit.backends.cpu.attention.records import AttentionArgs, AttentionWorkspace, QuantisationRecord
from attnkit.backends.cpu.isa.micro_quantised import BLOCK_KEYS
from attnkit.backends.cpu.planner.records import RowBlock
from attnkit.backends.cpu.simd.convert import power_of_two
from attnkit.backends.cpu.simd.lanes import first_lane
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, read, splat
from attnkit.problem.view import Element, Varies
from attnkit.runtime.instructions import floats_at, pointer
from attnkit.runtime.language import constant, instruction, step
from attnkit.runtime.record import Floats
from attnkit.runtime.strided import Strided, row_address
from attnkit.runtime.values import F32, I8, I32, counting, each_case

_BYTE = constant(Element.UINT8)
_USUAL_GROUPS = (2, 3, 4, 8)
"""How many groups a head has if its exponents are to be read a vector at a time."""


@step
def read_scales(
    args: AttentionArgs,
    scales: QuantisationRecord,
    block: RowBlock,
    head: int,
    start: int,
    end: int,
    group_unit: float,
    work: AttentionWorkspace,
) -> None:
    """Read a head's scales and offsets into `work.scales` and `work.offsets`, as [group][key] and padded with zeros.

    Those that vary by channel are applied to the queries and to `acc`, so they count as 1 here.
    """
    if scales.varies == Varies.BY_GROUP:
        address = row_address(scales.scale, block.sequence, block.head + head, start)
        _read_exponents(scales.scale, address, end - start, group_unit, work.scales)
    elif scales.varies == Varies.BY_TOKEN:
        _read_tokens(args, scales.scale, block, head, start, end, work.scales)
        if scales.offset.address:
            _read_tokens(args, scales.offset, block, head, start, end, work.offsets)
    else:
        for key in range(0, BLOCK_KEYS, LANES):
            store(work.scales + key, splat(1.0))
            store(work.offsets + key, splat(1.0))


@step
def _read_tokens(
    args: AttentionArgs, view: Strided, block: RowBlock, head: int, start: int, end: int, target: Floats
) -> None:
    key, stride = start, view.token_stride
    while key < end:
        address, count = operands.stretch(args, view, block, key, end)
        address += head * view.head_stride
        whole = count & -LANES if stride == view.item_size else 0
        for token in range(0, whole, LANES):
            store(target + (key - start + token), load(floats_at(address) + token))
        for token in range(whole, count):
            target[key - start + token] = floats_at(address + token * stride)[0]
        key += count
    for key in range(end - start, BLOCK_KEYS):
        target[key] = 0.0


@step
def _read_exponents(view: Strided, address: int, count: int, unit: float, target: Floats) -> None:
    groups, stride = view.channels, view.token_stride
    if count == BLOCK_KEYS and stride == groups and view.channel_stride == 1 and groups in _USUAL_GROUPS:
        _unzip_exponents(address, groups, unit, target)
        return
    for group in range(groups):
        powers, source = target + group * BLOCK_KEYS, pointer(address + group * view.channel_stride, _BYTE)
        for key in range(BLOCK_KEYS):
            powers[key] = first_lane(power_of_two(source[key * stride] if key < count else 0)) * unit


@instruction
def _unzip_exponents(address: int, groups: int, unit: float, target: Floats) -> None:
    for size in each_case(groups, _USUAL_GROUPS):
        for key in (index * LANES for index in counting(BLOCK_KEYS // LANES)):
            tokens = read(pointer(address + key * size, Element.UINT8), I8, size * LANES)
            for group in range(size):
                exponents = tokens.shuffled(range(group, size * LANES, size)).converted("zext", I32)
                store(target + (key + group * BLOCK_KEYS), (exponents << 23).bits_as(F32) * unit)
