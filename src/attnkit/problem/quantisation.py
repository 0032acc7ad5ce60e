"""How stored codes become numbers: (code + offset) * scale."""

from dataclasses import dataclass
from enum import IntEnum

from attnkit.problem.view import View

GROUP_CHANNELS = 32


class Varies(IntEnum):
    """What a scale depends on, besides the sequence and the head."""

    BY_CHANNEL = 1  # or on nothing
    BY_TOKEN = 2
    BY_GROUP = 3  # on the token, and on the group of `GROUP_CHANNELS`


@dataclass(frozen=True)
class Quantisation:
    """A scale's view is paged if it goes by slot. Otherwise it goes by position, even beside a paged cache."""

    varies: Varies
    scale: View
    offset: View | None = None
    tokens_per_scale: int = 1
    """A power of two."""
