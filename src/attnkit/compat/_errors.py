"""Errors and warnings in the words of the library that an adapter stands in for."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

WARNED: set[str] = set()


def refuse(**arguments: Any) -> None:
    """For arguments that attnkit serves only at their defaults of None, False or 0."""
    for name, given in arguments.items():
        if given is not None and (isinstance(given, Tensor) or given):
            raise unimplemented(name, given)


def unimplemented(name: str, given: Any) -> NotImplementedError:
    shown = "a tensor" if isinstance(given, Tensor) else repr(given)
    return NotImplementedError(f"{name} is {shown}, but attnkit does not implement that")


def renamed(error: ValueError, names: Mapping[str, str]) -> ValueError:
    """`names` gives the adapter's name for each of an operator's arguments."""
    return ValueError(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)))


def warn_once(message: str) -> None:
    """Python's own memory of warnings is wiped whenever a library changes the filters. A graph cannot hold one."""
    if not is_compiling() and message not in WARNED:
        WARNED.add(message)
        warnings.warn(message, stacklevel=2)
