"""The GEMM's arguments, and the memory that each thread has for it."""

from typing import Annotated

from attnkit.backends.cpu.prefetch import Prefetcher
from attnkit.runtime.instructions import address_of
from attnkit.runtime.language import step
from attnkit.runtime.record import Ints, Record
from attnkit.runtime.strided import Strided


class GemmArgs(Record):
    """One matrix of weights, how it is tiled, and where its packed activations are."""

    w: Strided
    """As it lies: its token axis is the depth if it is `transposed`. Its stage packs its rows."""
    transposed: int
    """The depth if so, and otherwise 0."""
    scales: Strided
    group_bits: int
    """For int4: the groups' scales, and the base-2 logarithm of the channels in a group."""
    rows: int
    padded_channels: int
    padded_bytes: int
    """The length of a row, as the microkernel reads it."""
    block_rows: int
    """A segment of so many rows stays in the second-level cache while every micro-tile of tokens goes by."""
    tile_tokens: int
    tile_rows: int
    unroll: int
    """The channels that one iteration of the microkernel takes. For `gemm_nn`, those that one call takes."""
    segment: int
    """The depth is taken in segments of at most so many iterations, so that what is reused stays in the caches."""
    streamed: int
    """Whether each weight is used once, so that nothing is queued, and a block may have any size."""
    splits: int
    """If above 1, `gemm` multiplies only one of so many parts of the depth, which the workspace names."""
    a: int
    a_stride: int
    a_item_size: int
    a_format: int
    """The element of the weights that `pack_activations` is told of."""
    pack: int
    """The address of a stage that packs a token in some other way, or 0."""
    sums_weights: int
    """1 if a token of ones follows the others."""
    room: int
    """The bytes that must follow a `GemmWorkspace`."""
    driver: int
    microkernel: int
    """The addresses of the loops around the microkernel, and of the microkernel if it is compiled apart."""


class GemmWorkspace(Record):
    """One thread's memory. Room for a copied block of weights follows it."""

    ahead: Prefetcher
    split: Annotated[Ints, 8]
    """It is the first of these, which fill a cache line."""


@step
def room_of(work: GemmWorkspace) -> int:
    return address_of(work) + GemmWorkspace.size


@step
def activations_of(args: GemmArgs, token: int) -> int:
    return args.a + token * args.a_stride
