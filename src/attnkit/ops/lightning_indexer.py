"""`lightning_indexer`, which lowers to an `IndexerProblem`. Its lengths, layouts and masks are `flash_attn`'s."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnkit.backends import Choice
from attnkit.literals import KvLayout, Layout, MaskMode
from attnkit.ops import layouts
from attnkit.ops.checks import FLOATS, bad_shape, check_dtype, check_shape, flag, integer
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, fake_results, missing_gradient, present, register, specs_of, split
from attnkit.ops.flash_attn import check_hint
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import LENGTHS, FlashAttnOptions, checked_layouts, checked_mask
from attnkit.problem.attention import MAX_LENGTH
from attnkit.problem.indexer import IndexerProblem
from attnkit.problem.view import Addressing, Spec, Specs, View

_REQUIRED, _OPTIONAL = ("q", "k", "weights"), (*LENGTHS, "key_ranges")
_TENSORS = (*_REQUIRED, *_OPTIONAL)


class _Keywords(TypedDict, total=False):
    block_table: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_kv: Tensor | None
    seqused_q: Tensor | None
    seqused_kv: Tensor | None
    key_ranges: Tensor | None
    mask_mode: MaskMode
    win_left: int
    win_right: int
    max_seqlen_q: int
    max_seqlen_kv: int
    layout_q: Layout
    layout_kv: KvLayout | None


@overload
def lightning_indexer(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    topk: int,
    return_scores: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Tensor: ...
@overload
def lightning_indexer(
    q: Tensor, k: Tensor, weights: Tensor, *, topk: int, return_scores: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def lightning_indexer(
    q: Tensor, k: Tensor, weights: Tensor, *, topk: int, return_scores: bool, **options: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def lightning_indexer(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    topk: int,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_kv: Tensor | None = None,
    key_ranges: Tensor | None = None,
    mask_mode: MaskMode = 0,
    win_left: int = -1,
    win_right: int = -1,
    max_seqlen_q: int = -1,
    max_seqlen_kv: int = -1,
    layout_q: Layout = "BSND",
    layout_kv: KvLayout | None = None,
    return_scores: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Find each query's best `topk` visible keys, by the sum over heads of weights * relu(q . k), in float32.

    Args:
        q: Queries, (B, S, H, D) by default; float16, bfloat16 or float32, with any strides.
        k: Keys of q's dtype, with one head: (B, Skv, 1, D) by default.
        weights: q's shape without D, in float32 or q's dtype. They may be negative.
        topk: The length of each list. It may exceed the number of keys.
        block_table: (B, W) pages of each sequence, for a paged cache.
        cu_seqlens_q: (B + 1,) where each sequence starts, for layout TND.
        cu_seqlens_kv: The same for keys.
        seqused_q: (B,) tokens in use of each sequence. The other rows of the result are -1.
        seqused_kv: The same for keys. Required for a paged cache.
        key_ranges: (B or 1, S or 1, 2); a query sees only keys first <= j < end.
        mask_mode: 0 or "none", 3 or "causal", 4 or "band". Aligned to the bottom right.
        win_left: How many keys before its own a query sees in a band; -1 for all.
        win_right: How many keys after its own a query sees in a band; -1 for all.
        max_seqlen_q: The longest query length, as a hint that never changes the result.
        max_seqlen_kv: The same for keys.
        layout_q: "BSND", "BNSD" or "TND".
        layout_kv: `layout_q`, or "PA_BBND" (the default with a `block_table`), "PA_BNBD" or "PA_NZ".
        return_scores: Also return the listed keys' scores. A backward pass through them raises.

    Returns:
        `indices`, or `(indices, scores)` if `return_scores`. `indices` is int32, of shape (B, S, 1, topk), or
        (T, 1, topk) for TND. It holds positions within the sequence, best first and the earlier of equals first, and
        then -1. A NaN score ranks first, as in `torch.topk`. `scores` is float32, and -inf beside a -1.

    Example:
        ```python
        q, k, weights = torch.randn(1, 512, 4, 64), torch.randn(1, 512, 1, 64), torch.randn(1, 512, 4)
        indices = attnkit.lightning_indexer(q, k, weights, topk=64, mask_mode="causal")
        ```
    """
    check_hint("max_seqlen_q", max_seqlen_q)
    check_hint("max_seqlen_kv", max_seqlen_kv)
    optional = block_table, cu_seqlens_q, cu_seqlens_kv, seqused_q, seqused_kv, key_ranges
    tensors = {"q": q, "k": k, "weights": weights, **present(_OPTIONAL, optional)}
    given = topk, mask_mode, win_left, win_right, layout_q, layout_kv, return_scores
    if direct := _prepare.unless_watched(tensors, given):
        return direct(tensors)
    check_tensors(tensors)
    options = _checked_options(given, "block_table" in tensors)
    if not options.return_scores:  # indices have no gradient, so autograd need record nothing
        q, k, weights = q.detach(), k.detach(), weights.detach()
    indices, scores = _operator(q, k, weights, *optional, *options)
    return (indices, scores) if options.return_scores else indices


