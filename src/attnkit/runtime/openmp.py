"""Start a kernel on every thread of a team, in whichever OpenMP runtime PyTorch has loaded.

GNU's interface does that in one call. Intel's and LLVM's runtimes have it too, except on Windows. There two small
kernels give their own interface the same form.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Annotated, NamedTuple

from attnkit.runtime.instructions import address_of, invoke, invoke_for_int32, invoke_variadic
from attnkit.runtime.kernel import load
from attnkit.runtime.language import Target, step
from attnkit.runtime.record import Int32s, Record
from attnkit.runtime.torch_internals import native_symbol

_FORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_NO_SOURCE = ctypes.create_string_buffer(b";unknown;unknown;0;0;;")
_KMP_IDENT_KMPC = 2


class _Location(Record):
    """The runtime's `ident_t`, which names a parallel region."""

    flags: Annotated[Int32s, 4]
    source: int


class _Kmp(Record):
    """The interface of Intel's and LLVM's runtimes."""

    global_thread_num: int
    push_num_threads: int
    fork_call: int
    location: _Location
    outlined: int


_gomp = native_symbol("GOMP_parallel")
_kmp = _Kmp(
    *(native_symbol(f"__kmpc_{name}") for name in ("global_thread_num", "push_num_threads", "fork_call")),
    location=_Location((0, _KMP_IDENT_KMPC), ctypes.addressof(_NO_SOURCE)),
)
FOUND = bool(_gomp or _kmp.fork_call)


class Fork(NamedTuple):
    """A C function of (kernel, record, threads, `context`), which returns when up to that many have run the kernel."""

    address: int
    context: int
    call: Callable[[int, int, int, int], None]


@cache
def fork() -> Fork:
    """Return the way to start a team. Its address is 0 unless a runtime was `FOUND`."""
    address, context = _gomp, 0
    if FOUND and not _gomp:
        _kmp.outlined = load(run_in_team, Target()).address
        address, context = load(start_team, Target()).address, ctypes.addressof(_kmp)
    return Fork(address, context, _FORK(address))


@step
def start_team(kernel: int, record: int, threads: int, kmp: _Kmp) -> None:
    invoke(kmp.push_num_threads, kmp.location, invoke_for_int32(kmp.global_thread_num, kmp.location), threads)
    invoke_variadic(kmp.fork_call, (address_of(kmp.location), 2, kmp.outlined), (kernel, record))


@step
def run_in_team(global_id: int, team_id: int, kernel: int, record: int) -> None:
    invoke(kernel, record)
