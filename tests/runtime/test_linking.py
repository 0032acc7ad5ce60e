"""Object files for every system, whichever this one is."""

import ctypes
import re
import struct
from typing import Annotated

import pytest

from attnkit.runtime import linking
from attnkit.runtime.compiler import assembly, object_code
from attnkit.runtime.instructions import address_of, clear_bytes, copy_bytes, local, log
from attnkit.runtime.kernel import Kernel
from attnkit.runtime.language import Target, Variant, loadable_triple, step
from attnkit.runtime.record import Floats, Record
from tests.runtime.test_compiler import use_the_c_library

WINDOWS = Target(triple=loadable_triple("x86_64-pc-windows-msvc"))
APPLE_ARM = Target(triple=loadable_triple("arm64-apple-darwin24.3.0"))
APPLE_X86 = Target(triple=loadable_triple("x86_64-apple-darwin21.6.0"))
LINUX_ARM = Target(triple=loadable_triple("aarch64-unknown-linux-gnu"))


class Pages(Record):
    numbers: Annotated[Floats, 1 << 14]


class Job(Record):
    count: int
    pages: Pages


@step
def use_all_that_is_allowed(job: Job) -> None:
    """Needs the C library, a constant, and a frame of many pages."""
    own = local(Pages)
    clear_bytes(address_of(own), job.count)
    own.numbers[job.count // 8] = log(job.pages.numbers[0]) * 0.3
    copy_bytes(address_of(job.pages), address_of(own), job.count)


def test_this_system_supplies_the_symbols_and_a_large_frame():
    job = Job(count=Pages.size, pages=Pages(numbers=(7.389056, 5)))
    kernel = Kernel(object_code(Variant(use_all_that_is_allowed, Target())))
    kernel.run(ctypes.addressof(job))
    assert {at: x for at, x in enumerate(job.pages.numbers) if x} == {Pages.size // 8: pytest.approx(0.6)}


@pytest.mark.parametrize(
    ("target", "magic", "symbols"),
    [
        (WINDOWS, b"\x7fELF", {"logf", "memcpy", "memset", "__chkstk"}),
        (LINUX_ARM, b"\x7fELF", {"logf", "memcpy", "memset"}),
        (APPLE_ARM, b"\xcf\xfa\xed\xfe", {"_logf", "_memcpy", "_bzero"}),
        (APPLE_X86, b"\xcf\xfa\xed\xfe", {"_logf", "_memcpy", "___bzero"}),
    ],
    ids=["windows", "linux-arm", "macos-arm", "macos-x86"],
)
def test_undefined_symbols_are_found_and_unlisted_ones_refused(target, magic, symbols):
    code = object_code(Variant(use_all_that_is_allowed, target))
    assert code.startswith(magic)
    assert linking.undefined_symbols(code) == symbols
    with pytest.raises(RuntimeError, match="sinf"):
        object_code(Variant(use_the_c_library, target))


def test_code_for_windows_takes_its_argument_in_rcx_and_probes_before_it_moves_the_stack():
    code = assembly(Variant(use_all_that_is_allowed, WINDOWS))
    assert re.search(r"\$__chkstk, %r11\n\tcallq\t\*%r11\n\tsubq\t%rax, %rsp", code)
    assert re.search(r"%r(cx|di)\b", re.sub(r"pushq.*", "", code))[1] == "cx"


def mach_o_relocations(code):
    """The type of each in the code's section, which comes first."""
    assert code[32 + 72 :].startswith(b"__text")
    start, count = struct.unpack_from("<II", code, 32 + 72 + 56)
    return {word >> 28 for _, word in struct.iter_unpack("<II", code[start : start + 8 * count])}


def test_code_for_apple_silicon_reaches_the_c_library_at_any_distance():
    """LLVM's loader makes no stub for a Mach-O branch, which reaches 128 MiB, but it does fill a table of addresses."""
    got_page, got_offset = 5, 6
    assert mach_o_relocations(object_code(Variant(use_all_that_is_allowed, APPLE_ARM))) == {got_page, got_offset}


def test_a_system_has_one_triple_so_that_its_cache_and_its_wheel_fit():
    """The tuned instruction sets say "aarch64", and a Mac's process says "arm64"."""
    assert loadable_triple("aarch64-apple-darwin25.0.0") == APPLE_ARM.triple
    assert loadable_triple("aarch64-conda-linux-gnu") == LINUX_ARM.triple
