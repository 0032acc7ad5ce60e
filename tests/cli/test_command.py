import os
import subprocess
import sys

import pytest
import torch

import attnkit
from attnkit.backends.cpu import isa


def test_help_lists_the_commands_and_imports_nothing_heavy():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "attnkit.cli", "--help"], capture_output=True, text=True, check=True
    )
    assert all(name in run.stdout for name in ("info", "selftest", "bench"))
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert {"attnkit.cli.bench", "attnkit.bench"} <= imported
    assert not imported & {"matplotlib", "numba", "onnxruntime", "openvino", "zentorch"}


def test_version(command):
    result = command("--version")
    assert (result.exit_code, result.output) == (0, f"attnkit {attnkit.__version__}\n")


SCRIPT = """
import atexit, pickle, sys

class Point:
    pass

atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Point())))))
print(__name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()), sys.argv, sys.path[0])
raise EOFError("which typer would take for an aborted prompt")
"""


@pytest.mark.parametrize("target", ["tool/__main__.py", "-m tool", "tool"])
def test_run_is_like_python(target, tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__main__.py").write_text(SCRIPT)
    ours, plain = (
        subprocess.run(
            [sys.executable, *start, *target.split(), "--", "--version", "*", "~"],
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )
        for start in (["-m", "attnkit.cli", "run"], [])
    )
    assert "__main__.Point" in plain.stdout
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.splitlines() == [line for line in plain.stderr.splitlines() if "runpy" not in line]


def test_signs_that_a_code_page_lacks_are_replaced(tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "cp437", "ATTNKIT_CACHE_DIR": str(tmp_path / "†"), "COLUMNS": "999"}
    said = subprocess.check_output([sys.executable, "-m", "attnkit.cli", "info"], env=environment, encoding="cp437")
    assert str(tmp_path / "?") in said


def test_info_describes_the_choice_in_force_and_the_cache(command, monkeypatch, tmp_path):
    monkeypatch.setattr("attnkit.runtime.cache.directory", lambda: tmp_path)
    for name in ("a.kernel", "b.kernel", "other"):
        (tmp_path / name).write_bytes(bytes(2048))
    with attnkit.backend("cpu", isa="generic"):
        lines = [" ".join(line.split()) for line in command("info").output.splitlines()]
    assert f"attnkit {attnkit.__version__}" in lines
    assert any(line.startswith("CPU ") and isa.cpu_name().replace("znver", "Zen ") in line for line in lines)
    assert "ISA generic" in lines
    assert f"Threads {torch.get_num_threads()}" in lines
    assert "Cached kernels 2 (4 KiB)" in lines


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("selftest --isa sse9", "sse9"),
        ("bench P9", "'P9' is not one of P1"),
        ("bench --peers torch,flash", "'flash' is not one of torch"),
        ("bench --threads 0", "--threads"),
        ("bench --rounds 0", "--rounds"),
        ("bench --json missing/out.json", "cannot write to missing/out.json"),
        ("bench --plot out.txt", "must end in one of .png"),
        ("bench --plot missing/out.png", "cannot write to missing/out.png"),
        ("bench memory --plot out.png", "nothing to draw"),
    ],
)
def test_bad_flags_are_refused(command, words, complaint):
    result = command(*words.split())
    assert result.exit_code == 2
    assert complaint in result.output
