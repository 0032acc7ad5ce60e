"""The `attnkit` command."""

from typing import Annotated

import typer

from attnkit import __version__
from attnkit.cli import bench, info, plan, run, selftest, warmup

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"attnkit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Fused attention operators for PyTorch."""


for command in (info.info, warmup.warmup, selftest.selftest, plan.plan, bench.bench):
    app.command()(command)
app.command(context_settings=run.SETTINGS)(run.run)
