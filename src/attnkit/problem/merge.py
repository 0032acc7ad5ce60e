"""Joining attention over several sets of keys into attention over all of them."""

from dataclasses import dataclass
from typing import NamedTuple

from attnkit.problem.view import View


class State(NamedTuple):
    """Attention over some keys. A row whose `lse` is infinite saw none, whatever its `out` holds."""

    out: View
    lse: View


@dataclass(frozen=True)
class MergeProblem:
    parts: tuple[State, ...]
    result: State
