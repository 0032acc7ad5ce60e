"""`attnkit info`."""

import rich
from rich.markup import escape
from rich.table import Column, Table

from attnkit.backends.cpu import isa
from attnkit.cli.machine import this_machine
from attnkit.runtime import cache


def info() -> None:
    """Show the version, CPU, instruction set, threads and compile cache in use."""
    machine = this_machine()
    sizes = [kernel.stat().st_size for kernel in cache.directory().glob("*.kernel")]
    facts = {
        "attnkit": machine.attnkit,
        "torch": machine.torch,
        "CPU": machine.cpu,
        "Backend": machine.backend,
        "ISA": machine.isa,
        "Native ISAs": ", ".join(isa.native_names()),
        "Emulated ISAs": ", ".join(isa.twin_names()) or "none",
        "Threads": machine.threads,
        "Cache": cache.directory(),
        "Cached kernels": f"{len(sizes)} ({sum(sizes) / 1024:.0f} KiB)",
    }
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, fact in facts.items():
        table.add_row(name, escape(str(fact)))
    rich.print(table)
