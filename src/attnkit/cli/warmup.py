"""`attnkit warmup`: fill the compile cache by making small calls that between them need every kernel of a model.

Only the dtype and the shape of the heads choose a kernel, never a length, so the model's config is all that is read.
"""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

import rich
import torch
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import attnkit
from attnkit.backends import current_choice
from attnkit.cli.options import checked_isa
from attnkit.literals import WeightDtype
from attnkit.ops.checks import FLOATS, one_of
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.runtime import cache
from attnkit.samples import dtype_name

_DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}
_PREFILL_TOKENS = 80  # more rows than the decode kernel takes
_SCANNED_QUERIES = 1024  # enough for a mask to be summed up in a block map
_WIDTH = 64
_LIST_LENGTHS = ("index_topk", "index_topk_blocks", "indexer_budget")  # by which a sparse model is known
_LINEAR_TOKENS, _LINEAR_WIDTH = (1, 2, 20, _PREFILL_TOKENS), 256  # a count for each kernel of `linear`


class HeadShape(NamedTuple):
    q_heads: int
    kv_heads: int
    size: int
    rotary: int = 0
    """The number of rotary channels that latent attention adds to each key."""


class ModelShape(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    heads: tuple[HeadShape, ...]
    has_indexer: bool = False


_COMMON = HeadShape(8, 2, 64)
ANY_MODEL = ModelShape(FLOATS, (_COMMON, HeadShape(2, 1, 512, rotary=64)), has_indexer=True)


def warmup(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A Hugging Face name or a folder. Only its config is read.",
            show_default="any model",
        ),
    ] = None,
    dtype_names: Annotated[
        list[str] | None,
        typer.Option(
            "--dtype", metavar="NAME", help=f"{one_of(_DTYPES)}. Repeatable.", show_default="the model's, or all three"
        ),
    ] = None,
    training: Annotated[bool, typer.Option("--training", help="Also the backward passes and dropout.")] = False,
    quantised: Annotated[
        bool, typer.Option("--quantised", help="Also int8 and int4 weights, and int8 prefill.")
    ] = False,
) -> None:
    """Compile a model's CPU kernels now, so that its first call does not wait for them."""
    isa, dtypes = checked_isa(current_choice().isa, "ATTNKIT_ISA"), list(map(_dtype, dict.fromkeys(dtype_names or ())))
    model, folder = ANY_MODEL if name is None else read_model(name), _writable_cache()
    dtypes = dtypes or list(model.dtypes)
    steps = [step for dtype in dtypes for step in small_calls(model, dtype, training, quantised)]
    before, start = _kernels(folder), time.perf_counter()
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns) as progress, attnkit.backend("cpu"):
        task = progress.add_task("", total=len(steps))
        for title, call in steps:
            progress.update(task, description=title)
            call()
            progress.advance(task)
        progress.update(task, description=f"{', '.join(dtype_name(dtype) for dtype in dtypes)} on {isa}")
    summary = f"Compiled {len(_kernels(folder) - before)} kernels in {time.perf_counter() - start:.0f} s, into {folder}"
    rich.get_console().print(summary, markup=False, highlight=False, soft_wrap=True)


def _dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise typer.BadParameter(f"{name!r} is not {one_of(_DTYPES)}", param_hint="--dtype")
    return _DTYPES[name]


def _writable_cache() -> Path:
    """Return the compile cache's folder. A call can do without it, but a warm-up would be for nothing."""
    try:
        folder = cache.create()
    except OSError as error:
        problem = f"cannot write to {cache.directory()}: {error.strerror or error}"
        raise typer.BadParameter(problem, param_hint="ATTNKIT_CACHE_DIR") from None
    if not os.access(folder, os.W_OK):
        raise typer.BadParameter(f"cannot write to {folder}", param_hint="ATTNKIT_CACHE_DIR")
    return folder


def _kernels(folder: Path) -> set[tuple[Path, int]]:
    """Return the cached kernels with their times, so that a damaged file that was replaced counts as new."""
    return {(path, path.stat().st_mtime_ns) for path in folder.glob("*.kernel")}


