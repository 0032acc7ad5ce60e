"""Running `write_kv_cache`, directly or as `torch.ops.attnkit.write_kv_cache`."""

from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice
from attnkit.ops.checks import integer
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, check_writable, define, record_write, specs_of
from attnkit.ops.layouts import PAGED, layout_name
from attnkit.ops.quantisation import QUANTISED_ELEMENTS, ScaleMode
from attnkit.ops.targets import check_not_negated, may_need_gradient
from attnkit.ops.write_kv_cache.lower import SCALES, lower, written_names
from attnkit.problem.view import Spec
from attnkit.runtime.torch_internals import pin_offset

_LAST_MODE = int(max(ScaleMode))
# Whether a scale changes depends on its mode, which a schema cannot say, so it has an argument for either case.
_READ = ("k", "v", "slots", "positions", *SCALES)
_WRITTEN = ("k_cache", "v_cache", *SCALES)
_SCHEMA = (
    f"({', '.join(f'Tensor? {name}' for name in _READ)}, "
    f"{', '.join(f'Tensor({alias}!)? {name}_out' for alias, name in zip('abcdef', _WRITTEN, strict=True))}, "
    "str layout_kv, int k_quant_mode, int v_quant_mode) -> ()"
)


def call(tensors: dict[str, Any], options: tuple[Any, ...]) -> None:
    if direct := _prepare.unless_watched(tensors, options):
        direct(tensors)
    else:
        _run_registered(tensors, *_checked_options(*options))


def _checked_options(layout: Any, k_mode: Any, v_mode: Any) -> tuple[str, tuple[int, int]]:
    modes = integer("k_quant_mode", k_mode, 0, _LAST_MODE), integer("v_quant_mode", v_mode, 0, _LAST_MODE)
    return layout_name("layout_kv", layout, PAGED), modes


@Prepared
def _prepare(signature: tuple[Any, ...], choice: Choice, *options: Any) -> Direct:
    specs, (layout, modes) = specs_of(signature), _checked_options(*options)
    problem = lower(specs, layout, modes)
    return direct_call(choice.load(specs["k"].device).cache_write(problem), specs, [], written_names(modes))


def _run_registered(tensors: dict[str, Tensor], layout: str, modes: tuple[int, int]) -> None:
    check_tensors(tensors)
    tracked = [name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]
    if tracked and tensors["k_cache"].dtype in QUANTISED_ELEMENTS:
        raise NotImplementedError(
            f"{tracked[0]} requires a gradient, which a quantised cache cannot carry: use torch.no_grad(), or detach it"
        )
    sides = [
        side for side in "kv" if f"{side}_cache" in tensors and tensors[f"{side}_cache"].dtype not in QUANTISED_ELEMENTS
    ]
    sources = [name for name, tensor in tensors.items() if may_need_gradient(tensor)]
    recorded = [side for side in sides if side in sources or f"{side}_cache" in sources]
    for side in recorded:
        check_writable(f"{side}_cache", tensors[f"{side}_cache"])
    written = written_names(modes)
    check_not_negated(tensors, written)
    with torch.no_grad():
        _operator(
            *[None if name in written else tensors.get(name) for name in _READ],
            *[tensors.get(name) if name in written else None for name in _WRITTEN],
            layout,
            *modes,
        )
    for side in recorded:
        record_write(tensors[f"{side}_cache"], tensors[side])


def _split(arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], str, tuple[int, int]]:
    *given, layout, k_mode, v_mode = arguments
    tensors = {name: tensor for name, tensor in zip((*_READ, *_WRITTEN), given, strict=True) if tensor is not None}
    return tensors, layout, (k_mode, v_mode)


def _real(*arguments: Any) -> None:
    tensors, layout, modes = _split(arguments)
    _prepare(tensors, (layout, *modes))(tensors)


def _fake(*arguments: Any) -> None:
    tensors, layout, modes = _split(arguments)
    lower({name: Spec.of(name, tensor) for name, tensor in tensors.items()}, layout, modes)
    for name in written_names(modes):
        if name in tensors:
            pin_offset(tensors[name])


_operator = define("write_kv_cache", _SCHEMA, _real, _fake)
