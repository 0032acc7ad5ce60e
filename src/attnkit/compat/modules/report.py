"""What `patch` did to a model."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

NOT_THE_MODEL = "patch changes the model in place and returns a Report: write `attnkit.patch(model)` without `model =`"


@dataclass(frozen=True, repr=False)
class Report:
    """What `patch` swapped and what it left. Print it for a few lines of text.

    Attributes:
        swapped: The number of modules, by "part: class".
        left: The number of modules, by "part: class (reason)".
    """

    swapped: Counter[str] = field(default_factory=Counter)
    left: Counter[str] = field(default_factory=Counter)

    def __repr__(self) -> str:  # a notebook or a prompt shows this
        groups = {"swapped": self.swapped, "left": self.left}
        lines = (f"{verb:8}{count:4} x {what}" for verb in groups for what, count in groups[verb].items())
        return "\n".join(lines) or "swapped nothing: the model has no layer that attnkit serves"

    if not TYPE_CHECKING:  # a type checker should go on refusing both

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a Report has no attribute {name!r}. {NOT_THE_MODEL}")

        def __call__(self, *args: object, **kwargs: object) -> NoReturn:
            raise TypeError(f"a Report is not callable. {NOT_THE_MODEL}")
