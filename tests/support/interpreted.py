"""Which of the shared tests also run on Triton's interpreter, which takes 15 ms for each program.

By default, every vector and every test that is not marked `large`. Of a test's combinations of parameters, only
enough run for each value of each parameter to occur once. `--all-triton` runs everything.
"""

from collections import defaultdict


def left_out(items):
    by_function = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton":
            by_function[item.nodeid.partition("[")[0]].append(item)
    return {item for cases in by_function.values() for item in set(cases) - _covering(cases)}


def _covering(cases):
    """A vector's path is a value like any other."""
    unseen = {
        case: {(name, repr(value)) for name, value in case.callspec.params.items()}
        for case in cases
        if not case.get_closest_marker("large")
    }
    kept = set()
    while any(unseen.values()):
        kept.add(best := max(unseen, key=lambda case: len(unseen[case])))
        unseen = {case: values - unseen[best] for case, values in unseen.items()}
    return kept
