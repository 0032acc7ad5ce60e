"""Settings of the whole process, changed for one test."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager

import torch

THREAD_COUNTS = (1, 2, 3, 7)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_python(script):
    """Runs `script` in a new interpreter, and fails if it raises, crashes or hangs."""
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
