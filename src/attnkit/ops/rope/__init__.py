"""`rope`, and the fused form of it that `patch` calls."""

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor

from attnkit.backends import Choice, Run
from attnkit.literals import Layout
from attnkit.ops.checks import flag
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, fake_results, present, register, specs_of, split
from attnkit.ops.layouts import LAYOUTS, UNPAGED, layout_name
from attnkit.ops.rope.lower import CACHES, RopeFusion, checked_results, lower, lower_fused, table_axes
from attnkit.problem.rope import Pairing, RopeProblem
from attnkit.problem.view import Specs

_TENSORS = ("q", "k", "cos", "sin", "positions")


@overload
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = ...,
    layout: Layout = ...,
    positions: Tensor | None = ...,
    half_tables: bool = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def rope(
    q: Tensor,
    k: None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = ...,
    layout: Layout = ...,
    positions: Tensor | None = ...,
    half_tables: bool = ...,
) -> tuple[Tensor, None]: ...
def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    layout: Layout = "BSND",
    positions: Tensor | None = None,
    half_tables: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Apply rotary embedding, x * cos + rotate_half(x) * sin, to as many channels as the tables cover. Copy the rest.

    Args:
        q: (B, S, N, D), (B, N, S, D) or (T, N, D), by `layout`; float16, bfloat16 or float32, with any strides.
        k: Like q but for the number of heads, or None.
        cos: R entries for each token, one for each of the first R channels, in any of those dtypes. It is (S, R) or
            (B or 1, S, R), or (T, R) in layout TND. With as many axes as q it is in q's layout, and broadcasts. With
            `positions` it is (rows, R).
        sin: Of cos's shape.
        interleaved: Pair channel 2i with 2i + 1, as GPT-J does. Otherwise i pairs with i + R / 2, as in Llama.
        layout: "BSND", "BNSD" or "TND".
        positions: Each token's row of the tables: (S,) or (B or 1, S), or (T,); int32 or int64. One outside the tables
            raises on the CPU, and is clamped on a GPU.
        half_tables: The tables are R / 2 wide, with one entry for each pair, as FlashAttention's are.

    Returns:
        q and k, rotated in float32 and rounded once to their dtype, as new contiguous tensors. k is None if it was.

    Example:
        ```python
        q, k = torch.randn(2, 5, 8, 64), torch.randn(2, 5, 2, 64)
        angles = torch.arange(5)[:, None] * 10000 ** -(torch.arange(32) / 32)
        q, k = attnkit.rope(q, k, angles.cos(), angles.sin(), half_tables=True)
        ```
    """
    tensors = {"q": q, "cos": cos, "sin": sin} | present(("k", "positions"), (k, positions))
    return _rotate(tensors, (layout, interleaved, half_tables, False))


def fused_rope(tensors: dict[str, Any], fusion: RopeFusion, offset: int = 0) -> Any:
    """Normalise each head of q and k if there are weights, rotate both, and append k and v to a cache, in one launch.

    It has no gradient, and no tracer can see it: if one is watching, it does nothing and returns None. It ignores
    autocast. It changes `tensors`, so each call needs a new dict.

    Args:
        tensors: By name, with any strides. What is absent is left out, and is not None.

            - "q", "k": (B, S, N * head_dim), as projections leave them.
            - "cos", "sin": (B or 1, S, rotary channels), in any float dtype.
            - "q_norm_weight", "k_norm_weight": (head_dim,), in any float dtype. Each is optional.
            - "k_cache", "v_cache", "v": optional together. The caches are whole buffers, (B, N, capacity, D), and v
              is (B, S, N * D), with the D of its cache.
        fusion: The options.
        offset: Where the tokens go in the caches. A new one costs nothing; only a new capacity is lowered again.

    Returns:
        q, as a contiguous (B, S, N, head_dim). Without caches, q and k, both so.
    """
    call = _prepare_fused.unless_watched(tensors, fusion)
    return call and call(tensors, offset)


@Prepared
def _prepare_fused(specs: Specs, choice: Choice, *options: Any) -> Callable[[dict[str, Tensor], int], Any]:
    problem, results, windows = lower_fused(specs, RopeFusion(*options))
    caches, tokens = CACHES if "k_cache" in specs else (), specs["q"].shape[1]
    capacity = min((specs[name].shape[2] for name in caches), default=0)
    direct = direct_call(_launcher(problem, specs, choice), windows, results, caches)

    def call(tensors: dict[str, Tensor], offset: int) -> Any:
        for name in caches:
            if not 0 <= offset <= capacity - tokens:
                raise ValueError(
                    f"offset is {offset}, but {tokens} tokens must fit from there in a cache of {capacity}"
                )
            tensors[name] = tensors[name].narrow(2, offset, tokens)
        return direct(tensors)

    return call


def _rotate(tensors: dict[str, Tensor], options: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    if direct := _prepare.unless_watched(tensors, options):
        return direct(tensors) if "k" in tensors else (direct(tensors), None)
    check_tensors(tensors)
    layout, pairing = _checked_options(*options)
    q, k = _operator(*[tensors.get(name) for name in _TENSORS], layout, *pairing)
    return q, k if "k" in tensors else None


def _checked_options(layout: Any, interleaved: Any, half_tables: Any, transposed: bool) -> tuple[str, Pairing]:
    pairing = Pairing(flag("interleaved", interleaved), flag("half_tables", half_tables), transposed)
    return layout_name("layout", layout, UNPAGED), pairing


def prepare_rope(specs: Specs, choice: Choice, *options: Any) -> Direct:
    layout, pairing = _checked_options(*options)
    results = checked_results(specs, layout, pairing)
    return direct_call(_launcher(lower(specs, results, layout, pairing), specs, choice), specs, results)


_prepare = Prepared(prepare_rope)


def _launcher(problem: RopeProblem, specs: Specs, choice: Choice) -> Run:
    backend = choice.load(specs["q"].device)
    return backend.rope(problem) if problem.parts else lambda operands: None


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = split(_TENSORS, arguments)
    results = _prepare(tensors, options)(tensors)
    return results if "k" in tensors else (results, results.new_empty(0))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = split(_TENSORS, arguments)
    results = fake_results(arguments[0], checked_results(specs_of(tensors), *_checked_options(*options)))
    return results if "k" in tensors else (*results, results[0].new_empty(0))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    q, k, cos, sin, positions, *options = inputs
    ctx.has_k, (ctx.layout, ctx.pairing) = k is not None, _checked_options(*options)
    needs_x = cos.requires_grad or sin.requires_grad or torch.jit.is_tracing()
    ctx.save_for_backward(q if needs_x else None, k if needs_x else None, cos, sin, positions)


def _backward(ctx: Any, dq_out: Tensor, dk_out: Tensor) -> tuple[Tensor | None, ...]:
    """Find the gradients of q and k by the transposed rotation, which has gradients in its turn."""
    (q, k, cos, sin, positions), (wants_q, wants_k, *wants_tables) = ctx.saved_tensors, ctx.needs_input_grad[:4]
    dq = dk = dcos = dsin = None
    if wants_q or wants_k:
        tensors = present(_TENSORS, (dq_out, dk_out if wants_k else None, cos, sin, positions))
        dq, dk = _rotate(tensors, (ctx.layout, *ctx.pairing._replace(transposed=not ctx.pairing.transposed)))
    if any(wants_tables):
        pairs = [(q, dq_out), (k, dk_out)][: 1 + ctx.has_k]
        dcos, dsin = _table_gradients(pairs, cos.shape, positions, LAYOUTS[ctx.layout].axes, ctx.pairing)
        dcos, dsin = dcos.to(cos.dtype), dsin.to(sin.dtype)
    return dq if wants_q else None, dk, dcos, dsin, *[None] * 5


def _table_gradients(
    pairs: list[tuple[Tensor, Tensor]], table: torch.Size, positions: Tensor | None, axes: str, pairing: Pairing
) -> tuple[Tensor, Tensor]:
    """Return the float32 gradients of cos and sin, given each input with its result's gradient."""
    rotary = table[-1] * (1 + pairing.half_tables)
    shape = table if positions is None else (*positions.shape, table[-1])
    sizes = dict(zip(table_axes(len(shape), axes), shape, strict=True))

    def gradient(terms: list[Tensor]) -> Tensor:
        terms = [torch.add(*pairing.members(term)) if pairing.half_tables else term for term in terms]
        total = torch.stack([term.sum_to_size([sizes.get(axis, 1) for axis in axes]) for term in terms]).sum(0)
        if positions is not None:
            rows = positions.flatten().clamp(0, table[0] - 1)
            total = total.new_zeros(table).index_add(0, rows, total.flatten(0, -2))
        return total.reshape(table)

    wide = [[x[..., :rotary].float() for x in (pair[::-1] if pairing.transposed else pair)] for pair in pairs]
    return gradient([x * dy for x, dy in wide]), gradient([pairing.turned(x) * dy for x, dy in wide])


_SCHEMA = (
    "(Tensor q, Tensor? k, Tensor cos, Tensor sin, Tensor? positions, str layout, bool interleaved, bool half_tables, "
    "bool transposed) -> (Tensor, Tensor)"
)
_operator = register("rope", _SCHEMA, _real, _fake, (_remember, _backward))
