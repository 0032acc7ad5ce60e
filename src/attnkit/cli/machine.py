"""What the commands say about the machine that they run on."""

from typing import NamedTuple

import torch
import typer

import attnkit
from attnkit.backends import DEFAULTS, DEVICES, current_choice
from attnkit.backends.cpu import isa


class Machine(NamedTuple):
    attnkit: str
    torch: str
    cpu: str
    backend: str
    isa: str
    threads: int


def this_machine() -> Machine:
    backend = current_choice().name or DEFAULTS["cpu"]
    if backend not in DEVICES:
        raise typer.BadParameter(f"{backend!r} is not one of {', '.join(DEVICES)}", param_hint="ATTNKIT_BACKEND")
    selected = checked_isa(current_choice().isa, "ATTNKIT_ISA")
    return Machine(attnkit.__version__, torch.__version__, isa.cpu_name(), backend, selected, torch.get_num_threads())


def checked_isa(name: str | None, given_as: str) -> str:
    """The name of the ISA that `name` selects."""
    try:
        return isa.select(name).name
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=given_as) from None
