"""The `attnkit` command."""

import typer

from attnkit.cli import bench, info, plan, selftest

app = typer.Typer(help="Fused attention operators for PyTorch.", no_args_is_help=True, add_completion=False)
for command in (info.info, selftest.selftest, plan.plan, bench.bench):
    app.command()(command)
