"""Running `mla_preprocess`, directly or as `torch.ops.attnkit.mla_preprocess`."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.backends import Choice, Run, current_choice
from attnkit.ops.checks import check_stored
from attnkit.ops.dispatch import (
    check_tensors,
    check_writable,
    define,
    needs_dispatcher,
    pin_offset,
    present,
    record_write,
    signature,
    specs_of,
)
from attnkit.ops.mla_preprocess.lower import lower
from attnkit.ops.mla_preprocess.options import CACHES, PER_TOKEN, SCHEMA, WEIGHTS, CacheMode, Options
from attnkit.ops.overlap import Targets
from attnkit.ops.targets import check_not_negated
from attnkit.problem.view import Spec

_READ = (*PER_TOKEN, *WEIGHTS)
_TENSORS = (*_READ, *CACHES)
# An operator that changes its arguments cannot return a list, so the results that a call lacks are empty tensors.
_MOST_RESULTS = 3
_SCHEMA = (
    f"({', '.join(f'Tensor? {name}' for name in _READ)}, Tensor(a!)? kv_cache, Tensor(b!)? rope_cache, {SCHEMA})"
    f" -> ({', '.join(['Tensor'] * _MOST_RESULTS)})"
)


def call(tensors: dict[str, Any], options: Options) -> Any:
    """A tensor if there is one result, else a tuple."""
    results = (_run_registered if needs_dispatcher(tensors) else _run_directly)(tensors, options)
    return results[0] if len(results) == 1 else tuple(results)


class _Prepared(NamedTuple):
    run: Run
    results: list[Spec]
    targets: Targets


def _run_directly(tensors: dict[str, Tensor], options: Options) -> list[Tensor]:
    run, results, targets = _prepare(signature(tensors), options, current_choice())
    targets.check_disjoint(tensors)
    operands = tensors | {spec.name: tensors["x"].new_empty(spec.shape, dtype=spec.dtype) for spec in results}
    if options.cache_mode == CacheMode.COMBINED:
        check_stored("kv_cache", tensors["kv_cache"])
        latent = len(tensors["kv_norm_weight"])
        operands["q_rope"], operands["rope_cache"] = operands["q"][..., latent:], tensors["kv_cache"][..., latent:]
    run(operands)
    torch.autograd.graph.increment_version([tensors[name] for name in targets.names])
    return [operands[spec.name] for spec in results]


@lru_cache(maxsize=256)
def _prepare(signature: tuple[Any, ...], options: Options, choice: Choice) -> _Prepared:
    specs = specs_of(signature)
    problem, results = lower(specs, options)
    targets = Targets([name for name in CACHES if name in specs], specs)
    run = choice.load(specs["x"].device).mla_preprocess(problem) if problem.tokens else lambda operands: None
    return _Prepared(run, results, targets)


def _run_registered(tensors: dict[str, Tensor], options: Options) -> list[Tensor]:
    check_tensors(tensors)
    check_not_negated(tensors, CACHES)
    tracked = [name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]
    if tracked and options.cache_mode == CacheMode.INT8_NZ:
        raise NotImplementedError(
            f"{tracked[0]} requires a gradient, which int8 results cannot carry: use torch.no_grad(), or detach it"
        )
    caches = [name for name in CACHES if tracked and name in tensors]
    for name in caches:
        check_writable(name, tensors[name])
    with torch.no_grad():
        results = _operator(*[tensors.get(name) for name in _TENSORS], *options)
    results = list(results[: 1 + (options.cache_mode != CacheMode.COMBINED) + options.return_q_latent])
    for target in (*results, *[tensors[name] for name in caches]):
        for name in tracked:
            record_write(target, tensors[name])
    return results


def _split(arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], Options]:
    return present(_TENSORS, arguments), Options(*arguments[len(_TENSORS) :])


def _padded(results: list[Tensor]) -> tuple[Tensor, ...]:
    return (*results, *(results[0].new_empty(0) for _ in range(_MOST_RESULTS - len(results))))


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    return _padded(_run_directly(*_split(arguments)))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _split(arguments)
    _, results = lower({name: Spec.of(name, tensor) for name, tensor in tensors.items()}, options)
    for name in CACHES:
        if name in tensors:
            pin_offset(tensors[name])
    return _padded([tensors["x"].new_empty(spec.shape, dtype=spec.dtype) for spec in results])


_operator = define("mla_preprocess", _SCHEMA, _real, _fake)
