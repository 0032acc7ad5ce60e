"""Running `unpad_flash_attention`, directly or as `torch.ops.attnkit.unpad_flash_attention`."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, get_type_hints

import torch
from torch import Tensor

from attnkit.backends import Choice
from attnkit.ops.checks import check_stored, integer
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, present, register, signature, specs_of
from attnkit.ops.unpad_flash_attention.length_operands import length_operands
from attnkit.ops.unpad_flash_attention.lengths import Counts, Lengths, integers, is_empty
from attnkit.ops.unpad_flash_attention.lower import lower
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
        if given is None:
            continue
        if not isinstance(given, (list, tuple)):
            raise ValueError(f"{name} is of type {type(given).__name__}, but must be a list of tensors")
        for index, item in enumerate(given):
            items[f"{name}[{index}]"] = item
    return items


def _without_empty(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors without elements count as None. But a call without queries or keys still has the shape of its cache."""
    if all(map(Tensor.numel, tensors.values())):
        return tensors
    has_cache = "k" in tensors and tensors["k"].dim() > 1 and "k_tensor_list[0]" not in tensors
    cache = ("k", "v", "block_table") if has_cache and (is_empty(tensors["q"]) or is_empty(tensors["k"])) else ()
    absent = [
        name for name in OPTIONAL if is_empty(tensors.get(name)) and not (name in cache and tensors[name].dim() > 1)
    ]
    return {name: tensor for name, tensor in tensors.items() if name not in absent}


def run_directly(tensors: dict[str, Tensor], layer_id: Any, lengths: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    given, tensors = Lengths.of(lengths), _without_empty(tensors)
    has_layer_id = layer_id is not None and not is_empty(layer_id)
    direct, layers, operands_for = _prepare(tensors, (given.counts, has_layer_id, *options))
    tensors |= operands_for(given)
    if layers is not None:
        tensors |= _layer(tensors, layer_id if has_layer_id else 0, layers)
    return direct(tensors)


def _layer(tensors: dict[str, Tensor], layer_id: Any, layers: int) -> dict[str, Tensor]:
    """Of k and v."""
    if isinstance(layer_id, Tensor) and layer_id.numel() == 1:
        check_stored("layer_id", layer_id)
        layer_id = layer_id.item()
    layer, caches = integer("layer_id", layer_id, 0, layers - 1), [name for name in "kv" if name in tensors]
    for name in caches:
        check_stored(name, tensors[name])
    return {name: tensors[name][layer] for name in caches}


@Prepared
def _prepare(
    signature: tuple[Any, ...], choice: Choice, counts: Counts, has_layer_id: bool, *given: Any
) -> tuple[Direct, int | None, Callable[[Lengths], dict[str, Tensor]]]:
    specs = specs_of(signature)
    options = checked_options(given, "mask" in specs)
    lowered = lower(signature, options, counts, has_layer_id)
    operands_for = partial(_recent, partial(length_operands, lowered.problem, options))
    run = choice.load(lowered.out.device).attention(lowered.problem)
    return direct_call(run, specs, [lowered.out]), lowered.layers, operands_for


@lru_cache(maxsize=8)
def _recent(make: Callable[..., dict[str, Tensor]], *lengths: Any) -> dict[str, Tensor]:
    """Every layer of a model comes with the same lengths. One cache serves all shapes, so that little is kept."""
    return make(*lengths)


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
        *checked_options(options, "mask" in tensors and not is_empty(tensors["mask"])),
    )


def _as_tensor(name: str, given: Any) -> Tensor | None:
    if isinstance(given, Tensor):
        check_tensors({name: given})
        return given
    if torch.jit.is_tracing() and isinstance(given, (list, tuple)) and any(isinstance(x, Tensor) for x in given):
        return torch.stack([x if isinstance(x, Tensor) else torch.full((), x) for x in given])  # sizes, which vary
    listed = given if torch.compiler.is_dynamo_compiling() else integers(name, given)  # which Dynamo cannot trace
    return None if listed is None else torch.tensor(listed, dtype=torch.int64, device="cpu")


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
    for name, given in zip(_HOST, (layer_id, *lengths), strict=True):
        if given is not None and given.is_meta and not tensors["q"].is_meta:  # one is enough to send a call here
            raise ValueError(f"{name} is on meta, but q is on {tensors['q'].device}")
    tensors = _without_empty(tensors)
    queries, keys = (None if x is None or is_empty(x) else x.numel() for x in lengths[:2])
    has_layer_id = layer_id is not None and not is_empty(layer_id)
    counts = Counts(queries, keys, long_keys=True)
    out = lower(signature(tensors), checked_options(options, "mask" in tensors), counts, has_layer_id).out
    return tensors["q"].new_empty(out.shape, dtype=out.dtype)


_operator = register("unpad_flash_attention", _SCHEMA, _real, _fake)
