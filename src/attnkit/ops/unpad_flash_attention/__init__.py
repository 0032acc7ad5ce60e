"""`unpad_flash_attention`: the twelve attention types of Ascend's UnpadFlashAttention.

The first call of a kind checks the options (`options.py`), and lowers them and the tensors' shapes to an
`AttentionProblem` (`lower.py`, `storage.py`). The lengths are lists on the host, which change from call to call, so
they are checked against that problem and turned into tensors separately (`lengths.py`).
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, get_type_hints

import torch
from torch import Tensor

from attnkit import literals
from attnkit.backends import Choice
from attnkit.ops.checks import check_stored, integer
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, needs_dispatcher, present, register, specs_of
from attnkit.ops.unpad_flash_attention.lengths import HostLengths, LengthCounts, integers, is_empty, length_operands
from attnkit.ops.unpad_flash_attention.lower import lower
from attnkit.ops.unpad_flash_attention.options import UnpadOptions, checked_options
from attnkit.problem.view import Specs

_SCALES = ("logn", "qk_descale", "qk_offset", "pv_descale", "pv_offset", "p_scale")
_OPTIONAL = ("k", "v", "mask", "alibi_coeff", "block_table", *_SCALES)
_LISTS = ("k_tensor_list", "v_tensor_list", "k_share_tensor_list", "v_share_tensor_list")
_TENSORS = ("q", *_OPTIONAL)
_HOST = ("layer_id", *HostLengths._fields)
_SCHEMA_TYPES = {int: "SymInt", bool: "bool", float: "float", float | None: "float?", torch.dtype: "ScalarType"}
_SCHEMA = "(Tensor q, {}) -> Tensor".format(
    ", ".join(
        [f"Tensor? {name}" for name in (*_OPTIONAL, *_HOST)]
        + [f"Tensor[] {name}" for name in _LISTS]
        + [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(UnpadOptions).items()]
    )
)


def unpad_flash_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    type: literals.UnpadType = "encoder",
    layer_id: int | Tensor | None = None,
    mask: Tensor | None = None,
    alibi_coeff: Tensor | None = None,
    block_table: Tensor | None = None,
    logn: Tensor | None = None,
    qk_descale: Tensor | None = None,
    qk_offset: Tensor | None = None,
    pv_descale: Tensor | None = None,
    pv_offset: Tensor | None = None,
    p_scale: Tensor | None = None,
    head_size: int = 0,
    kv_head: int = 0,
    head_dim_v: int = 0,
    q_seq_len: Sequence[int] | Tensor | None = None,
    kv_seq_len: Sequence[int] | Tensor | None = None,
    batch_run_status: Sequence[int] | Tensor | None = None,
    tor: float | None = None,
    scale_type: literals.UnpadScaleType = "tor",
    is_clamp: bool = False,
    clamp_min: float = 0.0,
    clamp_max: float = 0.0,
    mask_type: literals.UnpadMaskType | None = None,
    is_triu_mask: bool = False,
    is_alibi_mask_sqrt: bool = False,
    alibi_left_align: bool = False,
    window_size: int = 0,
    cache_type: literals.UnpadCacheType = "norm",
    compress_head: bool = False,
    data_shape_type: literals.UnpadShapeType = "bsnd",
    quant_type: literals.UnpadQuantType = "undefined",
    out_data_type: literals.HalfDtype | int = "float16",
    k_tensor_list: Sequence[Tensor] | None = None,
    v_tensor_list: Sequence[Tensor] | None = None,
    k_share_tensor_list: Sequence[Tensor] | None = None,
    v_share_tensor_list: Sequence[Tensor] | None = None,
    kv_share_map: Sequence[int] | Tensor | None = None,
    kv_share_len: Sequence[int] | Tensor | None = None,
    razor_len: int = 0,
    pre_tokens: int = 0,
    next_tokens: int = 0,
    tile_q: int = 0,
    tile_kv: int = 0,
    text_q_len: int = 0,
    text_kv_len: int = 0,
) -> Tensor:
    """Compute attention over a batch of unpadded sequences. An enum takes our string, or upstream's number or name.

    Args:
        q: (T, H * D) or (T, H, D), sequences end to end; (B, H, Sq, D) for "bnsd" outside the decoder types.
        k: Ragged (Tk, Hk * D), padded ([L,] B, S, Hk * D) or paged (pages, page size, Hk * D), as the type says.
        v: Shaped like k but for its head size Dv. None for the MLA types, where it is k's first Dv channels.
        type: "nd", "dynamic_batch", "encoder", "alibi", "decoder", "dynamic_batch_decoder", "relay", "fp32", "mla",
            "mla_high_precision", "prefix_cache" or "razor_fusion".
        layer_id: The layer of a cache that has a layer axis.
        mask: Read only by the dense mask types and "alibi_compress_128".
        alibi_coeff: (H,) float32, for the compressed ALiBi forms.
        block_table: (B, W) pages of each sequence, for "prefix_cache".
        logn: A factor on the scores for each row; for each sequence in the decoder types and "relay".
        qk_descale: (H,) scale of q times that of k; for "dequant_fusion", (Hk * D,) scales of k.
        qk_offset: For "dequant_fusion": int32, added to k before its scale.
        pv_descale: (H,) scale of v; for "dequant_fusion", (Hk * Dv,).
        pv_offset: The same for v.
        p_scale: (H,) step of the int8 probabilities, for "qkv_offline".
        head_size: H, the number of query heads. Needed if q has two dimensions.
        kv_head: Hk; 0 takes it from k.
        head_dim_v: Dv; 0 takes it from v, or D for the MLA types.
        q_seq_len: Queries of each sequence: by default 1 when decoding, and otherwise `kv_seq_len`.
        kv_seq_len: Keys of each sequence, the new ones and any shared prefix included.
        batch_run_status: 0 skips a sequence, whose rows are then 0.
        tor: The softmax scale; 1 / sqrt(D) if None.
        scale_type: "tor", or "logn" or "logn_fp32" to apply `logn`.
        is_clamp: Clamp the scaled scores, before any mask.
        clamp_min: The lower bound of `is_clamp`.
        clamp_max: Its upper bound.
        mask_type: "none", "norm", "alibi", "look_ahead", "swa_norm", "swa_compress", "alibi_compress" with its
            "_sqrt", "_left_align" and "_128" forms, or "causal_mask". By default "norm" if there is a mask.
        is_triu_mask: Hide the keys after the diagonal, which is aligned to the bottom right.
        is_alibi_mask_sqrt: With "alibi" and `alibi_coeff`, take the square root of the distance.
        alibi_left_align: With those, take the key's position in place of the distance.
        window_size: Keys in a sliding window, the query's own included.
        cache_type: "norm", or "cycle" for a ring of `window_size` slots in the decoder types.
        compress_head: Let `kv_seq_len` have an entry for each KV head of each sequence.
        data_shape_type: "bsnd" or "bnsd".
        quant_type: "undefined"; "dequant_fusion" for an int8 cache; "qkv_offline" or "qkv_online" for int8 q, k and v.
        out_data_type: For an int8 q: float16 or bfloat16.
        k_tensor_list: In place of a padded k, a tensor for each sequence.
        v_tensor_list: The same for v.
        k_share_tensor_list: For "relay" (cascade attention), the keys of each shared prefix.
        v_share_tensor_list: Their values.
        kv_share_map: The prefix of each sequence, or -1.
        kv_share_len: Keys in each prefix.
        razor_len: For "razor_fusion", tokens in an image frame.
        pre_tokens: Within frames, a query sees the tiles of 128 keys that start less than this before its own tile.
        next_tokens: It also sees the tiles that start less than this after its own.
        tile_q: The number of frames of queries.
        tile_kv: The number of frames of keys.
        text_q_len: Queries after the frames, which see all keys.
        text_kv_len: Keys after the frames, which all queries see.

    Returns:
        A new tensor, shaped like q but for its head size Dv. Rows without a visible key are 0.

    Example:
        ```python
        q, k, v = torch.randn(30, 8, 64), torch.randn(30, 2, 64), torch.randn(30, 2, 64)
        out = attnkit.unpad_flash_attention(q, k, v, kv_seq_len=[20, 10], mask_type="causal_mask")
        ```
    """
    optional = k, v, mask, alibi_coeff, block_table, logn, qk_descale, qk_offset, pv_descale, pv_offset, p_scale
    tensors = {"q": q, **present(_OPTIONAL, optional)}
    lists = k_tensor_list, v_tensor_list, k_share_tensor_list, v_share_tensor_list
    tensors.update(_list_items(lists))
    lengths = q_seq_len, kv_seq_len, batch_run_status, kv_share_map, kv_share_len
    options = (
        *(type, mask_type, scale_type, quant_type, cache_type, data_shape_type, out_data_type),
        *(tor, clamp_min, clamp_max, is_clamp, is_triu_mask, is_alibi_mask_sqrt, alibi_left_align, compress_head),
        *(head_size, kv_head, head_dim_v, window_size),
        *(razor_len, pre_tokens, next_tokens, tile_q, tile_kv, text_q_len, text_kv_len),
    )
    if needs_dispatcher(tensors):
        return _run_registered(tensors, layer_id, lists, lengths, options)
    return _run_directly(tensors, layer_id, lengths, options)


def _run_directly(
    tensors: dict[str, Tensor], layer_id: Any, lengths: Sequence[Any], options: tuple[Any, ...]
) -> Tensor:
    given, tensors = HostLengths.of(lengths), _without_empty(tensors)
    has_layer_id = layer_id is not None and not is_empty(layer_id)
    direct, layers, operands_for = _prepare(tensors, (given.counts, has_layer_id, *options))
    tensors |= operands_for(given)
    if layers is not None:
        tensors |= _layer(tensors, layer_id if has_layer_id else 0, layers)
    return direct(tensors)


@Prepared
def _prepare(
    specs: Specs, choice: Choice, counts: LengthCounts, has_layer_id: bool, *given: Any
) -> tuple[Direct, int | None, Callable[[HostLengths], dict[str, Tensor]]]:
    options = checked_options(given, "mask" in specs)
    problem, out, layers = lower(specs, options, counts, has_layer_id)
    operands_for = partial(_recent, partial(length_operands, problem, options))
    run = choice.load(out.device).attention(problem)
    return direct_call(run, specs, [out]), layers, operands_for


@lru_cache(maxsize=8)
def _recent(make: Callable[..., dict[str, Tensor]], *lengths: Any) -> dict[str, Tensor]:
    """Remember the operands of recent lengths, which every layer of a model repeats. One small cache serves all."""
    return make(*lengths)


def _list_items(lists: Sequence[Any]) -> dict[str, Tensor]:
    """Make each tensor of the lists an operand of its own, with a name such as "k_tensor_list[3]"."""
    items = {}
    for name, given in zip(_LISTS, lists, strict=True):
        if given is None:
            continue
        if not isinstance(given, (list, tuple)):
            raise ValueError(f"{name} is of type {type(given).__name__}, but must be a list of tensors")
        for index, item in enumerate(given):
            items[f"{name}[{index}]"] = item
    return items


def _without_empty(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the empty tensors, which count as None. A call without queries or keys keeps its cache, for the shape."""
    if all(map(Tensor.numel, tensors.values())):
        return tensors
    has_cache = "k" in tensors and tensors["k"].dim() > 1 and "k_tensor_list[0]" not in tensors
    cache = ("k", "v", "block_table") if has_cache and (is_empty(tensors["q"]) or is_empty(tensors["k"])) else ()
    absent = [
        name for name in _OPTIONAL if is_empty(tensors.get(name)) and not (name in cache and tensors[name].dim() > 1)
    ]
    return {name: tensor for name, tensor in tensors.items() if name not in absent}


