"""RMSNorm and LayerNorm, forward and backward. RMSNorm leaves out mean(s) and mean(g).

    s = x + zoom * residual + input_bias               g       = dy * weight
    n = (s - mean(s)) * rstd                           ds      = (g - mean(g) - n * mean(g * n)) * rstd
    y = n * weight + bias, perhaps quantised           dweight = dy * n, summed over the rows

A program owns some rows, and passes over them a tile at a time. Rows that fit one tile are read once and held in
registers, and the loops vanish. Longer ones are read again by every pass. Nothing is written before the last pass, so
a result may take the place of an input. A tile is (rows, channels), and either may span several axes of a tensor.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.gpu import Gpu, Launch, Placeholder, ceil_div, power_of_two
from attnkit.backends.triton.numerics import INFINITY, divide, larger, largest, nearest
from attnkit.backends.triton.strided import alignment, int64, times
from attnkit.problem.norm import Grid, NormGradientProblem, NormProblem, check_contents, grids_of, reads_contents
from attnkit.problem.view import Operands

# The widest row that each kernel holds in registers, and the tile for longer ones.
_HELD_FORWARD, _HELD_BACKWARD, _LONG_ROW_TILE = 16384, 8192, 4096
_ELEMENTS_PER_WARP = 512
_MOST_WARPS = 16
_WARPS_PER_PROCESSOR = 48  # whole waves, whether 16 or 24 are resident


class ShapeParams(NamedTuple):
    row_count: int
    rows: tuple[int, ...]
    """The size of each axis, innermost first."""
    channels: tuple[tl.constexpr, ...]
    width: tl.constexpr
    tile_rows: tl.constexpr
    tile_channels: tl.constexpr


class NormTensor(NamedTuple):
    pointer: Any
    rows: tuple[int, ...] | None
    """A stride for each axis, or None if the tensor is the same in every row."""
    channels: tuple[int, ...] | None
    alignment: tl.constexpr


class GatherParams(NamedTuple):
    indices: NormTensor
    rows: int
    stride: int


class PrologueParams(NamedTuple):
    x: NormTensor
    residual: NormTensor | None
    zoom: float
    input_bias: NormTensor | None
    gather: GatherParams | None
    sum: NormTensor | None


class StatisticParams(NamedTuple):
    centred: tl.constexpr
    eps: float
    mean: NormTensor | None
    variance: NormTensor | None
    rstd: NormTensor | None


class WeightParams(NamedTuple):
    grid: NormTensor
    plus_one: tl.constexpr


class NormTile(NamedTuple):
    row: tl.tensor
    channel: tl.tensor
    is_row: tl.tensor
    is_channel: tl.tensor


# The forward pass.


class NormParams(NamedTuple):
    shape: ShapeParams
    prologue: PrologueParams
    statistic: StatisticParams
    weight: WeightParams | None
    bias: NormTensor | None
    normed: NormTensor | None
    quantised: NormTensor | None
    scale: NormTensor | None
    offset: NormTensor | None
    scaling: tl.constexpr
    """The name of the `Scaling`, or "NONE" if no result is quantised."""
    round_first: tl.constexpr
    normalises: tl.constexpr
    """If this is false, only the prologue and the epilogue are wanted."""


class _RowMoments(NamedTuple):
    mean: tl.tensor
    mean_error: tl.tensor
    """What float32 could not hold of the mean, which matters if that is far above the deviation."""
    variance: tl.tensor
    rstd: tl.tensor


@triton.jit
def norm_kernel(args: NormParams) -> None:
    first = _tile_at(args.shape, tl.program_id(0), 0)
    held = _prologue_sum(args.prologue, args.shape, first)
    moments = _moments(args, held)
    low, high = _extremes(args, held, moments)
    for start in range(0, args.shape.width, args.shape.tile_channels):
        tile, s = _sum_at(args, held, start)
        y = _normed(args, tile, s, moments)
        _store(args.prologue.sum, args.shape, tile, s)
        _store(args.normed, args.shape, tile, y)
        if args.quantised is not None:
            _quantise(args, tile, y, low, high)
    _store(args.statistic.mean, args.shape, first, moments.mean + moments.mean_error)
    _store(args.statistic.variance, args.shape, first, moments.variance)
    _store(args.statistic.rstd, args.shape, first, moments.rstd)


@triton.jit
def _sum_at(args: NormParams, held: tl.tensor, start: tl.tensor) -> tl.tuple:
    """Return the tile from channel `start`, and s in it: `held` if that is the whole row, else loaded again."""
    tile = _tile_at(args.shape, tl.program_id(0), start)
    one_tile: tl.constexpr = args.shape.width <= args.shape.tile_channels
    return tile, held if one_tile else _prologue_sum(args.prologue, args.shape, tile)


@triton.jit
def _moments(args: NormParams, held: tl.tensor) -> _RowMoments:
    mean = tl.zeros((args.shape.tile_rows, 1), tl.float32)
    deviations, squares = mean, mean
    if args.statistic.centred:
        for start in range(0, args.shape.width, args.shape.tile_channels):
            tile, s = _sum_at(args, held, start)
            mean += _sum_channels(s, tile)
        mean = divide(mean, args.shape.width)
    for start in range(0, args.shape.width, args.shape.tile_channels):
        tile, s = _sum_at(args, held, start)
        if args.statistic.centred:
            s -= mean
            deviations += _sum_channels(s, tile)
        squares += _sum_channels(s * s, tile)
    error, variance = deviations / args.shape.width, divide(squares, args.shape.width)
    if args.statistic.centred:
        variance = larger(variance - error * error, 0.0)
    return _RowMoments(mean, error, variance, divide(1.0, tl.sqrt_rn(variance + args.statistic.eps)))


@triton.jit
def _normed(args: NormParams, tile: NormTile, s: tl.tensor, moments: _RowMoments) -> tl.tensor:
    n = s - moments.mean - moments.mean_error if args.statistic.centred else s
    if args.normalises:
        n *= moments.rstd
    if args.round_first:
        n = n.to(args.prologue.x.pointer.dtype.element_ty).to(tl.float32)
    y = _weighted(n, args.weight, args.shape, tile)
    if args.bias is not None:
        y += _load(args.bias, args.shape, tile)
    return y


@triton.jit
def _extremes(args: NormParams, held: tl.tensor, moments: _RowMoments) -> tl.tuple:
    """Return the least and the largest y, as far as a dynamic scale needs them. A symmetric one gets max |y|."""
    high = tl.full((args.shape.tile_rows, 1), -INFINITY, tl.float32)
    negated_low = high
    if args.scaling == "SYMMETRIC" or args.scaling == "ASYMMETRIC":
        for start in range(0, args.shape.width, args.shape.tile_channels):
            tile, s = _sum_at(args, held, start)
            y = _normed(args, tile, s, moments)
            if args.scaling == "ASYMMETRIC":
                negated_low = larger(negated_low, largest(tl.where(tile.is_channel, -y, -INFINITY), 1))
            else:
                y = tl.abs(y)
            high = larger(high, largest(tl.where(tile.is_channel, y, -INFINITY), 1))
    return -negated_low, high


@triton.jit
def _quantise(args: NormParams, tile: NormTile, y: tl.tensor, low: tl.tensor, high: tl.tensor) -> None:
    offset = 0.0
    if args.scaling == "STATIC":
        scale = _load(args.scale, args.shape, tile)
        if args.offset is not None:
            offset = _load(args.offset, args.shape, tile)
    else:
        scale = divide(larger(high, -low), 127.0) if args.offset is None else divide(high - low, 255.0)
        scale = tl.where(scale == 0, 1.0, scale)
        _store(args.scale, args.shape, tile, scale)
        if args.offset is not None:
            offset = divide(-(high + low), 2 * scale)
            _store(args.offset, args.shape, tile, offset)
    steps = divide(y, scale) + offset
    if args.scaling == "ASYMMETRIC":  # the least number is on a tie, which float32 would miss on either side
        steps = tl.where((y == low) & (high - low > scale), -127.5, steps)
    _store(args.quantised, args.shape, tile, nearest(steps, -128.0, 127.0))


def norm(problem: NormProblem, gpu: Gpu) -> Run:
    launch = norm_launch(problem, gpu)

    def checked(operands: Operands) -> None:
        check_contents(problem, operands)
        launch(operands)

    return checked if gpu.is_host and reads_contents(problem) else launch


def norm_launch(problem: NormProblem, gpu: Gpu, normalises: bool = True) -> Launch:
    axes, epilogue, result = _JoinedAxes(problem), problem.epilogue, problem.epilogue.quantised
    shape, blocks, warps = _tiling(problem, axes, _HELD_FORWARD, gpu)
    quantised = (result.values, result.scale, result.offset) if result else (None, None, None)
    tensors = map(axes.tensor, (epilogue.bias, epilogue.normed, *quantised))
    constants = map(tl.constexpr, (result.scaling.name if result else "NONE", epilogue.round_first, normalises))
    args = NormParams(shape, *_shared_params(problem, axes), *tensors, *constants)
    return Launch(gpu, norm_kernel, (blocks,), args, warps=warps)


# The backward pass.


class NormBackwardParams(NamedTuple):
    shape: ShapeParams
    prologue: PrologueParams
    statistic: StatisticParams
    weight: WeightParams | None
    dy: NormTensor
    ds: NormTensor
    dweights: Any
    """A (programs, width) tensor for each program's sum of dweight. It starts as zeros if a row takes several tiles."""


