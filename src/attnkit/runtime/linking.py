"""The outside symbols that a kernel may use, and those that its object file asks for.

Objects are Mach-O for macOS and ELF for every other system. That includes Windows, whose own format LLVM's loader
handles badly: the code still follows the calling convention of Windows, and probes its stack.
"""

import ctypes
import struct
import sys
from collections.abc import Iterator
from functools import cache

import llvmlite.binding as llvm

_C_LIBRARY = ("logf", "sqrt", "memcpy", "memmove", "memset")
_STACK_PROBE = "__chkstk"  # Windows grows a stack a page at a time, so a larger frame first touches each in turn
_APPLE_FILLS = ("bzero", "__bzero", "memset_pattern16")  # what LLVM makes of `memset`, and of loops that fill
_MACH_O, _SYMBOL_TABLE_COMMAND = b"\xcf\xfa\xed\xfe", 2
_ELF_SYMBOL, _MACH_O_SYMBOL = struct.Struct("<I2xH16x"), struct.Struct("<IB11x")
_UNDEFINED_EXTERNAL = 1


def allowed_symbols(triple: str) -> set[str]:
    """Return the only outside symbols that a kernel may use, as an object file for that target spells them."""
    if "-apple-" in triple:
        return {f"_{name}" for name in (*_C_LIBRARY, *_APPLE_FILLS)}
    return {*_C_LIBRARY, _STACK_PROBE} if "-windows-" in triple else set(_C_LIBRARY)


@cache
def supply_symbols() -> None:
    """Tell LLVM's loader where the allowed symbols are. It finds them by itself, except on Windows."""
    if sys.platform == "win32":
        for name in (*_C_LIBRARY, _STACK_PROBE):
            library = ctypes.CDLL("ntdll" if name == _STACK_PROBE else "ucrtbase")
            llvm.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)


def undefined_symbols(code: bytes) -> set[str]:
    tails = _undefined_in_mach_o(code) if code.startswith(_MACH_O) else _undefined_in_elf(code)
    return {tail.partition(b"\0")[0].decode() for tail in tails}


def _undefined_in_elf(code: bytes) -> Iterator[bytes]:
    sections = llvm.ObjectFileRef.from_data(code).sections()
    tables = {name: section.data() for section in sections if (name := section.name()) in (b".symtab", b".strtab")}
    for name, section in _ELF_SYMBOL.iter_unpack(tables[b".symtab"]):
        if name and section == 0:
            yield tables[b".strtab"][name:]


def _undefined_in_mach_o(code: bytes) -> Iterator[bytes]:
    at = 32  # the load commands follow the header
    while (command := struct.unpack_from("<II", code, at))[0] != _SYMBOL_TABLE_COMMAND:
        at += command[1]
    symbols, count, strings = struct.unpack_from("<III", code, at + 8)
    for name, kind in _MACH_O_SYMBOL.iter_unpack(code[symbols : symbols + count * _MACH_O_SYMBOL.size]):
        if kind == _UNDEFINED_EXTERNAL:
            yield code[strings + name :]
