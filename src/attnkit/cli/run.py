"""`attnkit run`."""

import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

from attnkit.compat._flash_attn._setup import LATEST
from attnkit.compat._install import DROP_INS, install
from attnkit.ops.checks import one_of

SETTINGS = {"allow_interspersed_args": False}
"""Whatever follows the script is its own."""


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file; with -m, a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGUMENTS", help="For the script.")] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="Run a module, as `python -m` does.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a real flash_attn too.")] = False,
    without: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"Leave out {one_of(DROP_INS)}. Repeatable.")
    ] = None,
    flash_attn_version: Annotated[str, typer.Option(help="The release of FlashAttention 2 to behave as.")] = LATEST,
) -> None:
    """Run an unchanged script with the drop-ins installed."""
    if not module and not Path(script).exists():
        raise typer.BadParameter(f"{script} does not exist", param_hint="SCRIPT")
    if unknown := [name for name in without or () if name not in DROP_INS]:
        raise typer.BadParameter(f"{unknown[0]!r} is not {one_of(DROP_INS)}", param_hint="--without")
    sys.argv = [script, *(arguments or ())]
    sys.path[0] = str(Path.cwd() if module else Path(script).resolve().parent)
    options = {"flash_attn": {"version": flash_attn_version}}
    try:
        for name in DROP_INS:
            if name not in (without or ()):
                install(name, force=force, **options.get(name, {}))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--flash-attn-version") from None
    if module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")
