"""The `attnkit` command."""

import typer

from attnkit.cli import bench, info, plan, run, selftest, warmup

app = typer.Typer(
    help="Fused attention operators for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (info.info, warmup.warmup, selftest.selftest, plan.plan, bench.bench):
    app.command()(command)
app.command(context_settings=run.SETTINGS)(run.run)
