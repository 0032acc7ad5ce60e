"""Errors and warnings in the words of the library that an adapter stands in for."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnkit.problem.attention import MAX_LENGTH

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


def top_left_band(queries: int, device: torch.device, before: int = MAX_LENGTH, after: int = 0) -> Tensor:
    """The `key_ranges` with which query i sees the keys from i - before to i + after. By default that is causal."""
    first, end = -min(before, MAX_LENGTH), min(after, MAX_LENGTH) + 1
    return torch.stack([torch.arange(edge, edge + queries, device=device) for edge in (first, end)], -1)[None]
