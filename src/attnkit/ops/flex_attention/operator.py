"""The operator behind `flex_attention`, which takes its functions as programs, and the operator of its gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.backends import Choice, Run, chosen, current_choice
from attnkit.ops import layouts
from attnkit.ops.checks import FLOATS, bad_shape, check_dtype, check_like, check_one_device, finite, integer
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, present, register, specs_of
from attnkit.ops.flex_attention.values import DTYPES
from attnkit.problem.attention import (
    AttentionGradientProblem,
    AttentionProblem,
    BlockMap,
    Extents,
    RowOrder,
    Schedule,
    Scores,
    Storage,
    Visibility,
)
from attnkit.problem.program import BOOL, FLOAT, MAX_AXES, SMALL, Mod, Program
from attnkit.problem.view import Operands, Spec, Specs, View

TOKENS = ("query", "key", "value")
NAMES = (*TOKENS, "block_mask", "score_mod's numbers", "mask_mod's numbers")
MAX_CAPTURED = 32
_Tensors = dict[str, Tensor]


class Options(NamedTuple):
    score_mod: str
    mask_mod: str
    """The programs' texts, or "" for none."""
    score_tensors: int
    """How many of the captured tensors are `score_mod`'s, which come first."""
    tile_queries: int
    tile_keys: int
    scale: float
    statistics: bool
    """Whether the lse and the largest scores are wanted."""


def named(role: str, captured: Sequence[Tensor]) -> _Tensors:
    return {_name(role, slot): tensor for slot, tensor in enumerate(captured)}


def _name(role: str, slot: int) -> str:
    return f"{role}'s tensor {slot}"


def attend(tensors: _Tensors, options: Options) -> tuple[Tensor, ...]:
    """Return `out` and, if they are wanted, the lse and each row's largest score."""
    if len(tensors) > MAX_CAPTURED and (count := len(tensors.keys() - NAMES)) > MAX_CAPTURED:
        raise NotImplementedError(f"score_mod and mask_mod use tensors {count} times, but the limit is {MAX_CAPTURED}")
    if direct := _prepare.unless_watched(tensors, options):
        return direct(tensors)
    check_tensors(tensors)
    return _operator(*_to_arguments(tensors, options))


# Lowering


def _checked_results(specs: Specs, options: Options) -> list[Spec]:
    query, key, value = (specs[name] for name in TOKENS)
    check_one_device(x for x in specs.values() if x.name not in NAMES[-2:] and (x.shape or x.device.type != "cpu"))
    check_dtype(query, FLOATS)
    for spec in (query, key, value):
        check_dtype(spec, [query.dtype], ", like query")
        layouts.check_heads(layouts.view_in("BNSD", spec), spec)
    batch, heads, queries, size = query.shape
    if key.shape[0] != batch or heads % key.shape[1] or key.shape[3] != size:
        raise bad_shape(key, f"({batch}, a divisor of {heads}, keys, {size}) beside query")
    if tuple(value.shape[:3]) != tuple(key.shape[:3]):
        raise bad_shape(value, f"key's shape, {tuple(key.shape)}, in all but the head size")
    # As in PyTorch, the result's axes lie in the order of the query's, with the channels last.
    shape, strides, step = (batch, heads, queries, value.shape[3]), [1] * 4, value.shape[3]
    for axis in sorted((2, 1, 0), key=lambda axis: query.strides[axis]):
        strides[axis], step = step, step * max(shape[axis], 1)
    out = Spec("out", query.dtype, shape, tuple(strides), query.device)
    return [out, Spec.dense("lse", torch.float32, (*shape[:3], 2), query.device)][: 1 + options.statistics]


def _lower(specs: Specs, options: Options, results: list[Spec]) -> AttentionProblem:
    q, k, v, out, *lse = (View.of(spec, "BNSD") for spec in (*(specs[name] for name in TOKENS), *results))
    for view in (q, k):
        if max(view.shape) > SMALL:
            raise bad_shape(specs[view.name], f"at most {SMALL} along each axis")
    storage = Storage(q, k, v, out, lse[0] if lse else None, Extents(q.shape.token), Extents(k.shape.token))
    score_mod, mask_mod = _mod("score_mod", options.score_mod, specs), _mod("mask_mod", options.mask_mod, specs)
    scores = Scores(finite("scale", options.scale), score_mod=score_mod, mask_mod=mask_mod)
    visibility = Visibility(block_map=_block_map(specs, options, q))
    return AttentionProblem(q.shape.outer, storage, visibility, scores, Schedule(RowOrder.HEAD_MAJOR))


