"""Which combinations of the shared tests' parameters run, unless `--exhaustive` is given. Every vector always does.

All run on the reference, on this CPU's best ISA and on `avx512bf16`. The other ISAs share most of their code with
those, and get enough for each value of each parameter to occur. Triton's interpreter takes some 15 ms for each program,
so it gets that many only of a test marked `each_value`, none of one marked `large`, and otherwise one. The
torch backend runs the reference's code, and gets the same sample as Triton.
`avx512` has the code of `avx512bf16` but for bfloat16, so its sample is drawn from the vectors and those cases alone.
The twins of AMX and Arm get none: `test_amx.py` and `test_neon.py` sample them.
"""

import re
from collections import defaultdict
from zlib import crc32

from attnkit.backends.cpu import isa

_IN_FULL = ("reference", isa.native_names()[0], "avx512bf16-twin")
_SPARINGLY = ("triton", "torch")


def left_out(items):
    by_function, large = defaultdict(list), {item for item in items if re.search(r"(amx|neon\w+)-twin", item.name)}
    for item in items:
        backend = item.callspec.params["backend"] if "backend" in item.fixturenames else None
        if (backend in (None, *_SPARINGLY) and item.get_closest_marker("large")) or _repeats_avx512bf16(backend, item):
            large.add(item)
        elif backend not in (None, *_IN_FULL):
            by_function[item.nodeid.partition("[")[0], backend].append(item)
    return large | {item for key, cases in by_function.items() for item in set(cases) - _chosen(*key, cases)}


def _repeats_avx512bf16(backend, item):
    if backend in _IN_FULL or backend not in ("avx512", "avx512-twin"):
        return False
    return "bfloat16" not in item.name and "path" not in item.callspec.params


def _chosen(name, backend, cases):
    """The name picks the first, so that different tests take different dtypes and kernels."""
    first = cases[crc32(name.encode()) % len(cases)]
    if backend in _SPARINGLY and not (first.get_closest_marker("each_value") or "path" in first.callspec.params):
        return {first}
    unseen = {case: {(key, repr(value)) for key, value in case.callspec.params.items()} for case in (first, *cases)}
    chosen = set()
    while any(unseen.values()):
        chosen.add(best := max(unseen, key=lambda case: len(unseen[case])))
        unseen = {case: values - unseen[best] for case, values in unseen.items()}
    return chosen