def read_model(name: str) -> ModelShape:
    """Return what decides a model's kernels, from its config alone."""
    if not find_spec("transformers"):
        why = "reading it needs transformers: pip install 'attnkit[transformers]', or leave it out to serve any model"
        raise typer.BadParameter(why, param_hint="MODEL")
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the JSON parser and each configuration's checks raise classes of their own
        raise typer.BadParameter(f"cannot read the config of {name}: {error}", param_hint="MODEL") from None
    parts = list(_sub_configs(config))
    dtype = next((part.dtype for part in parts if part.dtype in FLOATS), torch.float32)
    stated = [heads for part in parts for heads in _heads_in(part) if heads.size + heads.rotary <= MAX_HEAD_SIZE]
    has_indexer = any(getattr(part, name, None) for part in parts for name in _LIST_LENGTHS)
    # Some layers' heads go by other names, as in vision towers. Common heads need the same kernels as those.
    return ModelShape((dtype,), tuple(dict.fromkeys([_COMMON, *stated])), has_indexer)


def _sub_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _sub_configs(part)


def _heads_in(config: Any) -> Iterator[HeadShape]:
    """Yield the shapes of the heads that one config states. Latent attention has several."""

    def number(name: str) -> int:
        value = vars(config).get(config.attribute_map.get(name, name))
        return value if isinstance(value, int) and value > 0 else 0

    if queries := number("num_attention_heads"):
        keys = number("num_key_value_heads") or queries
        if size := number("head_dim") or number("hidden_size") // queries:
            yield HeadShape(queries, queries if queries % keys else keys, size)
        if latent := number("kv_lora_rank"):
            yield HeadShape(queries, 1, latent, number("qk_rope_head_dim"))
            if expanded := min(number("qk_nope_head_dim") + number("qk_rope_head_dim"), number("v_head_dim")):
                yield HeadShape(queries, queries, expanded)


def small_calls(
    model: ModelShape, dtype: torch.dtype, training: bool, quantised: bool
) -> list[tuple[str, Callable[[], None]]]:
    """Return the calls that compile the kernels of a model in one dtype, each with a title."""
    steps = {
        "linear layers": partial(_multiply, dtype),
        "prefill": partial(_attend, model, dtype, _PREFILL_TOKENS),
        "decode": partial(_attend, model, dtype, 1),
        "masks and biases": partial(_modify_scores, model, dtype),
        "cache writes": partial(_write_cache, dtype),
        "rotary embedding and activations": partial(_rotate_and_gate, dtype, training),
        "norms": partial(_normalise, dtype),
        "norms in float32": partial(_normalise, torch.float32),  # some models keep their residuals in it
    }
    if model.has_indexer:
        steps["the lightning indexer"] = partial(_index, dtype)
        steps["sparse attention"] = partial(_attend_to_lists, model, dtype, training)
    if quantised:
        steps["quantised weights"] = partial(_multiply_quantised, dtype)
        steps["int8 prefill"] = partial(_attend, model, dtype, _PREFILL_TOKENS, precision="int8")
    if training:
        steps["attention's gradients and dropout"] = partial(_train_attention, model, dtype)
        steps["norms' gradients"] = partial(_train_norms, dtype)
    return [(f"{dtype_name(dtype)}: {title}", step) for title, step in steps.items()]


def _multiply(dtype: torch.dtype) -> None:
    """A weight may be stored transposed, and an odd number of channels cannot be multiplied in pairs."""
    for tokens, width in product(_LINEAR_TOKENS, (_LINEAR_WIDTH, _LINEAR_WIDTH + 1)):
        x, weight = torch.zeros(tokens, width, dtype=dtype), torch.zeros(width, width, dtype=dtype)
        attnkit.linear(x, weight, x[0])
        attnkit.linear(x, weight.T, x[0])


def _multiply_quantised(dtype: torch.dtype) -> None:
    for stored, tokens in product(get_args(WeightDtype), _LINEAR_TOKENS):
        weight, scale = attnkit.quantise_weight(torch.ones(_LINEAR_WIDTH, _LINEAR_WIDTH, dtype=dtype), stored)
        attnkit.linear(torch.zeros(tokens, _LINEAR_WIDTH, dtype=dtype), weight, weight_scale=scale)


def _attend(model: ModelShape, dtype: torch.dtype, queries: int, **options: Any) -> None:
    for heads in model.heads:
        like_q = partial(torch.zeros, 1, queries, heads.q_heads, dtype=dtype)
        like_k = partial(torch.zeros, 1, _PREFILL_TOKENS, heads.kv_heads, dtype=dtype)
        q, k, v = like_q(heads.size), like_k(heads.size), like_k(heads.size)
        q_rope, k_rope = (like_q(heads.rotary), like_k(heads.rotary)) if heads.rotary else (None, None)
        attnkit.flash_attn(q, k, v, q_rope=q_rope, k_rope=k_rope, mask_mode="causal", **options)


