"""Telling that a class has the code that a fusion was written for, and at each call that it still has.

Models copy their layers from each other word for word, so a class is known by having the bytecode of an *original* in
transformers, as have the functions and methods that it calls. Checksums pin the original to the code that was read.
"""

import ast
import dis
import inspect
import os
import re
import sys
import textwrap
import zlib
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn import Module

_HUB = tuple(folder + os.sep for folder in getattr(find_spec("kernels"), "submodule_search_locations", None) or ())
"""If `kernels` is installed, it wraps some functions and classes. That has no effect until a model is kernelised."""
_PACKAGES = tuple(package.__path__[0] + os.sep for package in (torch, transformers))
_NOT_SKIPPED = ("eager_attention_forward", "apply_chunking_to_forward", "_upcast_and_reordered_attn")
"""Functions that a fusion calls as the stock code does, or for which it steps aside."""


class Code(NamedTuple):
    """The functions that a class's forward pass runs, each with the class or the file that holds it, and its name."""

    owners: tuple[Any, ...]
    names: tuple[str, ...]
    found: tuple[Any, ...]
    """What each name stood for."""
    functions: tuple[FunctionType, ...]
    parameters: tuple[str, ...]
    """Those of `forward`, after `self`."""

    def is_current(self) -> bool:
        return tuple(map(getattr, self.owners, self.names)) == self.found


def code_of(kind: type) -> Code:
    forward = inspect.unwrap(kind.forward).__code__  # type: ignore[attr-defined]
    owners, names, found, functions = zip(*_calls(kind, kind, "forward", set()), strict=True)
    return Code(owners, names, found, functions, forward.co_varnames[1 : forward.co_argcount])


def _calls(kind: type, owner: Any, name: str, seen: set[Any]) -> Iterator[tuple[Any, str, Any, FunctionType]]:
    function: Any = _without_hub(found := inspect.getattr_static(owner, name, None))
    if name in _NOT_SKIPPED or not _is_python(function) or function in seen:
        return
    seen.add(function)
    yield owner, name, found, function
    inner = inspect.unwrap(function)
    file = sys.modules.get(inner.__globals__.get("__name__"))
    for called in inner.__code__.co_names:
        if called in inner.__globals__:
            yield from _calls(kind, file, called, seen)
        elif not hasattr(Module, called):
            yield from _calls(kind, kind, called, seen)


def _without_hub(found: Any) -> Any:
    """Return the function that `kernels` has made into a module, or else what was given."""
    if isinstance(found, Module) and _is_from_hub(getattr(forward := type(found).forward, "__code__", None)):
        return inspect.getclosurevars(forward).nonlocals.get("func")
    return found


def _is_from_hub(code: CodeType | None) -> bool:
    return code is not None and code.co_filename.startswith(_HUB)


def _is_python(function: Any) -> bool:
    return inspect.isfunction(function) and inspect.isfunction(inspect.unwrap(function))


def is_stock(function: Any) -> bool:
    """Whether a function and its decorators are PyTorch's or transformers' own, and not a program's replacement."""
    return all(code is not None and code.co_filename.startswith(_PACKAGES) for code in _layers_of(function))


def _layers_of(function: Any) -> list[CodeType | None]:
    """The code of a function's decorators, and last its own."""
    own, inner = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    return [own] * (not _is_from_hub(own)) + (_layers_of(inner) if inner else [])


def find_original(kind: Any, originals: Mapping[str, tuple[Any, ...]]) -> str | None:
    """Return the "family.Class" whose code a class has. Each original's entry begins with its two checksums."""
    if kind.__call__ is not Module.__call__ or not _is_python(inspect.getattr_static(kind, "forward")):
        return None
    own_names = names_checksum(code := code_of(kind))
    for path, (names, source, *_) in originals.items():
        if names == own_names and (known := original(path)):
            theirs = code_of(known)
            is_same = all(map(is_stock, theirs.functions)) and _fingerprint(code) == _fingerprint(theirs)
            if is_same and source_checksum(theirs) == source:
                return path
    return None


def original(path: str) -> type | None:
    family, name = path.split(".")
    return getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name, None)


def names_checksum(code: Code) -> int:
    """Sum up the names that the code uses. That finds a class's likely original without importing every family."""
    bodies = [inspect.unwrap(function).__code__ for function in code.functions]
    return zlib.crc32(" ".join(sorted({name for body in bodies for name in body.co_names + body.co_varnames})).encode())


def source_checksum(code: Code) -> int | None:
    """Sum up the statements. Unlike their bytecode, they are the same in every version of Python."""
    try:
        return zlib.crc32("".join(map(_statements, code.functions)).encode())
    except (OSError, SyntaxError):  # a frozen program has no source
        return None


@cache
def _statements(function: FunctionType) -> str:
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    body = definition.body[ast.get_docstring(definition) is not None :]
    return re.sub(r"""[()'"]""", "", "\n".join(map(ast.unparse, body)))  # which versions place differently


def _fingerprint(code: Code) -> list[Any]:
    defaults = [repr(inspect.unwrap(function).__defaults__) for function in code.functions[1:]]
    return [defaults, *(list(map(_instructions, _layers_of(function))) for function in code.functions)]


@cache
def _instructions(code: CodeType | None) -> Any:
    """Describe code without its docstring, annotations and layout, and without the order of its parameters."""
    if code is None:
        return None
    steps = tuple((op.opname, repr(op.argval)) for op in dis.get_instructions(code) if op.opname != "NOP")
    keywords = tuple(constant for constant in code.co_consts if isinstance(constant, tuple))  # which `dis` may omit
    return steps, keywords, frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
