"""`flash_attn`: softmax attention over padded, packed or paged tensors.

A call sorts its arguments into tensors and options. The first call of a kind checks the options (`options.py`), lowers
everything to an `AttentionProblem` (`lower.py`) and asks a backend for a kernel; later ones go straight to that kernel.
A call that a tracer watches goes through `torch.ops.attnkit.flash_attn` instead. The gradients are in `backward.py`.
"""

from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnkit.backends import Choice
from attnkit.literals import KvLayout, KvQuantMode, Layout, MaskMode, OutDtype, Precision, QueryQuantMode
from attnkit.ops.checks import integer, probability
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, fake_results, only_autograd_watches, present, register, specs_of
from attnkit.ops.flash_attn.backward import RULE, DirectAutograd
from attnkit.ops.flash_attn.compressed_mask import by_contents, may_be_explicit
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import (
    ARGUMENTS,
    ENCODING,
    LENGTHS,
    SCORES,
    TENSORS,
    FlashAttnOptions,
    checked_options,
    from_arguments,
    to_arguments,
)
from attnkit.ops.plan.result import Plan
from attnkit.ops.targets import fill_targets
from attnkit.problem.dropout import draw_seed
from attnkit.problem.view import Specs


class SharedKeywords(TypedDict, total=False):
    """The keywords of `flash_attn` that `compat.cann.flash_attn` passes on, for type checkers."""

    block_table: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_kv: Tensor | None
    seqused_q: Tensor | None
    seqused_kv: Tensor | None
    sinks: Tensor | None
    attn_mask: Tensor | None
    metadata: Plan | None
    mask_mode: MaskMode
    win_left: int
    win_right: int
    max_seqlen_q: int
    max_seqlen_kv: int
    softcap: float
    alibi_slopes: Tensor | None
    attn_bias: Tensor | None
    key_ranges: Tensor | None
    batch_invariant: bool
    out: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    k_offset: Tensor | None
    v_offset: Tensor | None
    k_quant_mode: KvQuantMode
    v_quant_mode: KvQuantMode
    q_scale: Tensor | None
    q_quant_mode: QueryQuantMode
    out_dtype: OutDtype | None
    q_rope: Tensor | None
    k_rope: Tensor | None
    dropout_p: float
    dropout_seed: Tensor | None
    precision: Precision | None
    key_indices: Tensor | None


class _Keywords(SharedKeywords, total=False):
    softmax_scale: float | None
    layout_q: Layout
    layout_kv: KvLayout | None
    layout_out: Layout | None


