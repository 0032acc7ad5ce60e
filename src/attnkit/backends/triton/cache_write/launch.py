"""From a `CacheWriteProblem` to a launch."""

import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.cache_write.kernel import Transfer, cache_write_kernel
from attnkit.backends.triton.cache_write.places import Positions, Slots
from attnkit.backends.triton.codes import coded
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import Launch, ceil_div, power_of_two
from attnkit.backends.triton.scales import scales_of
from attnkit.backends.triton.strided import strided
from attnkit.problem import cache_write as writes
from attnkit.problem.view import Operands

_ELEMENTS_PER_TOKEN = 512


def cache_write(problem: writes.CacheWriteProblem, gpu: Gpu) -> Run:
    tokens, tile_tokens = problem.slots.shape.token, gpu.tiles.elements // _ELEMENTS_PER_TOKEN
    page_size = tl.constexpr(problem.transfers[0].cache.shape.token)
    slots = Slots(strided(problem.slots), tokens, problem.capacity, page_size, _positions(problem))
    transfers = tuple(_transfer(transfer, gpu) for transfer in problem.transfers)
    programs = ceil_div(tokens, tile_tokens) if problem.capacity else 0
    launch = Launch(gpu, cache_write_kernel, (programs,), transfers, slots, tile_tokens, warps=4)

    def checked(operands: Operands) -> None:
        writes.check_given_scales(problem, operands)
        writes.checked_places(problem, operands)
        launch(operands)

    return checked if gpu.is_host else launch


def _positions(problem: writes.CacheWriteProblem) -> Positions | None:
    if not (limits := problem.position_limits):
        return None
    _, sequences, lengths = zip(*limits, strict=True)
    return Positions(strided(problem.positions), min(sequences), min(lengths))


def _transfer(transfer: writes.Transfer, gpu: Gpu) -> Transfer:
    tokens, cache, scales, computes_scales = transfer
    heads, channels = cache.shape.head, power_of_two(cache.channels)
    computes = scales is not None and computes_scales
    shared = computes and scales is not None and scales.scale.shape.head < heads
    tile_heads = min(power_of_two(heads), max(_ELEMENTS_PER_TOKEN // channels, 1))
    constants = computes, shared, writes.LARGEST_QUANTISED.get(cache.element), heads, tile_heads, channels
    return Transfer(strided(tokens), coded(cache, gpu), scales_of(scales), *map(tl.constexpr, constants))
