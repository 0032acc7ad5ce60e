"""The shell commands in the README and the manual, in blocks or in the text.

Quick ones are run. Those that need a GPU, a network, several machines or minutes are only parsed, by the program's own
parser, and the scripts that they name must load. What they do is tested at a smaller size in `tests/cli`,
`tests/bench`, `tests/examples`, `tests/distributed` and the tests of the drop-ins.
"""

import os
import re
import shlex
import subprocess
from importlib import import_module
from importlib.util import find_spec
from itertools import dropwhile

import pytest
import typer
from torch.distributed.run import get_args_parser
from typer.testing import CliRunner

from attnkit.cli import app
from tests.docs.pages import PAGES, ROOT, blocks, prose


def check_attnkit(name, *arguments):
    if name in ("info", "--version") or (name == "plan" and arguments):
        result = CliRunner().invoke(app, [name, *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    elif arguments:  # without any, the text only names the command
        typer.main.get_command(app).commands[name].make_context(name, list(arguments))
    else:
        assert name in typer.main.get_command(app).commands
    for script in filter(lambda word: word.startswith("examples/"), arguments):
        assert (ROOT / script).is_file()


def check_python(first, *rest):
    if first != "-m":
        source = (ROOT / first).read_text("utf-8")
        assert '__name__ == "__main__"' in source, "importing it would run it"
        if "triton" in source:
            pytest.importorskip("triton")
        import_module(first.removesuffix(".py").replace("/", "."))
    elif rest[0] == "attnkit.cli" and rest[1:]:
        check_attnkit(*rest[1:])
    else:
        assert find_spec(rest[0])


def check_make(*arguments):
    environment = {"PATH": os.environ["PATH"]}  # without the arguments of the make that runs the tests
    recipe = subprocess.check_output(["make", "--dry-run", *arguments], cwd=ROOT, env=environment, text=True)
    for line in recipe.splitlines():
        if found := re.search(r"/(attnkit .*|python examples/.*)", line):
            check(found[1])


def check_torchrun(*arguments):
    check_python(get_args_parser().parse_args(arguments).training_script)


def check_pip(_, *arguments):
    for extras in re.findall(r"(?:attnkit|\.)\[(.*?)\]", " ".join(arguments)):  # ours, not those of other packages
        for extra in extras.split(","):
            assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text("utf-8")


CHECKS = {
    "attnkit": check_attnkit,
    "python": check_python,
    "make": check_make,
    "torchrun": check_torchrun,
    "pip": check_pip,
}


def check(command):
    program, *arguments = dropwhile(re.compile(r"[A-Z_]+=").match, shlex.split(command, comments=True))
    CHECKS[program](*arguments)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block["code"].replace("\\\n", "").splitlines()]
    quoted = [code for code in re.findall(r"`([^`]+)`", prose(page)) if re.match(rf"({'|'.join(CHECKS)})\s", code)]
    return [" ".join(command.partition(" #")[0].split()) for command in lines + quoted if command]


@pytest.mark.parametrize("command", sorted({command for page in PAGES for command in commands(page)}))
def test_command(command, tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rich._console", None)  # it would remember this test's terminal
    check(command)


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("attnkit selftest --gpu", "No such option"),
        ("attnkit plan --kv-lens many", "is not a length"),
        ("attnkit compile", "compile"),
        ("make bench ARGS=--fast", "No such option"),
        ("python examples/missing.py", "missing.py"),
    ],
)
def test_a_stale_command_would_be_noticed(command, error):
    with pytest.raises(Exception, match=error):
        check(command)
