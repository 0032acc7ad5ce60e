"""The `attnkit` command. `--version` and `info` are here, and each other subcommand has a module of its name."""

import io
import sys
from typing import Annotated, Any

import rich
import typer
from rich.markup import escape
from rich.table import Column, Table
from typer.core import TyperGroup

from attnkit import __version__
from attnkit.backends.cpu import isa
from attnkit.cli import bench, plan, run, selftest, warmup
from attnkit.cli.options import backend_on, gpus, this_machine
from attnkit.runtime import cache


class _Commands(TyperGroup):
    def main(self, *arguments: Any, **options: Any) -> Any:
        """On Windows, Typer would expand wildcards and variables in the arguments of the script that `run` starts."""
        options["windows_expand_args"] = False
        try:
            return super().main(*arguments, **options)
        except run.Interrupted:
            sys.excepthook = lambda *_: None  # `run` has shown the script's traceback
            raise KeyboardInterrupt from None


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"attnkit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Fused attention operators for PyTorch."""
    if context.invoked_subcommand != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe on Windows has a code page, which may lack the tables' signs


def info() -> None:
    """Show the version, CPU, instruction set, threads and compile cache in use."""
    machine = this_machine()
    sizes = [kernel.stat().st_size for kernel in cache.directory().glob("*.kernel")]
    facts = {
        "attnkit": machine["attnkit"],
        "torch": machine["torch"],
        "CPU": machine["cpu"],
        "Backend": machine["backend"],
        **{f"Backend on {gpu}": backend_on(gpu) for gpu in gpus()},
        "ISA": machine["isa"],
        "Native ISAs": ", ".join(isa.native_names()),
        "Emulated ISAs": ", ".join(isa.twin_names()) or "none",
        "Threads": machine["threads"],
        "Cache": cache.directory(),
        "Cached kernels": f"{len(sizes)} ({sum(sizes) / 1024:.0f} KiB)",
    }
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, fact in facts.items():
        table.add_row(name, escape(str(fact)))
    rich.print(table)


for command in (info, warmup.warmup, selftest.selftest, plan.plan, bench.bench):
    app.command()(command)
app.command(context_settings=run.SETTINGS)(run.run)
