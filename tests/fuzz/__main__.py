from collections import Counter

import typer

from tests.fuzz.supervisor import fuzz


def main(calls: int = 100_000, first: int = 0):
    """Makes one call for each seed from FIRST on. To replay a fault, give its seed and --calls 1."""
    counts = Counter()
    for seed, operator, outcome, fault in fuzz(first, first + calls):
        counts[operator, outcome] += 1
        if fault:
            print(f"seed {seed}: {fault}", flush=True)
    for operator in sorted({operator for operator, _ in counts}):
        print(f"{operator:30}", *(f"{counts[operator, kind]:7} {kind}" for kind in ("accepted", "refused", "faults")))
    raise typer.Exit(any(outcome == "faults" for _, outcome in counts))


typer.run(main)
