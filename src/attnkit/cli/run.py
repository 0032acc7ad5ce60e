"""`attnkit run`: set attnkit up, for this process and its children, and then run a script or a command."""

import builtins
import importlib.util
import json
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Annotated, Any, NoReturn

import typer

from attnkit.compat._device import DEVICES
from attnkit.compat._flash_attn._setup import LATEST
from attnkit.compat._install import DROP_INS
from attnkit.compat._program import set_up
from attnkit.ops.checks import one_of

SETTINGS = {"allow_interspersed_args": False}
"""Click's settings for the command, which leave every flag after the script to the script."""

_CHILD_SITE = str(Path(__file__).with_name("child_site"))


class Interrupted(BaseException):
    """Carries a script's KeyboardInterrupt past Typer, so that Python ends the process by the signal."""


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file or a command; with -m, a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGUMENTS", help="For the script.")] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="Run a module, as `python -m` does.")] = False,
    patch: Annotated[bool, typer.Option("--patch", help="Patch every model that from_pretrained returns.")] = False,
    sdpa: Annotated[bool, typer.Option("--sdpa", help="Run PyTorch's own attention on attnkit.")] = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Make the CPU answer to {one_of(DEVICES)}.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a real flash_attn too.")] = False,
    without: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"Leave out {one_of(DROP_INS)}. Repeatable.")
    ] = None,
    flash_attn_version: Annotated[str, typer.Option(help="The release of FlashAttention 2 to behave as.")] = LATEST,
) -> None:
    """Run an unchanged script or command, and its children, with the drop-ins installed."""
    if unknown := [name for name in without or () if name not in DROP_INS]:
        raise typer.BadParameter(f"{unknown[0]!r} is not {one_of(DROP_INS)}", param_hint="--without")
    if device not in (None, *DEVICES):
        raise typer.BadParameter(f"{device!r} is not {one_of(DEVICES)}", param_hint="--device")
    command = None if module or _is_python(script) else _find_command(script)
    installs: dict[str, dict[str, Any]] = {name: {"force": force} for name in DROP_INS if name not in (without or ())}
    installs.get("flash_attn", {}).update(version=flash_attn_version)
    if sdpa:
        installs["sdpa"] = {}
    sys.argv = [script, *(arguments or ())]
    folder = sysconfig.get_path("scripts") if command else Path.cwd() if module else Path(script).resolve().parent
    sys.path[0] = str(folder)
    settings: dict[str, Any] = {"installs": installs, "patch": patch, "device": device}
    try:
        set_up(**settings)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--flash-attn-version") from None
    _pass_to_children(settings)
    if isinstance(command, str):
        try:
            _become(command)
        except OSError as error:
            raise typer.BadParameter(f"{command} cannot be run: {error.strerror}", param_hint="SCRIPT") from None
    _run_as_main(script, module, command)


def _is_python(script: str) -> bool:
    """Tell whether a path is for this Python to run, rather than for the system."""
    path = Path(script)
    if path.is_dir():
        return any(path.glob("__main__.py*"))
    if not path.exists() or path.suffix.lower() in (".bat", ".cmd", ".exe"):
        return False
    if not path.is_file() or path.suffix in (".py", ".pyc") or not os.access(path, os.X_OK) or zipfile.is_zipfile(path):
        return True
    with path.open("rb") as file:
        line = file.readline(256)
    return b"python" in line if line.startswith(b"#!") else b"\0" not in line


def _find_command(name: str) -> metadata.EntryPoint | str:
    """Prefer a console script of this environment, which has attnkit, to a program on PATH."""
    entry_points = metadata.entry_points(group="console_scripts", name=name)
    if command := next(iter(entry_points), None) or shutil.which(name) or shutil.which(os.path.abspath(name)):
        return command
    problem = "has no __main__.py" if os.path.isdir(name) else "does not exist, as a file or a command"
    raise typer.BadParameter(f"{name} {problem}", param_hint="SCRIPT")


def _pass_to_children(settings: dict[str, Any]) -> None:
    path = os.pathsep.join(filter(None, [_CHILD_SITE, os.environ.get("PYTHONPATH")]))
    os.environ.update(ATTNKIT_RUN=json.dumps(settings), PYTHONPATH=path)


def _become(program: str) -> NoReturn:
    """Hand over to another program, so that it gets the signals and gives the exit status."""
    if sys.platform == "win32":  # which has no exec, and sends the console's signals to both processes
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        status = subprocess.call([program, *sys.argv[1:]])
        raise SystemExit(status - 2**32 if status >= 2**31 else status)  # Python exits with a signed 32-bit number
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, sys.argv)


def _run_as_main(script: str, module: bool, entry_point: metadata.EntryPoint | None) -> None:
    # runpy would take `__main__` away when the script's last line ends, while its threads and exit handlers need it.
    # multiprocessing has already noted ours as `__mp_main__`, under which name workers send the script's classes back.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        if entry_point:
            sys.argv[0] = shutil.which(script, path=sys.path[0]) or script
            sys.exit(entry_point.load()())
        exec(_load_module(script, main) if module else _load_path(script, main), vars(main))
    except SystemExit:
        raise
    except BaseException as error:  # typer would take some, such as EOFError, for its own and hide them
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise (Interrupted() if isinstance(error, KeyboardInterrupt) else SystemExit(1)) from None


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
