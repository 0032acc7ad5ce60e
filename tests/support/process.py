"""Settings of the whole process, changed for one test."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import torch

from attnkit.runtime import replay

ROOT = Path(__file__).parents[2]
THREAD_COUNTS = (1, 2, 3, 7)


def transformers_4():
    """The environment in which a new interpreter imports transformers 4, which `make` installs in a folder apart."""
    folder = ROOT / ".venv/transformers-4"
    assert (folder / "transformers").is_dir(), f"{folder} is missing: run `make test`"
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_python(script, **environment):
    """Runs `script` in a new interpreter, and fails if it raises, crashes or hangs."""
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(script)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=600, cwd=ROOT, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr


def attnkit_run(*arguments, **environment):
    command = [sys.executable, "-m", "attnkit.cli", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT, env=os.environ | environment)


def stop_replays(monkeypatch):
    """Makes every call run its launcher in Python, where a test can watch it."""
    monkeypatch.setattr(replay, "available", object)
