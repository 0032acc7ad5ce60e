"""What the commands say about the machine that they run on."""

import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer

import attnkit
from attnkit.backends import DEFAULTS, DEVICES, Choice, current_choice
from attnkit.backends.cpu import isa
from attnkit.samples import moved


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
    return Machine(attnkit.__version__, torch.__version__, cpu_name(), backend, selected, torch.get_num_threads())


def cpu_name() -> str:
    """With its core's, because a virtual machine may give no more than "AMD EPYC"."""
    core, cpuinfo = isa.cpu_name().replace("znver", "Zen "), Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    return f"{' '.join(model[1].split())} ({core})" if model else core


def checked_isa(name: str | None, given_as: str) -> str:
    """The name of the ISA that `name` selects."""
    try:
        return isa.select(name).name
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=given_as) from None


Device = Annotated[str, typer.Option(metavar="NAME", help="'cpu', or a GPU such as 'cuda' or 'cuda:1'.")]


def triton_device(name: str, or_interpreter: bool = False) -> torch.device | None:
    """None if that is the CPU, unless `or_interpreter` allows it there and the Triton backend was asked for."""
    if name == "cpu" and not (or_interpreter and current_choice().name == "triton"):
        return None
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in (known := ["cpu", *(["cuda", *gpus] if gpus else [])]):
        why = "" if gpus else ": PyTorch finds no GPU"
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}{why}", param_hint="--device")
    device = torch.device("cuda:0" if name == "cuda" else name)
    try:
        Choice("triton", None).load(device)
    except (ImportError, NotImplementedError) as error:
        raise typer.BadParameter(str(error), param_hint="--device") from None
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"


Target = str | torch.device


def run_on(target: Target, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """The arguments and the results are on the host."""
    if not isinstance(target, torch.device):
        with attnkit.backend("cpu", isa=target):
            return function(**arguments)
    with attnkit.backend("triton"):
        return moved(function(**moved(arguments, target)), torch.device("cpu"))


PICTURES = (".png", ".svg", ".pdf")


def check_writable(path: Path | None, given_as: str) -> None:
    if path and not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise typer.BadParameter(f"cannot write to {path}", param_hint=given_as)


def check_picture(path: Path, given_as: str) -> None:
    check_writable(path, given_as)
    if path.suffix.lower() not in PICTURES:
        raise typer.BadParameter(f"{path} must end in one of {', '.join(PICTURES)}", param_hint=given_as)
    if not find_spec("matplotlib"):
        raise typer.BadParameter("it needs matplotlib: pip install 'attnkit[plot]'", param_hint=given_as)
