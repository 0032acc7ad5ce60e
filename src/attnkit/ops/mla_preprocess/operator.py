"""Running `mla_preprocess`, directly or as `torch.ops.attnkit.mla_preprocess`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice, Run
from attnkit.ops.checks import check_stored
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import (
    check_tensors,
    check_writable,
    define,
    present,
    record_write,
    specs_of,
)
from attnkit.ops.mla_preprocess.lower import lower
from attnkit.ops.mla_preprocess.options import CACHES, PER_TOKEN, SCHEMA, WEIGHTS, CacheMode, Options
from attnkit.ops.targets import check_not_negated, may_need_gradient
from attnkit.problem.view import Operands, Spec
from attnkit.runtime.torch_internals import pin_offset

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
    if direct := _prepare.unless_watched(tensors, (options,)):
        return direct(tensors)
    results = _run_registered(tensors, options)
    return results[0] if len(results) == 1 else tuple(results)


@Prepared
def _prepare(signature: tuple[Any, ...], choice: Choice, options: Options) -> Direct:
    specs = specs_of(signature)
    problem, results = lower(specs, options)
    run = choice.load(specs["x"].device).mla_preprocess(problem) if problem.tokens else lambda operands: None
    combined = options.cache_mode == CacheMode.COMBINED
    return direct_call(partial(_run_combined, run) if combined else run, specs, results, CACHES)


def _run_combined(run: Run, operands: Operands) -> None:
    """The rotary parts lie behind the latents, in the same tensors."""
    check_stored("kv_cache", operands["kv_cache"])
    latent = len(operands["kv_norm_weight"])
    run({**operands, "q_rope": operands["q"][..., latent:], "rope_cache": operands["kv_cache"][..., latent:]})


def _run_registered(tensors: dict[str, Tensor], options: Options) -> list[Tensor]:
    check_tensors(tensors)
    check_not_negated(tensors, CACHES)
    tracked = [name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]
    quantised = options.cache_mode == CacheMode.INT8_NZ
    if tracked and quantised:
        raise NotImplementedError(
            f"{tracked[0]} requires a gradient, which int8 results cannot carry: use torch.no_grad(), or detach it"
        )
    sources = [name for name, tensor in tensors.items() if may_need_gradient(tensor) and not quantised]
    caches = [name for name in CACHES if sources and name in tensors]
    for name in caches:
        check_writable(name, tensors[name])
    with torch.no_grad():
        results = _operator(*[tensors.get(name) for name in _TENSORS], *options)
    results = list(results[: 1 + (options.cache_mode != CacheMode.COMBINED) + options.return_q_latent])
    for target in (*results, *[tensors[name] for name in caches]):
        for name in sources:
            record_write(target, tensors[name])
    return results


def _split(arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], Options]:
    return present(_TENSORS, arguments), Options(*arguments[len(_TENSORS) :])


def _padded(results: list[Tensor]) -> tuple[Tensor, ...]:
    return (*results, *(results[0].new_empty(0) for _ in range(_MOST_RESULTS - len(results))))


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _split(arguments)
    results = _prepare(tensors, (options,))(tensors)
    return _padded(list(results) if isinstance(results, tuple) else [results])


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _split(arguments)
    _, results = lower({name: Spec.of(name, tensor) for name, tensor in tensors.items()}, options)
    for name in CACHES:
        if name in tensors:
            pin_offset(tensors[name])
    return _padded([tensors["x"].new_empty(spec.shape, dtype=spec.dtype) for spec in results])


_operator = define("mla_preprocess", _SCHEMA, _real, _fake)
