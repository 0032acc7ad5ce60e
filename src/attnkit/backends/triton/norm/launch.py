"""From norm problems to launches."""

import torch
import triton.language as tl

from attnkit.backends import Run
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import Launch, Operand, ceil_div, power_of_two
from attnkit.backends.triton.norm.backward import Gradient, gradient_kernel
from attnkit.backends.triton.norm.forward import Epilogue, Norm, Quantised, norm_kernel
from attnkit.backends.triton.norm.grids import Axes, Shape
from attnkit.backends.triton.norm.operands import Gather, Prologue, Statistic, Weight
from attnkit.problem.norm import NormGradientProblem, NormProblem, Scaling, check_contents, reads_contents
from attnkit.problem.view import Operands

# The widest row that each pass holds in registers, and the tile for longer ones.
_HELD_FORWARD, _HELD_BACKWARD, _SEGMENT = 16384, 8192, 4096
_ELEMENTS_PER_WARP = 512
_MOST_WARPS = 16
_WARPS_PER_PROCESSOR = 48  # whole waves, whether 16 or 24 are resident


def norm(problem: NormProblem, gpu: Gpu) -> Run:
    launch = norm_launch(problem, gpu)

    def checked(operands: Operands) -> None:
        check_contents(problem, operands)
        launch(operands)

    return checked if gpu.is_host and reads_contents(problem) else launch


def norm_launch(problem: NormProblem, gpu: Gpu, normalises: bool = True) -> Launch:
    axes, epilogue = Axes(problem), problem.epilogue
    shape, blocks, warps = _tiling(problem, axes, _HELD_FORWARD, gpu)
    prologue, statistic, weight = _operands(problem, axes)
    scalings = {result.scaling for result in filter(None, [epilogue.quantised])}
    quantised = tuple(
        Quantised(tl.constexpr(result.scaling.name), *map(axes.grid, (result.values, result.scale, result.offset)))
        for result in filter(None, [epilogue.quantised])
    )
    results = Epilogue(
        weight,
        axes.grid(epilogue.bias),
        tl.constexpr(epilogue.round_first),
        axes.grid(epilogue.normed),
        quantised,
        needs_high=tl.constexpr(bool(scalings - {Scaling.STATIC})),
        needs_low=tl.constexpr(Scaling.ASYMMETRIC in scalings),
    )
    record = Norm(shape, prologue, statistic, results, tl.constexpr(normalises))
    return Launch(gpu, norm_kernel, (blocks,), record, warps=warps)


def norm_gradient(problem: NormGradientProblem, gpu: Gpu) -> Run:
    axes, width = Axes(problem), problem.shape.width
    shape, blocks, warps = _tiling(problem, axes, _HELD_BACKWARD, gpu)
    programs = min(blocks, gpu.processors * _WARPS_PER_PROCESSOR // warps)
    grids = axes.grid(problem.grad_out), axes.grid(problem.grad_sum)
    gradient = Gradient(shape, *_operands(problem, axes), *grids, Operand("grad_weights"))
    launch = Launch(gpu, gradient_kernel, (programs,), gradient, warps=warps)
    allocate = torch.empty if width <= _HELD_BACKWARD else torch.zeros

    def run(operands: Operands) -> None:
        grad_weights = allocate(programs, width, dtype=torch.float32, device=gpu.device)
        launch({**operands, "grad_weights": grad_weights})
        torch.sum(grad_weights, 0, out=operands[problem.grad_weight.name].view(-1))

    return run


def _tiling(problem: NormProblem | NormGradientProblem, axes: Axes, held: int, gpu: Gpu) -> tuple[Shape, int, int]:
    """The shape, the blocks of rows, and the warps for each. No tile depends on the number of rows, nor so any bit."""
    channels = power_of_two(problem.shape.width) if problem.shape.width <= held else _SEGMENT
    rows = max(gpu.tiles.elements // channels, 1)
    warps = min(rows * channels // _ELEMENTS_PER_WARP, _MOST_WARPS)
    return axes.shape(rows, channels), ceil_div(problem.shape.row_count, rows), warps


def _operands(problem: NormProblem | NormGradientProblem, axes: Axes) -> tuple[Prologue, Statistic, Weight | None]:
    prologue, statistic, epilogue = problem.prologue, problem.statistic, problem.epilogue
    table = prologue.gather
    gather = Gather(axes.grid(table.indices), table.rows, table.stride) if table else None
    x, residual, bias, total = map(axes.grid, (prologue.x, prologue.residual, prologue.input_bias, prologue.sum))
    moments = map(axes.grid, (statistic.mean, statistic.variance, statistic.rstd))
    return (
        Prologue(x, residual, float(prologue.zoom), bias, gather, total),
        Statistic(tl.constexpr(statistic.centred), statistic.eps, *moments),
        Weight(axes.grid(epilogue.weight), tl.constexpr(epilogue.weight_plus_one)) if epilogue.weight else None,
    )