def _block_map(specs: Specs, options: Options, q: View) -> BlockMap | None:
    if (spec := specs.get("block_mask")) is None:
        return None
    check_dtype(spec, [torch.uint8])
    tiles = layouts.view_in("BNSD", spec)
    if tiles.shape.outer not in (1, q.shape.outer) or tiles.shape.head not in (1, q.shape.head):
        raise bad_shape(spec, f"({q.shape.outer} or 1, {q.shape.head} or 1, rows, columns)")
    if tiles.channels > 1 and tiles.strides.channel != 1:
        raise bad_shape(spec, "contiguous along its last axis")
    return BlockMap(tiles, *(integer(name, getattr(options, name), 1, SMALL) for name in ("tile_queries", "tile_keys")))


def _mod(role: str, text: str, specs: Specs) -> Mod | None:
    """Check that the operands are those that the program reads. It may come from a stored graph."""
    if not text:
        return None
    program, scalars = Program.from_text(role, text), specs.get(f"{role}'s numbers")
    tensors = [spec for spec in specs.values() if spec.name.startswith(f"{role}'s tensor")]
    if program.nodes[-1].kind != (BOOL if role == "mask_mod" else FLOAT):
        raise ValueError(f"{role} is a program with the wrong kind of result")
    if scalars and (scalars.dtype is not torch.int64 or scalars.strides != (1,) or scalars.device.type != "cpu"):
        raise bad_shape(scalars, "a contiguous vector of int64 on the host")
    for spec in tensors:
        check_dtype(spec, [dtype for dtypes in DTYPES.values() for dtype in dtypes])
        if len(spec.shape) > MAX_AXES or 0 in spec.shape:
            raise bad_shape(spec, f"that of a tensor that is not empty, with at most {MAX_AXES} axes")
    for op, kind, args, slot in program.nodes:
        if op in ("scalar", "small_scalar") and not (scalars and slot < scalars.shape[0]):
            raise ValueError(f"{role} reads number {slot}, which is not given")
        if op == "load" and not (slot < len(tensors) and len(tensors[slot].shape) == len(args)):
            raise ValueError(f"{role} reads a tensor {slot} with {len(args)} axes, which is not given")
        if op == "load":
            check_dtype(tensors[slot], DTYPES[kind])
    return Mod(program, tuple(tensors), scalars and View.of(scalars, "D"))


def _has_no_pairs(specs: Specs) -> bool:
    return 0 in specs["query"].shape or 0 in specs["key"].shape


def _see_nothing(operands: Operands) -> None:
    operands["out"].zero_()
    if "lse" in operands:
        operands["lse"][..., 0], operands["lse"][..., 1] = -math.inf, 0


def _depend_on_nothing(operands: Operands) -> None:
    for name in TOKENS:
        operands[f"d{name}"].zero_()


@Prepared
def _prepare(specs: Specs, choice: Choice, *given: Any) -> Direct:
    options = Options(*given)
    results = _checked_results(specs, options)
    run = _see_nothing if _has_no_pairs(specs) else _backend(choice, specs).attention(_lower(specs, options, results))
    call = direct_call(run, specs, results)

    def with_statistics(tensors: _Tensors) -> tuple[Tensor, ...]:
        out, statistics = call(tensors)
        row_max, row_sum = statistics.unbind(-1)
        return out, row_sum.log().add_(row_max), row_max.clone(memory_format=torch.contiguous_format)

    return with_statistics if options.statistics else lambda tensors: (call(tensors),)


def _backend(choice: Choice, specs: Specs) -> Any:
    if choice.name_for(device := specs["query"].device) == "triton":
        raise NotImplementedError("the triton backend has no flex_attention: PyTorch's own serves a GPU")
    return choice.load(device)


@Prepared
def _prepare_gradients(specs: Specs, choice: Choice, *given: Any) -> Run:
    options = Options(*given)._replace(statistics=False)
    (out,) = _checked_results(specs, options)
    check_like(specs["dout"], out, "the result")
    if dlse := specs.get("dlse"):
        check_like(dlse, Spec.dense("the lse", torch.float32, out.shape[:3], out.device))
    if _has_no_pairs(specs):
        return _depend_on_nothing
    forward = _lower(specs, options, [out])
    dout, dq, dk, dv = (View.of(specs[f"d{name}"], "BNSD") for name in ("out", *TOKENS))
    dcaptured = tuple(specs.get(f"d{_name('score_mod', slot)}") for slot in range(options.score_tensors))
    absent = dict.fromkeys(("dq_rope", "dk_rope", "dsinks", "dslopes", "dbias"))
    problem = AttentionGradientProblem(
        forward, dout, dlse and View.of(dlse, "BNS"), dq, dk, dv, **absent, dcaptured=dcaptured
    )
    return _backend(choice, specs).attention_gradient(problem)


