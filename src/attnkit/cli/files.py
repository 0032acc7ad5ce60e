"""Checks on the files that a command will write, made before it does its work."""

import os
from importlib.util import find_spec
from pathlib import Path

import typer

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
