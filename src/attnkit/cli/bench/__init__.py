"""`attnkit bench`."""

import json
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import rich
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from attnkit.cli.bench import catalogue, generation, gpu, sweep, tables
from attnkit.cli.bench.libraries import PEERS, Library
from attnkit.cli.bench.results import Report
from attnkit.cli.bench.session import Session
from attnkit.cli.bench.worker import RequestError
from attnkit.cli.files import PICTURES, check_picture, check_writable
from attnkit.cli.machine import Device, this_machine, triton_device

_CLIFFS, _MEMORY = "cliffs", "memory"
_NAMES = (*catalogue.WORKLOADS, sweep.NAME, _CLIFFS, *catalogue.SPEEDUPS, generation.NAME, _MEMORY)


def bench(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WORKLOAD",
            help=f"Any of {', '.join(_NAMES)}; or a case of the sweep, such as S7.",
            show_default="all",
        ),
    ] = None,
    peers: Annotated[
        str, typer.Option(metavar="NAME,...", help=f"Any of {', '.join(PEERS)}; or 'all' or 'none'.")
    ] = "all",
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads for every contender.", show_default="PyTorch's count")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed turns for each contender.")] = 7,
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Also write every measurement to this file.")
    ] = None,
    plot_file: Annotated[
        Path | None, typer.Option("--plot", dir_okay=False, help=f"Also draw the results ({', '.join(PICTURES)}).")
    ] = None,
    device: Device = "cpu",
    seed: Annotated[int, typer.Option(help="Chooses the sweep's cases.")] = 0,
    cases: Annotated[int, typer.Option(min=1, help="How many the sweep has.")] = sweep.CASES,
) -> None:
    """Time attnkit beside the other libraries installed. Exits with 1 if attnkit fails or is inaccurate."""
    if on_gpu := triton_device(device):
        names = _chosen(workloads or list(gpu.WORKLOADS), gpu.WORKLOADS, "WORKLOAD")
    else:
        names = _cpu_workloads(workloads, cases)
    libraries = _peers(peers)
    check_writable(json_file, "--json")
    if plot_file:
        if names == [_MEMORY]:
            raise typer.BadParameter(f"{_MEMORY} alone leaves nothing to draw", param_hint="--plot")
        check_picture(plot_file, "--plot")
    machine = this_machine()
    threads = threads or machine.threads
    report = Report(machine._replace(threads=threads)._asdict())
    try:
        if on_gpu:
            gpu.measure(report, names, PEERS["torch"] in libraries, rounds, on_gpu)
        else:
            _measure(report, names, libraries, threads, rounds, seed)
    except RequestError as error:
        raise _failure(f"attnkit failed: {error}") from None

    for part in tables.rendered(report):
        rich.print(part)
    if json_file:
        json_file.write_text(json.dumps(asdict(report), indent=2) + "\n")
    if plot_file:
        from attnkit.cli.bench import plot

        plot.save(report, plot_file)
    if not report.ours_are_accurate():
        raise _failure("attnkit's results are inaccurate; run `attnkit selftest`")


def _cpu_workloads(given: list[str] | None, cases: int) -> list[str]:
    known = [name for name in _NAMES if name != _MEMORY or sys.platform == "linux"]
    groups = catalogue.GROUPS | {sweep.NAME.upper(): sweep.names(cases)}
    names = [name for word in given or known for name in groups.get(word.upper(), [word])]
    return _chosen(names, known + [name.upper() for name in names if sweep.is_case(name.upper())], "WORKLOAD")


def _measure(report: Report, names: list[str], peers: list[Library], threads: int, rounds: int, seed: int) -> None:
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    # Drawn only between turns: a thread that refreshed it would compete with the contenders.
    progress = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
    task = progress.add_task("starting")
    session = Session(report, threads, rounds, lambda doing: progress.update(task, description=doing, refresh=True))
    with progress, closing(session):
        session.start(peers if any(name in catalogue.WORKLOADS or sweep.is_case(name) for name in names) else [])
        steps = [step for name in names for step in _steps(session, name, seed)]
        for done, step in enumerate(steps):
            progress.update(task, completed=done, total=len(steps))
            step()


def _steps(session: Session, name: str, seed: int) -> list[Callable[[], None]]:
    if sweep.is_case(name):
        return [partial(session.sweep, name, sweep.case(name, seed))]
    if name == _CLIFFS:
        return [partial(session.cliff, phase, cliff) for phase, cliffs in catalogue.CLIFFS.items() for cliff in cliffs]
    if name in catalogue.SPEEDUPS:
        return [partial(session.speedup, name, pair) for pair in catalogue.SPEEDUPS[name]]
    if name == generation.NAME:
        return [partial(generation.measure, session)]
    if name == _MEMORY:
        return [partial(session.memory, catalogue.LONG_PREFILL)]
    return [partial(session.compare, name, catalogue.WORKLOADS[name])]


def _peers(given: str) -> list[Library]:
    names = {"all": list(PEERS), "none": []}.get(given.lower(), given.split(","))
    return [PEERS[name] for name in _chosen(names, PEERS, "--peers")]


def _chosen(given: list[str], known: Iterable[str], given_as: str) -> list[str]:
    """The known names that were given, in any case, once each."""
    spellings = {name.lower(): name for name in known}
    for name in given:
        if name.strip().lower() not in spellings:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}", param_hint=given_as)
    return list(dict.fromkeys(spellings[name.strip().lower()] for name in given))


def _failure(message: str) -> typer.Exit:
    typer.secho(message, fg="red", err=True)
    return typer.Exit(1)
