"""Which of the shared tests also run on Triton's interpreter, which takes some 15 ms for each program.

Every vector does, and one combination of each other test's parameters. A test marked `each_value` gets enough for each
value of each parameter to occur, and one marked `large` gets none. `--all-triton` runs everything.
"""

from collections import defaultdict
from zlib import crc32


def left_out(items):
    by_function, large = defaultdict(list), set()
    for item in items:
        shared = "backend" in item.fixturenames
        if shared and item.callspec.params["backend"] != "triton":
            continue
        marker = item.get_closest_marker("large")
        if marker and (not marker.args or any(words in item.name for words in marker.args)):
            large.add(item)
        elif shared:
            by_function[item.nodeid.partition("[")[0]].append(item)
    return large | {item for name, cases in by_function.items() for item in set(cases) - _chosen(name, cases)}


def _chosen(name, cases):
    """The name picks the first, so that different tests take different dtypes and engines."""
    first = cases[crc32(name.encode()) % len(cases)]
    if not (first.get_closest_marker("each_value") or "path" in first.callspec.params):
        return {first}
    unseen = {case: {(key, repr(value)) for key, value in case.callspec.params.items()} for case in (first, *cases)}
    chosen = set()
    while any(unseen.values()):
        chosen.add(best := max(unseen, key=lambda case: len(unseen[case])))
        unseen = {case: values - unseen[best] for case, values in unseen.items()}
    return chosen
