"""Running `unpad_flash_attention`, directly or as `torch.ops.attnkit.unpad_flash_attention`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, get_type_hints

import torch
from torch import Tensor

from attnkit.backends import Choice, Run, current_choice
from attnkit.ops.checks import integer, is_integer
from attnkit.ops.dispatch import check_tensors, present, register, signature
from attnkit.ops.unpad_flash_attention.lengths import Counts, Lengths, length_operands
from attnkit.ops.unpad_flash_attention.lower import Lowered, lower
from attnkit.ops.unpad_flash_attention.options import Options, checked_options

_SCALES = ("logn", "qk_descale", "qk_offset", "pv_descale", "pv_offset", "p_scale")
OPTIONAL = ("k", "v", "mask", "alibi_coeff", "block_table", *_SCALES)
LISTS = ("k_tensor_list", "v_tensor_list", "k_share_tensor_list", "v_share_tensor_list")
_TENSORS = ("q", *OPTIONAL)
_HOST = ("layer_id", *Lengths._fields)
_SCHEMA_TYPES = {int: "SymInt", bool: "bool", float: "float", float | None: "float?", torch.dtype: "ScalarType"}
_SCHEMA = "(Tensor q, {}) -> Tensor".format(
    ", ".join(
        [f"Tensor? {name}" for name in (*OPTIONAL, *_HOST)]
        + [f"Tensor[] {name}" for name in LISTS]
        + [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(Options).items()]
    )
)


def list_items(lists: Sequence[Any]) -> dict[str, Tensor]:
    """Each tensor of a list is an operand of its own, such as "k_tensor_list[3]"."""
    items = {}
    for name, given in zip(LISTS, lists, strict=True):
        if not isinstance(given, list | tuple | None):
            raise ValueError(f"{name} is of type {type(given).__name__}, but must be a list of tensors")
        for index, item in enumerate(given or ()):
            items[f"{name}[{index}]"] = item
    return items


def _without_empty(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tensor without elements counts as None, unless it has the shape of a cache or a table that is just empty."""
    kept = ("q",) if "k_tensor_list[0]" in tensors else ("q", "k", "v", "block_table")
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.numel() or name[-1] == "]" or (name in kept and _is_just_empty(name, tensors))
    }


def _is_just_empty(name: str, tensors: dict[str, Tensor]) -> bool:
    if name in ("q", "k"):
        return name == "q" or tensors["k"].dim() > 1
    return tensors[name].dim() > 1 and any(0 in tensors[other].shape for other in ("q", "k") if other in tensors)


def run_directly(tensors: dict[str, Tensor], layer_id: Any, lengths: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    given, tensors = Lengths.of(lengths), _without_empty(tensors)
    has_layer_id = layer_id is not None and not (isinstance(layer_id, Tensor) and layer_id.numel() == 0)
    try:
        run, lowered, checked = _prepare(signature(tensors), given.counts, has_layer_id, current_choice(), *options)
    except TypeError:
        checked_options(options, "mask" in tensors)  # names the option that could not be hashed
        raise
    tensors |= length_operands(given, lowered.problem, checked)
    if lowered.layers is not None:
        layer = integer("layer_id", _only_entry(layer_id) if has_layer_id else 0, 0, lowered.layers - 1)
        tensors |= {name: tensors[name][layer] for name in "kv" if name in tensors}
    tensors["out"] = out = tensors["q"].new_empty(lowered.out.shape, dtype=lowered.out.dtype)
    run(tensors)
    return out


def _only_entry(layer_id: Any) -> Any:
    return layer_id.item() if isinstance(layer_id, Tensor) and layer_id.numel() == 1 else layer_id


@lru_cache(maxsize=256, typed=True)
def _prepare(
    signature: tuple[Any, ...], counts: Counts, has_layer_id: bool, choice: Choice, *given: Any
) -> tuple[Run, Lowered, Options]:
    options = checked_options(given, any(fields[0] == "mask" for fields in signature))
    lowered = lower(signature, options, counts, has_layer_id)
    return choice.load(lowered.out.device).attention(lowered.problem), lowered, options


def run_registered(
    tensors: dict[str, Tensor], layer_id: Any, lists: Sequence[Any], lengths: Sequence[Any], options: tuple[Any, ...]
) -> Tensor:
    """Host integers cross as tensors, so that a graph does not depend on them."""
    check_tensors(tensors)
    if layer_id is not None and not isinstance(layer_id, Tensor):
        layer_id = [layer_id]
    return _operator(
        *[tensors.get(name) for name in _TENSORS],
        *[_as_tensor(name, x) for name, x in zip(_HOST, (layer_id, *lengths), strict=True)],
        *[list(given or ()) for given in lists],
        *checked_options(options, "mask" in tensors and tensors["mask"].numel() > 0),
    )


def _as_tensor(name: str, given: Any) -> Tensor | None:
    if given is None or isinstance(given, Tensor):
        return given
    listed = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(listed, list | tuple | range) or not all(is_integer(entry) for entry in listed):
        raise ValueError(f"{name} is {given!r}, but must hold integers")
    return torch.tensor(listed, dtype=torch.int64, device="cpu")


def _split(arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], Any, Sequence[Any], tuple[Any, ...]]:
    """The arguments of `run_directly`."""
    lists_at = len(_TENSORS) + len(_HOST)
    layer_id, *lengths = arguments[len(_TENSORS) : lists_at]
    tensors = present(_TENSORS, arguments) | list_items(arguments[lists_at : lists_at + len(LISTS)])
    return tensors, layer_id, lengths, arguments[lists_at + len(LISTS) :]


def _real(*arguments: Any) -> Tensor:
    return run_directly(*_split(arguments))


def _fake(*arguments: Any) -> Tensor:
    tensors, layer_id, lengths, options = _split(arguments)
    tensors = _without_empty(tensors)
    queries, keys = (None if x is None else x.numel() for x in lengths[:2])
    has_layer_id = layer_id is not None and layer_id.numel() > 0
    counts = Counts(queries, keys, long_keys=True)
    out = lower(signature(tensors), checked_options(options, "mask" in tensors), counts, has_layer_id).out
    return tensors["q"].new_empty(out.shape, dtype=out.dtype)


_operator = register("unpad_flash_attention", _SCHEMA, _real, _fake)
