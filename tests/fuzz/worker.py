"""Runs trials, and reports each on its output. It may die at any time."""

import faulthandler
import json
import sys
import traceback

from tests.fuzz.trial import Trial

_PATIENCE = 300  # seconds, in which a call may have to compile its kernels


def work(first, stop):
    for seed in range(first, stop):
        faulthandler.dump_traceback_later(_PATIENCE, exit=True)  # so that a hang is a crash
        trial, fault = Trial(seed), None
        try:
            outcome = trial.run()
        except Exception as error:
            reason = str(error) if isinstance(error, AssertionError) and error.args else traceback.format_exc()
            outcome, fault = "faults", f"{reason}\n    {trial}"
        print(json.dumps([trial.name, outcome, fault]), flush=True)


if __name__ == "__main__":
    work(*map(int, sys.argv[1:]))
