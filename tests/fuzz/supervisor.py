"""Runs a worker in a process of its own, and another whenever one dies."""

import json
import subprocess
import sys
from typing import NamedTuple

from tests.support.process import ROOT


class Report(NamedTuple):
    seed: int
    operator: str
    outcome: str
    fault: str | None


def fuzz(first, stop, worker=("-m", "tests.fuzz.worker")):
    """A report for each seed."""
    seed = first
    while seed < stop:
        command = [sys.executable, "-X", "faulthandler", *worker, str(seed), str(stop)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
            for line in process.stdout:
                yield Report(seed, *json.loads(line))
                seed += 1
        if process.returncode or seed < stop:
            yield Report(seed, "unknown", "faults", f"crash: the worker ended with status {process.returncode}")
            seed += 1
