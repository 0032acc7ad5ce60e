"""The releases of transformers that attnkit works with, and what `patch` does under the others."""

import warnings

import transformers

from attnkit.compat.transformers.report import Report

_OLDEST, _FIRST_UNKNOWN = (5, 27), (6, 0)


def is_supported() -> bool:
    release = tuple(int(number) for number in transformers.__version__.split(".")[:2])
    return _OLDEST <= release < _FIRST_UNKNOWN


def patch(model: object) -> Report:
    """Warn, and leave the model as it is."""
    reason = f"found transformers {transformers.__version__}, but patch works with 5.27 and later releases of 5.x"
    warnings.warn(f"attnkit leaves the model as it is: {reason}", stacklevel=2)
    report = Report()
    report.left[f"model: {type(model).__name__} ({reason})"] += 1
    return report


def unpatch(model: object) -> None:
    """There is nothing to undo."""
