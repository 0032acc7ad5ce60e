"""`attnkit selftest`: run seeded calls on this machine's kernels, and compare them with the float64 reference.

`attention` and `gradients` have the cases of `flash_attn`, `flex` those of `flex_attention`, `operators` and `steps`
all the others. Each case returns its call's error as a share of the error allowed, so a call passes with at most 1.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import rich
import torch
import typer

from attnkit.backends import current_choice, gets_torch
from attnkit.backends.cpu import isa
from attnkit.cli import advice
from attnkit.cli.options import Device, Target, checked_device, checked_isa, device_name, triton_device
from attnkit.cli.selftest.attention import CASES, CPU_CASES, LONG_CASES
from attnkit.cli.selftest.flex import FLEX_CASES
from attnkit.cli.selftest.gradients import GRADIENT_CASES
from attnkit.cli.selftest.operators import LINEAR_CASES, MLA_CASES, NORM_CASES
from attnkit.cli.selftest.steps import STEP_CASES


def selftest(
    isas: Annotated[
        list[str] | None,
        typer.Option(
            "--isa",
            metavar="NAME",
            help="An instruction set that `attnkit info` lists, 'native' for those this CPU has, or 'all'. Repeatable.",
            show_default="the one in use",
        ),
    ] = None,
    device: Device = "cpu",
) -> None:
    """Check the kernels against the float64 reference. Exits with 1 if any call is wrong."""
    console, failures = rich.get_console(), 0
    given = checked_device(device)
    on_torch = gets_torch(given) and not (isas and device == "cpu")
    gpu = given if on_torch else triton_device(device, or_interpreter=not isas)
    if gpu and isas:
        raise typer.BadParameter("instruction sets are the CPU's, so it cannot go with a GPU", param_hint="--isa")
    names: Sequence[Target] = [gpu] if gpu else _expanded(isas or [checked_isa(current_choice().isa, "ATTNKIT_ISA")])
    cases = _cases((*CPU_CASES, *FLEX_CASES) if not gpu else () if on_torch else LONG_CASES)
    for name in names:
        where = device_name(gpu) if gpu else name
        console.print(f"{where}: each call's error, as a share of the error allowed", style="bold")
        for case in cases:
            with console.status(f"{case.name} (a first call compiles)"):
                share = case.share_of_allowed_error(name)
            passed = share <= 1  # NaN does not
            failures += not passed
            verdict = "[green]ok  [/]" if passed else "[bold red]FAIL[/]"
            console.print(f"  {verdict} {share:5.0%}  {case.name}", highlight=False)
    calls = len(names) * len(cases)
    console.print(f"{failures} of {calls} calls failed" if failures else f"All {calls} calls passed", highlight=False)
    if not gpu and not isas:
        advice.advise(wrong_calls, torch.get_num_threads())
    raise typer.Exit(1 if failures else 0)


def _cases(further: Sequence[Any]) -> list[Any]:
    return [*CASES, *GRADIENT_CASES, *NORM_CASES, *LINEAR_CASES, *MLA_CASES, *STEP_CASES, *further]


def wrong_calls(name: str) -> list[str]:
    """Return the names of the calls that fail on an instruction set."""
    return [case.name for case in _cases((*CPU_CASES, *FLEX_CASES)) if not case.share_of_allowed_error(name) <= 1]


def _expanded(given: list[str]) -> list[str]:
    """Return the instruction sets that `--isa` names, with "native" and "all" expanded."""
    groups = {"native": isa.native_names(), "all": isa.native_names() + isa.twin_names()}
    names = (checked_isa(name, "--isa") for word in given for name in groups.get(word, [word]))
    return list(dict.fromkeys(names))
