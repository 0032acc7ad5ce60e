"""`attnkit run`: install the drop-ins, and then run a script as `python` would."""

import builtins
import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Annotated, Any

import typer

from attnkit.compat._flash_attn._setup import LATEST
from attnkit.compat._install import DROP_INS, install
from attnkit.ops.checks import one_of

SETTINGS = {"allow_interspersed_args": False}
"""Click's settings for the command, which leave every flag after the script to the script."""


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file; with -m, a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGUMENTS", help="For the script.")] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="Run a module, as `python -m` does.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a real flash_attn too.")] = False,
    without: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"Leave out {one_of(DROP_INS)}. Repeatable.")
    ] = None,
    flash_attn_version: Annotated[str, typer.Option(help="The release of FlashAttention 2 to behave as.")] = LATEST,
) -> None:
    """Run an unchanged script with the drop-ins installed."""
    if not module and not Path(script).exists():
        raise typer.BadParameter(f"{script} does not exist", param_hint="SCRIPT")
    if unknown := [name for name in without or () if name not in DROP_INS]:
        raise typer.BadParameter(f"{unknown[0]!r} is not {one_of(DROP_INS)}", param_hint="--without")
    sys.argv = [script, *(arguments or ())]
    sys.path[0] = str(Path.cwd() if module else Path(script).resolve().parent)
    options = {"flash_attn": {"version": flash_attn_version}}
    try:
        for name in DROP_INS:
            if name not in (without or ()):
                install(name, force=force, **options.get(name, {}))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--flash-attn-version") from None
    # runpy would take `__main__` away when the script's last line ends, while its threads and exit handlers need it.
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        exec(_load_module(script, main) if module else _load_path(script, main), vars(main))
    except SystemExit:
        raise
    except BaseException as error:  # typer would take some, such as EOFError, for its own and hide them
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1) from None


def _load_module(name: str, main: ModuleType) -> CodeType:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(name := f"{name}.__main__")
    code = _load_spec(spec, name, main)
    sys.argv[0] = str(main.__file__)
    return code


def _load_path(script: str, main: ModuleType) -> CodeType:
    path = str(Path(script).absolute())
    if finder := pkgutil.get_importer(path):  # a folder or a zip file
        sys.path[0] = path
        return _load_spec(finder.find_spec("__main__"), f"__main__ in {script}", main)
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with open(path, "rb") as file:
        compiled = pkgutil.read_code(file) if path.endswith(".pyc") else None
        return compiled or compile(file.read(), path, "exec", dont_inherit=True)


def _load_spec(spec: ModuleSpec | None, name: str, main: ModuleType) -> CodeType:
    if spec is None:
        raise SystemExit(f"attnkit run: no module named {name}")
    loader: Any = spec.loader
    vars(main).update(__file__=spec.origin, __cached__=spec.cached, __loader__=loader)
    vars(main).update(__package__=spec.parent, __spec__=spec)
    return loader.get_code(spec.name)