class _GradientTerms(NamedTuple):
    n: tl.tensor
    dy: tl.tensor
    g: tl.tensor


@triton.jit
def norm_backward_kernel(args: NormBackwardParams) -> None:
    """Take blocks of rows in turn with the other programs, and sum dweight over those that are this program's."""
    one_tile: tl.constexpr = args.shape.width <= args.shape.tile_channels
    dweight = args.dweights + int64(tl.program_id(0)) * args.shape.width
    kept = tl.zeros((args.shape.tile_rows, args.shape.tile_channels), tl.float32)
    blocks = tl.cdiv(args.shape.row_count, args.shape.tile_rows)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        first = _tile_at(args.shape, block, 0)
        held, rstd = _terms(args, first), _load(args.statistic.rstd, args.shape, first)

        sum_gn, sum_g = _sum_channels(held.g * held.n, first), _sum_channels(held.g, first)
        for start in range(args.shape.tile_channels, args.shape.width, args.shape.tile_channels):
            tile = _tile_at(args.shape, block, start)
            terms = _terms(args, tile)
            sum_gn += _sum_channels(terms.g * terms.n, tile)
            sum_g += _sum_channels(terms.g, tile)

        for start in range(0, args.shape.width, args.shape.tile_channels):
            tile = _tile_at(args.shape, block, start)
            terms = held if one_tile else _terms(args, tile)
            g = terms.g - sum_g / args.shape.width if args.statistic.centred else terms.g
            _store(args.ds, args.shape, tile, (g - terms.n * (sum_gn / args.shape.width)) * rstd)
            products = tl.where(tile.is_row, terms.dy * terms.n, 0.0)
            if one_tile:
                kept += products
            else:  # no other program adds here, so the order is fixed
                products = tl.sum(products, 0, keep_dims=True)
                tl.atomic_add(dweight + tile.channel[None, :], products, tile.is_channel, sem="relaxed")
    if one_tile:
        channel = tl.arange(0, args.shape.tile_channels)
        tl.store(dweight + channel, tl.sum(kept, 0), channel < args.shape.width)


