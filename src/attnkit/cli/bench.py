"""`attnkit bench`: check the flags, run `attnkit.bench`, and print and save its report."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import rich
import typer

from attnkit.bench import MEMORY, NAMES, catalogue, gpu, measure
from attnkit.bench.peers import PEERS
from attnkit.bench.report import BenchReport, rendered
from attnkit.bench.worker import RequestError
from attnkit.cli import advice, options
from attnkit.cli.options import PICTURES, Device, this_machine, triton_device
from attnkit.cli.selftest import wrong_calls

_WORKLOADS_HELP = (
    f"A group ({', '.join(name.lower() if name.isalpha() else name for name in catalogue.GROUPS)}); "
    f"any of {', '.join(NAMES)}; or a case of the sweep, such as S7."
)


def bench(
    workloads: Annotated[
        list[str] | None, typer.Argument(metavar="WORKLOAD", help=_WORKLOADS_HELP, show_default="all")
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
    cases: Annotated[int, typer.Option(min=1, help="How many the sweep has.")] = catalogue.SWEEP_CASES,
) -> None:
    """Time attnkit beside the other libraries installed. Exits with 1 if attnkit fails or is inaccurate."""
    if on_gpu := triton_device(device):
        names = _chosen(workloads or list(gpu.WORKLOADS), gpu.WORKLOADS, "WORKLOAD")
    else:
        names = _cpu_workloads(workloads, cases)
    peer_names = {"all": list(PEERS), "none": []}.get(peers.lower(), peers.split(","))
    libraries = [PEERS[name] for name in _chosen(peer_names, PEERS, "--peers")]
    options.check_writable(json_file, "--json")
    if plot_file:
        if names == [MEMORY]:
            raise typer.BadParameter(f"{MEMORY} alone leaves nothing to draw", param_hint="--plot")
        options.check_picture(plot_file, "--plot")
    machine = this_machine()
    threads = threads or machine["threads"]
    report = BenchReport(machine | {"threads": threads})
    try:
        if on_gpu:
            report.machine |= {"gpu": options.device_name(on_gpu), "backend": "triton"}
            gpu.measure(report, names, PEERS["torch"] in libraries, rounds, on_gpu)
        else:
            measure(report, names, libraries, threads, rounds, seed)
    except RequestError as error:
        raise _failure(f"attnkit failed: {error}") from None

    for part in rendered(report):
        rich.print(part)
    if json_file:
        json_file.write_text(json.dumps(asdict(report), indent=2) + "\n")
    if plot_file:
        from attnkit.bench import plot

        plot.save(report, plot_file)
    if not on_gpu:
        advice.advise(wrong_calls, threads)
    if not report.ours_are_accurate():
        raise _failure("attnkit's results are inaccurate; run `attnkit selftest`")


def _cpu_workloads(given: list[str] | None, cases: int) -> list[str]:
    """Return the names of the workloads to time, with groups such as "M1" and "sweep" expanded."""
    known = [name for name in NAMES if name != MEMORY or sys.platform == "linux"]
    groups = catalogue.GROUPS | {catalogue.SWEEP.upper(): catalogue.sweep_names(cases)}
    names = [name for word in given or known for name in groups.get(word.upper(), [word])]
    return _chosen(names, known + [name.upper() for name in names if catalogue.is_sweep_case(name.upper())], "WORKLOAD")


def _chosen(given: list[str], known: Iterable[str], given_as: str) -> list[str]:
    """Return the given names once each, spelt as in `known`. Case is ignored, and an unknown name is refused."""
    spellings = {name.lower(): name for name in known}
    for name in given:
        if name.strip().lower() not in spellings:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}", param_hint=given_as)
    return list(dict.fromkeys(spellings[name.strip().lower()] for name in given))


def _failure(message: str) -> typer.Exit:
    typer.secho(message, fg="red", err=True)
    return typer.Exit(1)