@overload
def flash_attn(
    q: Tensor, k: Tensor, v: Tensor, *, return_softmax_lse: Literal[False] = False, **options: Unpack[_Keywords]
) -> Tensor: ...
@overload
def flash_attn(
    q: Tensor, k: Tensor, v: Tensor, *, return_softmax_lse: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def flash_attn(
    q: Tensor, k: Tensor, v: Tensor, *, return_softmax_lse: bool, **options: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_kv: Tensor | None = None,
    sinks: Tensor | None = None,
    attn_mask: Tensor | None = None,
    metadata: Plan | None = None,
    softmax_scale: float | None = None,
    mask_mode: MaskMode = 0,
    win_left: int = -1,
    win_right: int = -1,
    max_seqlen_q: int = -1,
    max_seqlen_kv: int = -1,
    layout_q: Layout = "BSND",
    layout_kv: KvLayout | None = None,
    layout_out: Layout | None = None,
    return_softmax_lse: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    attn_bias: Tensor | None = None,
    key_ranges: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_offset: Tensor | None = None,
    v_offset: Tensor | None = None,
    k_quant_mode: KvQuantMode = 0,
    v_quant_mode: KvQuantMode = 0,
    q_scale: Tensor | None = None,
    q_quant_mode: QueryQuantMode = 0,
    out_dtype: OutDtype | None = None,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
    precision: Precision | None = None,
    key_indices: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute softmax(scale * q @ k^T) @ v over the keys that each query may see.

    Args:
        q: Queries, (B, Sq, Nq, D) by default; float16, bfloat16 or float32, with any strides.
        k: Keys, (B, Skv, Nkv, D) by default. Nq is a multiple of Nkv.
        v: Values, shaped like k but for their head size Dv.
        block_table: (B, W) pages of each sequence, for a paged cache.
        cu_seqlens_q: (B + 1,) where each sequence starts, for layout TND.
        cu_seqlens_kv: The same for keys.
        seqused_q: (B,) tokens in use of each sequence. The other rows of the result are 0.
        seqused_kv: The same for keys. Required for a paged cache.
        sinks: (Nq,) float32, an extra logit per head that has no value.
        attn_mask: ([B, [Nq,]] Sq, Skv); non-zero hides a key. In the causal and band modes, one of (2048, 2048) is
            Ascend's compressed mask, and is read only at 2048 tokens.
        metadata: A plan for these lengths and this mask, from `flash_attn_metadata`. Without one the call plans itself.
        softmax_scale: 1 / sqrt(D) if None.
        mask_mode: 0 or "none", 3 or "causal", 4 or "band". Aligned to the bottom right.
        win_left: How many keys before its own a query sees in a band; -1 for all.
        win_right: How many keys after its own a query sees in a band; -1 for all.
        max_seqlen_q: The longest query length, as a hint that never changes the result.
        max_seqlen_kv: The same for keys.
        layout_q: "BSND", "BNSD" or "TND".
        layout_kv: `layout_q`, or "PA_BBND" (the default with a `block_table`), "PA_BNBD" or "PA_NZ".
        layout_out: `layout_q`, or "BSND" for "BNSD" queries.
        return_softmax_lse: Also return the log of each row's sum; +inf for a row without keys.
        softcap: If c > 0, a score s becomes c * tanh(s / c).
        alibi_slopes: ([B,] Nq) float32; subtracts slope * |distance from the diagonal|.
        attn_bias: (B or 1, Nq or 1, Sq or 1, Skv), added to the scores.
        key_ranges: (B or 1, Sq or 1, 2); a query sees only keys first <= j < end.
        batch_invariant: Make each row's bits independent of the rest of the batch and of the thread count.
        out: A tensor to fill and return.
        k_scale: For a quantised k, which stands for (k + k_offset) * k_scale. Its shape depends on `k_quant_mode`.
        v_scale: The same for v.
        k_offset: Shaped like `k_scale`; only for an integer k.
        v_offset: The same for v.
        k_quant_mode: One scale for each: 0, tensor or channel; 1, token; 2, head; 3, token and head; 4, slot;
            5, slot and head; 6, token, head and 32 channels; 7, head and 256 tokens.
        v_quant_mode: The same for v.
        q_scale: The scale of an int8 or float8 q. Its shape depends on `q_quant_mode`.
        q_quant_mode: One scale for each: 0, tensor; 3, token and head; 7, head and 128 tokens.
        out_dtype: The result's dtype when q is quantised: float16, or by default bfloat16.
        q_rope: A second part of each query, laid out like q and never quantised.
        k_rope: The same for keys. q_rope @ k_rope^T is added to q @ k^T.
        dropout_p: The chance that a probability is zeroed. The others are divided by 1 - dropout_p.
        dropout_seed: One int64 on q's device, which fixes dropout's mask. By default PyTorch's generator draws it.
        precision: "int8" lets prefill on the CPU round q, k, v and the probabilities to 8 bits, which is faster.
        key_indices: int32 or int64, laid out like q: (B, Sq, 1 or Nkv, topk) by default. A query sees only the keys
            at these positions of its sequence, with any mask on top. The first -1 ends a list.

    Returns:
        `out`, or `(out, lse)` if `return_softmax_lse`. `lse` is float32, of shape (B, Nq, Sq), or (Nq, Tq) for TND.

    Example:
        ```python
        q, k, v = torch.randn(1, 512, 8, 64), torch.randn(1, 512, 2, 64), torch.randn(1, 512, 2, 64)
        out = attnkit.flash_attn(q, k, v, mask_mode="causal")
        ```
    """
    if type(max_seqlen_q) is not int or type(max_seqlen_kv) is not int or max_seqlen_q < -1 or max_seqlen_kv < -1:
        check_hint("max_seqlen_q", max_seqlen_q)
        check_hint("max_seqlen_kv", max_seqlen_kv)
    tensors = {"q": q, "k": k, "v": v}
    # A loop would take a tenth of a small call's time, so a decode step's tensors are spelt out, and the rest grouped.
    if block_table is not None:
        tensors["block_table"] = block_table
    if seqused_kv is not None:
        tensors["seqused_kv"] = seqused_kv
    if not (cu_seqlens_q is cu_seqlens_kv is seqused_q is None):
        tensors.update(present(LENGTHS, (block_table, cu_seqlens_q, cu_seqlens_kv, seqused_q, seqused_kv)))
    if not (sinks is attn_mask is alibi_slopes is attn_bias is key_ranges is out is None):
        tensors.update(present((*SCORES, "out"), (sinks, attn_mask, alibi_slopes, attn_bias, key_ranges, out)))
    if not (q_scale is k_scale is v_scale is k_offset is v_offset is q_rope is k_rope is None):
        tensors.update(present(ENCODING, (q_scale, k_scale, v_scale, k_offset, v_offset, q_rope, k_rope)))
    if key_indices is not None:
        tensors["key_indices"] = key_indices
    if metadata is not None:
        if not isinstance(metadata, Plan):
            raise ValueError(f"metadata is of type {type(metadata).__name__}, but must be an attnkit.Plan")
        tensors["metadata"] = metadata._recipe
    if dropout_seed is not None:
        tensors["dropout_seed"] = dropout_seed
    elif (type(dropout_p) is not float or dropout_p) and probability("dropout_p", dropout_p):
        check_tensors(tensors)
        tensors["dropout_seed"] = draw_seed(q.device)
    options = (
        mask_mode, win_left, win_right, layout_q, layout_kv, layout_out, softmax_scale, softcap, return_softmax_lse,
        batch_invariant, q_quant_mode, k_quant_mode, v_quant_mode, out_dtype, dropout_p, precision,
    )  # fmt: skip
    direct = _prepare.unless_watched(tensors, options)
    return direct(tensors) if direct else _run_watched(tensors, options)


_KEYWORDS = flash_attn.__kwdefaults__ or {}
_STATISTICS = {name: _KEYWORDS.get(name) for name in FlashAttnOptions._fields}
_STATISTICS |= {"return_softmax_lse": True, "max_and_sum": True}
_TENSORS = frozenset(TENSORS)


def flash_attn_with_statistics(**keywords: Any) -> tuple[Tensor, Tensor]:
    """Run `flash_attn`, and return `out` and the online softmax's statistics, which have no gradient.

    They are shaped like the lse, with one more axis for `row_max` and `row_sum`. Dropout needs a `dropout_seed`.
    """
    tensors = {name: x for name, x in keywords.items() if x is not None and name in _TENSORS}
    options = tuple([keywords.get(name, default) for name, default in _STATISTICS.items()])
    direct = _prepare.unless_watched(tensors, options)
    return direct(tensors) if direct else _run_watched(tensors, options)


def check_hint(name: str, hint: Any) -> None:
    if not isinstance(hint, Tensor):  # as from `lengths.max()`: reading it would wait for the device, and for nothing
        integer(name, hint, least=-1)


@Prepared
def _prepare(specs: Specs, choice: Choice, *options: Any) -> Direct:
    problem, results = lower(specs, checked_options(options, "block_table" in specs))
    backend = choice.load(specs["q"].device)
    if may_be_explicit(problem, specs):
        return direct_call(by_contents(backend.attention, problem, specs["attn_mask"]), specs, results)
    return direct_call(backend.attention(problem), specs, results)


def _run_watched(tensors: dict[str, Tensor], options: tuple[Any, ...]) -> Any:
    """Run a call that autograd or a tracer must see. It changes no argument, so `out` is filled by a copy."""
    if "out" not in tensors and only_autograd_watches(tensors):
        return DirectAutograd.apply(_prepare, tuple(tensors), options, *tensors.values())
    check_tensors(tensors)
    checked = checked_options(options, "block_table" in tensors)
    if torch.jit.is_tracing():  # a trace serves other lengths than a plan
        tensors.pop("metadata", None)
    result, lse = _operator(*to_arguments(tensors, checked))
    out = fill_targets(tensors, {"out": result})["out"]
    return (out, lse) if checked.return_softmax_lse else out


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = from_arguments(arguments)
    results = _prepare(tensors, options)(tensors)
    return results if isinstance(results, tuple) else (results, _no_lse(results))


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = from_arguments(arguments)
    _, results = lower(specs_of(tensors), checked_options(options, "block_table" in tensors))
    out, *lse = fake_results(tensors["q"], results)
    return out, lse[0] if lse else _no_lse(out)


def _no_lse(out: Tensor) -> Tensor:
    return out.new_empty(0, dtype=torch.float32)


_operator = register("flash_attn", f"({ARGUMENTS}) -> (Tensor, Tensor)", _real, _fake, RULE)
