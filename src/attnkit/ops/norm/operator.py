"""Running the forward norms, directly unless something watches the call."""

from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.backends import Choice, Run, current_choice
from attnkit.ops.dispatch import needs_dispatcher, signature, specs_of
from attnkit.ops.norm.lower import lower
from attnkit.ops.norm.operands import IN_PLACE, TARGETS
from attnkit.ops.norm.options import checked_options
from attnkit.ops.norm.registered import TENSORS, Registered
from attnkit.ops.overlap import Targets
from attnkit.problem.view import Spec


def call(name: str, tensors: dict[str, Any], options: tuple[Any, ...]) -> Any:
    """The results that were asked for: a tensor if there is one, else a tuple."""
    if not needs_dispatcher(tensors):
        return _run_directly(name, tensors, options)
    results = _REGISTERED[name].call(tensors, options)
    return results[0] if len(results) == 1 else tuple(results)


class _Prepared(NamedTuple):
    run: Run
    results: Callable[[dict[str, Tensor]], Any]
    missing: list[tuple[Spec, bool]]
    """The results to allocate, and whether each is laid out just like x: that is the quickest to make."""
    targets: Targets | None


def _run_directly(name: str, tensors: dict[str, Tensor], options: tuple[Any, ...]) -> Any:
    try:
        run, results, missing, targets = _prepare(name, signature(tensors), options, current_choice())
    except TypeError:
        checked_options(options)  # names the option that could not be hashed
        raise
    if targets:
        targets.check_disjoint(tensors)
    x = tensors["x"]
    for spec, like_x in missing:
        tensors[spec.name] = torch.empty_like(x) if like_x else x.new_empty(spec.shape, dtype=spec.dtype)
    run(tensors)
    if targets:
        torch.autograd.graph.increment_version([tensors[target] for target in targets.names])
    return results(tensors)


@lru_cache(maxsize=256)
def _prepare(name: str, signature: tuple[Any, ...], options: tuple[Any, ...], choice: Choice) -> _Prepared:
    specs = specs_of(signature)
    problem, results = lower(name, specs, checked_options(options))
    targets = [target for target in TARGETS if target in specs]
    return _Prepared(
        choice.load(specs["x"].device).norm(problem) if problem.shape.row_count else lambda operands: None,
        itemgetter(*(spec.name for spec in results)),
        [(spec, spec[1:] == specs["x"][1:]) for spec in results if spec.name not in specs],
        Targets(targets, specs, IN_PLACE) if targets else None,
    )


_REGISTERED = {name: Registered(name, _run_directly) for name in TENSORS}
