"""What `patch` did to a model."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """What `patch` swapped and what it left. Print it for a few lines of text.

    Attributes:
        swapped: The number of modules, by "part: class".
        left: The number of modules, by "part: class (reason)".
    """

    swapped: Counter[str] = field(default_factory=Counter)
    left: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        groups = {"swapped": self.swapped, "left": self.left}
        return "\n".join(f"{verb:8}{count:4} x {what}" for verb in groups for what, count in groups[verb].items())
