"""`attnkit warmup`."""

import os
import time
from pathlib import Path
from typing import Annotated

import rich
import torch
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import attnkit
from attnkit.backends import current_choice
from attnkit.cli.machine import checked_isa
from attnkit.cli.warmup.calls import rehearsals
from attnkit.cli.warmup.model import ANY_MODEL, read_model
from attnkit.ops.checks import FLOATS, one_of
from attnkit.runtime import cache

_DTYPES = {one_of([dtype]): dtype for dtype in FLOATS}


def warmup(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A Hugging Face name or a folder. Only its config is read.",
            show_default="any model",
        ),
    ] = None,
    dtype_names: Annotated[
        list[str] | None,
        typer.Option(
            "--dtype", metavar="NAME", help=f"{one_of(_DTYPES)}. Repeatable.", show_default="the model's, or all three"
        ),
    ] = None,
) -> None:
    """Compile a model's CPU kernels now, so that its first call does not wait for them."""
    isa, dtypes = checked_isa(current_choice().isa, "ATTNKIT_ISA"), list(map(_dtype, dict.fromkeys(dtype_names or ())))
    model, folder = ANY_MODEL if name is None else read_model(name), _writable_cache()
    dtypes = dtypes or list(model.dtypes)
    steps = [step for dtype in dtypes for step in rehearsals(model, dtype)]
    before, start = _kernels(folder), time.perf_counter()
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns) as progress, attnkit.backend("cpu"):
        task = progress.add_task("", total=len(steps))
        for title, rehearse in steps:
            progress.update(task, description=title)
            rehearse()
            progress.advance(task)
        progress.update(task, description=f"{', '.join(one_of([dtype]) for dtype in dtypes)} on {isa}")
    summary = f"Compiled {len(_kernels(folder) - before)} kernels in {time.perf_counter() - start:.0f} s, into {folder}"
    rich.get_console().print(summary, markup=False, highlight=False, soft_wrap=True)


def _dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise typer.BadParameter(f"{name!r} is not {one_of(_DTYPES)}", param_hint="--dtype")
    return _DTYPES[name]


def _writable_cache() -> Path:
    """A call can do without one, but a warm-up would be for nothing."""
    try:
        folder = cache.create()
    except OSError as error:
        problem = f"cannot write to {cache.directory()}: {error.strerror or error}"
        raise typer.BadParameter(problem, param_hint="ATTNKIT_CACHE_DIR") from None
    if not os.access(folder, os.W_OK):
        raise typer.BadParameter(f"cannot write to {folder}", param_hint="ATTNKIT_CACHE_DIR")
    return folder


def _kernels(folder: Path) -> set[tuple[Path, int]]:
    """With their times, so that a damaged file that was replaced counts as new."""
    return {(path, path.stat().st_mtime_ns) for path in folder.glob("*.kernel")}