@triton.jit
def _terms(args: NormBackwardParams, tile: NormTile) -> _GradientTerms:
    s = _prologue_sum(args.prologue, args.shape, tile)
    if args.statistic.mean is not None:
        s -= _load(args.statistic.mean, args.shape, tile)
    dy = tl.broadcast_to(_load(args.dy, args.shape, tile), s.shape)
    n = s * _load(args.statistic.rstd, args.shape, tile)
    return _GradientTerms(n, dy, _weighted(dy, args.weight, args.shape, tile))


def norm_gradient(problem: NormGradientProblem, gpu: Gpu) -> Run:
    axes, width = _JoinedAxes(problem), problem.shape.width
    shape, blocks, warps = _tiling(problem, axes, _HELD_BACKWARD, gpu)
    programs = min(blocks, gpu.processors * _WARPS_PER_PROCESSOR // warps)
    grids = axes.tensor(problem.grad_out), axes.tensor(problem.grad_sum)
    args = NormBackwardParams(shape, *_shared_params(problem, axes), *grids, Placeholder("dweights"))
    launch = Launch(gpu, norm_backward_kernel, (programs,), args, warps=warps)
    allocate = torch.empty if width <= _HELD_BACKWARD else torch.zeros

    def run(operands: Operands) -> None:
        dweights = allocate(programs, width, dtype=torch.float32, device=gpu.device)
        launch({**operands, "dweights": dweights})
        torch.sum(dweights, 0, out=operands[problem.grad_weight.name].view(-1))
        if problem.grad_bias:
            dy, row_axes = operands[problem.grad_out.name][None], tuple(range(1 + len(problem.shape.rows)))
            torch.sum(dy, row_axes, dtype=torch.float32, out=operands[problem.grad_bias.name])

    return run


# What both passes share: their parameters, and the loads and stores of a tile.


class _JoinedAxes:
    """A problem's axes, with neighbours joined wherever all its tensors allow: each one left costs a division."""

    def __init__(self, problem: NormProblem | NormGradientProblem) -> None:
        self._shape, self._grids = problem.shape, list(grids_of(problem))
        self._rows = self._joined(problem.shape.rows, 0)
        self._channels = self._joined(problem.shape.channels, len(problem.shape.rows))

    def _joined(self, sizes: tuple[int, ...], first: int) -> dict[int, int]:
        """Return the sizes of the joined axes, by the innermost axis of each."""
        joined: dict[int, int] = {}
        for axis, size in reversed(list(enumerate(sizes, first))):
            inner = min(joined, default=None)
            if inner is not None and all(g.strides[axis] == g.strides[inner] * joined[inner] for g in self._grids):
                joined[inner] *= size
            elif size != 1:
                joined[axis] = size
        return joined

    def shape(self, tile_rows: int, tile_channels: int) -> ShapeParams:
        rows, channels = (tuple(axes.values()) or (1,) for axes in (self._rows, self._channels))
        constants = map(tl.constexpr, (self._shape.width, tile_rows, tile_channels))
        return ShapeParams(math.prod(rows), rows, tuple(map(tl.constexpr, channels)), *constants)

    def tensor(self, grid: Grid | None) -> Any:
        if grid is None:
            return None
        rows, channels = (tuple(grid.strides[axis] for axis in axes) for axes in (self._rows, self._channels))
        return NormTensor(
            Placeholder(grid.name), rows if any(rows) else None, channels if any(channels) else None, alignment(rows)
        )


def _tiling(
    problem: NormProblem | NormGradientProblem, axes: _JoinedAxes, held: int, gpu: Gpu
) -> tuple[ShapeParams, int, int]:
    """Return the shape, the blocks of rows and the warps. The number of rows changes no tile, and so no bit."""
    channels = power_of_two(problem.shape.width) if problem.shape.width <= held else _LONG_ROW_TILE
    rows = max(gpu.tiles.elements // channels, 1)
    warps = min(rows * channels // _ELEMENTS_PER_WARP, _MOST_WARPS)
    return axes.shape(rows, channels), ceil_div(problem.shape.row_count, rows), warps


def _shared_params(
    problem: NormProblem | NormGradientProblem, axes: _JoinedAxes
) -> tuple[PrologueParams, StatisticParams, WeightParams | None]:
    prologue, statistic, epilogue = problem.prologue, problem.statistic, problem.epilogue
    table = prologue.gather
    gather = GatherParams(axes.tensor(table.indices), table.rows, table.stride) if table else None
    x, residual, bias, total = map(axes.tensor, (prologue.x, prologue.residual, prologue.input_bias, prologue.sum))
    moments = map(axes.tensor, (statistic.mean, statistic.variance, statistic.rstd))
    return (
        PrologueParams(x, residual, float(prologue.zoom), bias, gather, total),
        StatisticParams(tl.constexpr(statistic.centred), statistic.eps, *moments),
        WeightParams(axes.tensor(epilogue.weight), tl.constexpr(epilogue.weight_plus_one)) if epilogue.weight else None,
    )


@triton.jit
def _prologue_sum(prologue: PrologueParams, shape: ShapeParams, tile: NormTile) -> tl.tensor:
    """Return s = x + zoom * residual + input_bias."""
    s = _load(prologue.x, shape, tile)
    if prologue.gather is not None:
        s += _gathered(prologue.residual, prologue.gather, shape, tile)
    elif prologue.residual is not None:
        s += prologue.zoom * _load(prologue.residual, shape, tile)
    if prologue.input_bias is not None:
        s += _load(prologue.input_bias, shape, tile)
    return tl.broadcast_to(s, (shape.tile_rows, shape.tile_channels))


@triton.jit
def _gathered(table: NormTensor, gather: GatherParams, shape: ShapeParams, tile: NormTile) -> tl.tensor:
    """Load the residual's rows by their indices. An index outside the table reads as zeros."""
    pointers, mask = _locate(gather.indices, shape, tile)
    index = int64(tl.load(pointers, mask, -1))
    pointers, mask = _locate(table, shape, tile)
    return tl.load(pointers + index * gather.stride, mask & (index >= 0) & (index < gather.rows), 0).to(tl.float32)


@triton.jit
def _weighted(values: tl.tensor, weight: WeightParams, shape: ShapeParams, tile: NormTile) -> tl.tensor:
    if weight is not None:
        factor = _load(weight.grid, shape, tile)
        values *= factor + 1 if weight.plus_one else factor
    return values


@triton.jit
def _sum_channels(values: tl.tensor, tile: NormTile) -> tl.tensor:
    return tl.sum(tl.where(tile.is_channel, values, 0.0), 1, keep_dims=True)


@triton.jit
def _tile_at(shape: ShapeParams, block: tl.tensor, first_channel: tl.tensor) -> NormTile:
    row = int64(block) * shape.tile_rows + tl.arange(0, shape.tile_rows)
    channel = first_channel + tl.arange(0, shape.tile_channels)
    return NormTile(row, channel, row[:, None] < shape.row_count, channel[None, :] < shape.width)


@triton.jit
def _load(grid: NormTensor, shape: ShapeParams, tile: NormTile) -> tl.tensor:
    pointers, mask = _locate(grid, shape, tile)
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def _store(grid: NormTensor, shape: ShapeParams, tile: NormTile, values: tl.tensor) -> None:
    if grid is not None:
        pointers, _ = _locate(grid, shape, tile)
        pointers, values = tl.broadcast(pointers, values)
        tl.store(pointers, values, tile.is_row & tile.is_channel if values.shape[1] > 1 else tile.is_row)


@triton.jit
def _locate(grid: NormTensor, shape: ShapeParams, tile: NormTile) -> tl.tuple:
    """Return a tile's addresses and their mask. Along an axis on which the tensor is broadcast, they have size 1."""
    pointers, mask = grid.pointer + tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1)
    if grid.rows is not None:
        pointers += _offset(tile.row, shape.rows, grid.rows, grid.alignment)[:, None]
        mask &= tile.is_row
    if grid.channels is not None:
        pointers += _offset(tile.channel, shape.channels, grid.channels, 1)[None, :]
        mask &= tile.is_channel
    return pointers, mask


@triton.jit
def _offset(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, alignment: tl.constexpr) -> tl.tensor:
    offset = int64(0)
    for axis in tl.static_range(len(sizes) - 1):
        offset += times(index % sizes[axis], strides[axis], alignment)
        index //= sizes[axis]
    return offset + times(index, strides[len(sizes) - 1], alignment)