class _Options(NamedTuple):
    """The options of a call, in the order of the operator's schema."""

    topk: int
    mask_mode: int
    win_left: int
    win_right: int
    layout_q: str
    layout_kv: str
    return_scores: bool


def _checked_options(given: tuple[Any, ...], paged: bool) -> _Options:
    raw = _Options(*given)
    return _Options(
        integer("topk", raw.topk, 1, MAX_LENGTH),
        *checked_mask(raw.mask_mode, raw.win_left, raw.win_right),
        *checked_layouts(raw.layout_q, raw.layout_kv, None, paged)[:2],
        flag("return_scores", raw.return_scores),
    )


def _lower(specs: Specs, given: tuple[Any, ...]) -> tuple[IndexerProblem, list[Spec]]:
    """Return the problem, and the results that the call returns."""
    options = _checked_options(given, "block_table" in specs)
    q, k, weights = (specs[name] for name in _REQUIRED)
    check_dtype(q, FLOATS)
    check_dtype(k, [q.dtype], ", like q")
    check_dtype(weights, list(dict.fromkeys([torch.float32, q.dtype])))
    queries = layouts.view_in(options.layout_q, q)
    flat = options.layout_kv == "PA_BBND" and len(k.shape) == 3  # pages may lack the axis of heads
    if (k.shape[2] != queries.channels) if flat else layouts.view_in(options.layout_kv, k).shape.head != 1:
        raise bad_shape(k, f"a tensor with one head of size {queries.channels}, in layout {options.layout_kv}")
    mask = options.mask_mode, options.win_left, options.win_right
    plain = FlashAttnOptions(*mask, options.layout_q, options.layout_kv, options.layout_q, softmax_scale=1.0)
    products, _ = lower({**specs, "v": k}, plain)
    check_shape(weights, tuple(q.shape[:-1]), why=", like q without its last axis")

    axes, addressing, _ = layouts.LAYOUTS[options.layout_q]
    batch, _, tokens, *_ = queries.shape
    shape = (tokens, 1, options.topk) if addressing is Addressing.PACKED else (batch, tokens, 1, options.topk)
    results = [Spec.dense("indices", torch.int32, shape, q.device)]
    if options.return_scores:
        results.append(Spec.dense("scores", torch.float32, shape, q.device))
    indices, *scores = (View.of(spec, "BSND"[-len(shape) :], addressing) for spec in results)
    products = replace(products, storage=replace(products.storage, out=indices))
    weights_view = View.of(weights, axes[:-1], addressing)
    return IndexerProblem(products, weights_view, indices, scores[0] if scores else None), results


@Prepared
def _prepare(specs: Specs, choice: Choice, *options: Any) -> Direct:
    problem, results = _lower(specs, options)
    return direct_call(choice.load(specs["q"].device).indexer(problem), specs, results)


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = split(_TENSORS, arguments)
    results = _prepare(tensors, options)(tensors)
    return results if isinstance(results, tuple) else (results, _no_scores(results))


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = split(_TENSORS, arguments)
    indices, *scores = fake_results(tensors["q"], _lower(specs_of(tensors), options)[1])
    return indices, scores[0] if scores else _no_scores(indices)


def _no_scores(indices: Tensor) -> Tensor:
    return indices.new_empty(0, dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = [(x.shape, x.dtype) for x in inputs[: len(_REQUIRED)]]


def _backward(ctx: Any, dindices: Tensor | None, dscores: Tensor) -> tuple[Tensor | None, ...]:
    """Refuse. The usual refusal hangs on the first result's gradient, which integers do not have."""
    return tuple(
        missing_gradient(dscores, "lightning_indexer", *ctx.inputs[i]) if needed else None
        for i, needed in enumerate(ctx.needs_input_grad)
    )


_SCHEMA = (
    f"(Tensor q, Tensor k, Tensor weights, {', '.join(f'Tensor? {name}' for name in _OPTIONAL)}, SymInt topk, "
    "int mask_mode, SymInt win_left, SymInt win_right, str layout_q, str layout_kv, bool return_scores) "
    "-> (Tensor, Tensor)"
)
_operator = register("lightning_indexer", _SCHEMA, _real, _fake, (_remember, _backward))
