"""Running the forward norms, directly unless something watches the call."""

from typing import Any

from torch import Tensor

from attnkit.backends import Choice
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import specs_of
from attnkit.ops.norm.lower import lower
from attnkit.ops.norm.operands import IN_PLACE
from attnkit.ops.norm.options import checked_options
from attnkit.ops.norm.registered import TENSORS, Registered


def call(name: str, tensors: dict[str, Any], options: tuple[Any, ...]) -> Any:
    """The results that were asked for: a tensor if there is one, else a tuple."""
    if direct := _prepare.unless_watched(tensors, (name, *options)):
        return direct(tensors)
    results = _REGISTERED[name].call(tensors, options)
    return results[0] if len(results) == 1 else tuple(results)


def _run_directly(name: str, tensors: dict[str, Tensor], options: tuple[Any, ...]) -> Any:
    return _prepare(tensors, (name, *options))(tensors)


@Prepared
def _prepare(signature: tuple[Any, ...], choice: Choice, name: str, *options: Any) -> Direct:
    specs = specs_of(signature)
    problem, results = lower(name, specs, checked_options(options))
    run = choice.load(specs["x"].device).norm(problem) if problem.shape.row_count else lambda operands: None
    return direct_call(run, specs, results, in_place=IN_PLACE)


_REGISTERED = {name: Registered(name, _run_directly) for name in TENSORS}