def _attend_to_lists(model: ModelShape, dtype: torch.dtype, training: bool) -> None:
    """Long lists of many queries may become a dense mask."""
    every_key = torch.arange(_PREFILL_TOKENS, dtype=torch.int32)
    for queries, topk in ((1, 1), (_PREFILL_TOKENS, _PREFILL_TOKENS)):
        lists = every_key[:topk].expand(1, queries, 1, -1)
        _attend(model, dtype, queries, key_indices=lists)
        if training:
            x = torch.zeros(1, _PREFILL_TOKENS, 1, _WIDTH, dtype=dtype, requires_grad=True)
            _backward(attnkit.flash_attn(x[:, :queries], x, x, key_indices=lists))


def _modify_scores(model: ModelShape, dtype: torch.dtype) -> None:
    for_each_key = partial(torch.zeros, 1, 1, 1, _PREFILL_TOKENS)
    for mask_dtype in (torch.bool, torch.int8, torch.uint8):
        _attend(model, dtype, _SCANNED_QUERIES, attn_mask=for_each_key(dtype=mask_dtype))
    for bias_dtype in (*FLOATS, torch.float64):
        _attend(model, dtype, _SCANNED_QUERIES, attn_bias=for_each_key(dtype=bias_dtype))


def _index(dtype: torch.dtype) -> None:
    """Models find their indexer's scores in their own dtype, or in float32."""
    for x in (torch.zeros(1, 1, 1, _WIDTH, dtype=each) for each in (dtype, torch.float32)):
        attnkit.lightning_indexer(x, x, x[..., 0], topk=1)


def _train_attention(model: ModelShape, dtype: torch.dtype) -> None:
    """A bias that is broadcast sums its gradient in float64, and so has a kernel of its own."""
    for heads, queries in product(model.heads, (1, _PREFILL_TOKENS)):
        q = torch.zeros(1, queries, heads.q_heads, heads.size, dtype=dtype, requires_grad=True)
        k = torch.zeros(1, _PREFILL_TOKENS, heads.kv_heads, heads.size, dtype=dtype)
        for bias_heads in (1, heads.q_heads):
            bias = torch.zeros(1, bias_heads, queries, _PREFILL_TOKENS, dtype=dtype, requires_grad=True)
            _backward(attnkit.flash_attn(q, k, k, attn_bias=bias, dropout_p=0.5))


def _train_norms(dtype: torch.dtype) -> None:
    for x_dtype, weight_dtype in ((dtype, dtype), (dtype, torch.float32), (torch.float32, torch.float32)):
        x = torch.zeros(2, _WIDTH, dtype=x_dtype, requires_grad=True)
        weight = torch.ones(_WIDTH, dtype=weight_dtype, requires_grad=True)
        _backward(attnkit.rms_norm(x, weight))
        _backward(attnkit.layer_norm(x, weight))


def _backward(result: torch.Tensor) -> None:
    """Pass back a dense gradient, and a broadcast one, such as that of a sum."""
    result.backward(torch.zeros_like(result), retain_graph=True)
    result.sum().backward()


def _write_cache(dtype: torch.dtype) -> None:
    token, (k_cache, v_cache) = torch.zeros(1, 1, _WIDTH, dtype=dtype), torch.zeros(2, 1, 1, 1, _WIDTH, dtype=dtype)
    attnkit.write_kv_cache(token, token, k_cache, v_cache, torch.tensor([0]))


def _rotate_and_gate(dtype: torch.dtype, training: bool) -> None:
    """Models keep their tables in their own dtype, or in float32."""
    x = torch.zeros(1, 1, 1, _WIDTH, dtype=dtype, requires_grad=training)
    for table_dtype in (dtype, torch.float32):
        table = torch.zeros(1, _WIDTH, dtype=table_dtype)
        attnkit.rope(x, x, table, table)
    gated = attnkit.swiglu(x, x)
    if training:
        _backward(gated)


def _normalise(dtype: torch.dtype) -> None:
    """Call both norm kernels: a weighted RMSNorm has its own, and all other norms share one."""
    x = torch.zeros(1, _WIDTH, dtype=dtype)
    attnkit.layer_norm(x)
    for weight_dtype in (dtype, torch.float32):
        attnkit.rms_norm(x, torch.ones(_WIDTH, dtype=weight_dtype))
