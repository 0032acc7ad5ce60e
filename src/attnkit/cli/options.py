"""What the subcommands share: where to run (the machine, an instruction set or a GPU), and which files to write.

Each check is made before any work is done, and raises `typer.BadParameter` with the flag or variable at fault.
"""

import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import attnkit
from attnkit.backends import DEVICES, Choice, current_choice, gets_torch, why_no_kernels
from attnkit.backends.cpu import isa
from attnkit.samples import moved

PICTURES = (".png", ".svg", ".pdf")
Device = Annotated[str, typer.Option(metavar="NAME", help="'cpu', or a GPU such as 'cuda', 'cuda:1' or 'mps'.")]
Target = str | torch.device
"""What a self-test checks: an instruction set of the CPU backend, by name, or a device and its backend."""


def this_machine() -> dict[str, Any]:
    """Return what `attnkit info` and a benchmark report say about the machine and its settings."""
    backend = current_choice().name_for(torch.device("cpu"))
    if backend not in DEVICES:
        raise typer.BadParameter(f"{backend!r} is not one of {', '.join(DEVICES)}", param_hint="ATTNKIT_BACKEND")
    selected = checked_isa(current_choice().isa, "ATTNKIT_ISA")
    versions = {"attnkit": attnkit.__version__, "torch": torch.__version__}
    return versions | {"cpu": _cpu_name(), "backend": backend, "isa": selected, "threads": torch.get_num_threads()}


def _cpu_name() -> str:
    """Return the CPU's model and microarchitecture, since a virtual machine may give no more than "AMD EPYC"."""
    core, cpuinfo = isa.cpu_name().replace("znver", "Zen "), Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    return f"{' '.join(model[1].split())} ({core})" if model else core


def checked_isa(name: str | None, given_as: str) -> str:
    """Return the name of the instruction set that `name` selects. `given_as` is the flag or variable that gave it."""
    try:
        return isa.select(name).name
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=given_as) from None


def gpus() -> list[torch.device]:
    """Return the accelerators that PyTorch finds."""
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())] if kind else []


def checked_device(name: str) -> torch.device:
    """Return the device that `--device` names."""
    found = gpus()
    known = {"cpu": torch.device("cpu")} | {gpu.type: gpu for gpu in found[:1]} | {str(gpu): gpu for gpu in found}
    if name not in known:
        why = "" if found else ": PyTorch finds no GPU"
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}{why}", param_hint="--device")
    return known[name]


def triton_device(name: str, or_interpreter: bool = False) -> torch.device | None:
    """Return the device on which `--device` asks for the Triton backend, or None for the CPU backend.

    With `or_interpreter`, "cpu" means Triton's interpreter if the Triton backend is the one in use.
    """
    if name == "cpu" and not (or_interpreter and current_choice().name == "triton"):
        return None
    device = checked_device(name)
    try:
        Choice("triton", None).load(device)
    except (ImportError, NotImplementedError) as error:
        raise typer.BadParameter(str(error), param_hint="--device") from None
    return device


def device_name(device: torch.device) -> str:
    if gets_torch(device):
        return f"The torch backend on {device}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"


def backend_on(gpu: torch.device) -> str:
    """Return the name of a GPU's backend, with the reason if it was not asked for and has no kernels."""
    name = current_choice().name_for(gpu)
    return f"{name} ({why_no_kernels(gpu)})" if name == "torch" and not current_choice().name else name


def run_on(target: Target, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call a function on a target. Its arguments and its results are on the host."""
    if not isinstance(target, torch.device):
        with attnkit.backend("cpu", isa=target):
            return function(**arguments)
    with attnkit.backend("torch" if gets_torch(target) else "triton"):
        return moved(function(**moved(arguments, target)), torch.device("cpu"))


def check_writable(path: Path | None, given_as: str) -> None:
    if path and not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise typer.BadParameter(f"cannot write to {path}", param_hint=given_as)


def check_picture(path: Path, given_as: str) -> None:
    """Check that a plot can be drawn and saved to this file."""
    check_writable(path, given_as)
    if path.suffix.lower() not in PICTURES:
        raise typer.BadParameter(f"{path} must end in one of {', '.join(PICTURES)}", param_hint=given_as)
    if not find_spec("matplotlib"):
        raise typer.BadParameter("it needs matplotlib: pip install 'attnkit[plot]'", param_hint=given_as)