def _layer(tensors: dict[str, Tensor], layer_id: Any, layers: int) -> dict[str, Tensor]:
    """Return one layer of k and v."""
    if isinstance(layer_id, Tensor) and layer_id.numel() == 1:
        check_stored("layer_id", layer_id)
        layer_id = layer_id.item()
    layer, caches = integer("layer_id", layer_id, 0, layers - 1), [name for name in "kv" if name in tensors]
    for name in caches:
        check_stored(name, tensors[name])
    return {name: tensors[name][layer] for name in caches}


def _run_registered(
    tensors: dict[str, Tensor], layer_id: Any, lists: Sequence[Any], lengths: Sequence[Any], options: tuple[Any, ...]
) -> Tensor:
    """Call the registered operator. Host integers cross as tensors, so that a graph does not depend on them."""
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
    """Turn the registered operator's arguments into those of `_run_directly`."""
    lists_at = len(_TENSORS) + len(_HOST)
    layer_id, *lengths = arguments[len(_TENSORS) : lists_at]
    tensors = present(_TENSORS, arguments) | _list_items(arguments[lists_at : lists_at + len(_LISTS)])
    return tensors, layer_id, lengths, arguments[lists_at + len(_LISTS) :]


def _real(*arguments: Any) -> Tensor:
    return _run_directly(*_split(arguments))


def _fake(*arguments: Any) -> Tensor:
    tensors, layer_id, lengths, options = _split(arguments)
    for name, given in zip(_HOST, (layer_id, *lengths), strict=True):
        if given is not None and given.is_meta and not tensors["q"].is_meta:  # one is enough to send a call here
            raise ValueError(f"{name} is on meta, but q is on {tensors['q'].device}")
    tensors = _without_empty(tensors)
    queries, keys = (None if x is None or is_empty(x) else x.numel() for x in lengths[:2])
    has_layer_id = layer_id is not None and not is_empty(layer_id)
    counts = LengthCounts(queries, keys, long_keys=True)
    _, out, _ = lower(specs_of(tensors), checked_options(options, "mask" in tensors), counts, has_layer_id)
    return tensors["q"].new_empty(out.shape, dtype=out.dtype)


_operator = register("unpad_flash_attention", _SCHEMA, _real, _fake)
