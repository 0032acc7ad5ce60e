"""The `attnkit` command."""

import typer

from attnkit.cli import bench, info, selftest

app = typer.Typer(help="Fused attention operators for PyTorch.", no_args_is_help=True, add_completion=False)
for command in (info.info, selftest.selftest, bench.bench):
    app.command()(command)