# The registered operators. They spell out each tensor, as `vmap` has no fallback for an operator with a list of them.

_CAPTURED_AT = len(NAMES) + len(Options._fields)


def _to_arguments(tensors: _Tensors, options: Options) -> tuple[Any, ...]:
    return *map(tensors.get, NAMES), *options, *(x for name, x in tensors.items() if name not in NAMES)


def _from_arguments(arguments: Sequence[Any]) -> tuple[_Tensors, Options]:
    options = Options(*arguments[len(NAMES) : _CAPTURED_AT])
    captured, count = [x for x in arguments[_CAPTURED_AT:] if x is not None], options.score_tensors
    tensors = present(NAMES, arguments) | named("score_mod", captured[:count]) | named("mask_mod", captured[count:])
    return tensors, options


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _from_arguments(arguments)
    out, *statistics = _prepare(tensors, options)(tensors)
    return out, *(statistics or (out.new_empty(0, dtype=torch.float32) for _ in range(2)))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _from_arguments(arguments)
    query, out = tensors["query"], _checked_results(specs_of(tensors), options)[0]
    rows = (query.new_empty(out.shape[:3] if options.statistics else 0, dtype=torch.float32) for _ in range(2))
    return query.new_empty_strided(out.shape, out.strides), *rows


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.options = _from_arguments(inputs)
    ctx.names, ctx.choice = tuple(tensors), current_choice()
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors.values())


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors, needs = dict(zip(ctx.names, ctx.saved_tensors, strict=True)), ctx.needs_input_grad[_CAPTURED_AT:]
    query, slots = tensors["query"], [slot for slot, needed in enumerate(needs[: ctx.options.score_tensors]) if needed]
    if dout is None:
        dout = query.new_zeros(()).expand(*query.shape[:3], tensors["value"].shape[3])
    with chosen(ctx.choice):  # autograd may call from another thread
        arguments = _to_arguments(tensors, ctx.options)
        found = _backward_operator(dout, dlse if ctx.options.statistics else None, slots, *arguments)
    captured = dict(zip(slots, found[len(TOKENS) :], strict=False))
    return *found[: len(TOKENS)], *[None] * (_CAPTURED_AT - len(TOKENS)), *map(captured.get, range(len(needs)))


def _gradients_for(tensors: _Tensors, slots: list[int]) -> _Tensors:
    captured = [_name("score_mod", slot) for slot in slots]
    if len(set(slots)) < len(slots) or not all(
        name in tensors and tensors[name].is_floating_point() for name in captured
    ):
        raise ValueError(f"slots is {slots}, but must name distinct float tensors of score_mod")
    found = {name: torch.empty_like(tensors[name]) for name in TOKENS}
    return found | {name: tensors[name].new_zeros(tensors[name].shape, dtype=torch.float32) for name in captured}


def _returned(found: _Tensors, tensors: _Tensors) -> tuple[Tensor, ...]:
    spare = (tensors["query"].new_empty(0) for _ in range(len(TOKENS) + MAX_CAPTURED - len(found)))
    return *(gradient.to(tensors[name].dtype) for name, gradient in found.items()), *spare


def _real_backward(dout: Tensor, dlse: Tensor | None, slots: list[int], *arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _from_arguments(arguments)
    found = _gradients_for(tensors, slots)
    operands = tensors | present(("dout", "dlse"), (dout, dlse)) | {f"d{name}": x for name, x in found.items()}
    _prepare_gradients(operands, options)(operands)
    return _returned(found, tensors)


def _fake_backward(dout: Tensor, dlse: Tensor | None, slots: list[int], *arguments: Any) -> tuple[Tensor, ...]:
    tensors, _ = _from_arguments(arguments)
    return _returned(_gradients_for(tensors, slots), tensors)


_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? tiles, Tensor? score_numbers, Tensor? mask_numbers, "
    "str score_mod, str mask_mod, int score_tensors, int tile_queries, int tile_keys, float scale, bool statistics, "
) + ", ".join(f"Tensor? captured_{index}=None" for index in range(MAX_CAPTURED))
_GRADIENTS = ", ".join(["Tensor"] * (len(TOKENS) + MAX_CAPTURED))
_SCHEMA = f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)"
_BACKWARD_SCHEMA = f"(Tensor dout, Tensor? dlse, int[] slots, {_ARGUMENTS}) -> ({_GRADIENTS})"
_operator = register("flex_attention", _SCHEMA, _real, _fake, (_remember, _backward))
_backward_operator = register("_flex_attention_backward", _BACKWARD_SCHEMA, _real_backward, _fake_backward)
