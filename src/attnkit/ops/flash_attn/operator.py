"""Running `flash_attn`, directly or as `torch.ops.attnkit.flash_attn`."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice, Run, current_choice
from attnkit.ops.checks import check_one_device
from attnkit.ops.dispatch import check_tensors, have_addresses, present, register, signature
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import checked_options
from attnkit.ops.flash_attn.storage import check_out
from attnkit.ops.overlap import check_disjoint, check_no_self_overlap
from attnkit.problem.view import Spec

LENGTHS = ("block_table", "cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv")
SCORES = ("sinks", "attn_mask", "alibi_slopes", "attn_bias", "key_ranges")
ENCODING = ("q_scale", "k_scale", "v_scale", "k_offset", "v_offset", "q_rope", "k_rope")
_TENSORS = ("q", "k", "v", *LENGTHS, *SCORES, *ENCODING, "metadata")
_SCHEMA = (
    f"(Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {name}' for name in _TENSORS[3:])}, "
    "int mask_mode, SymInt win_left, SymInt win_right, str layout_q, str layout_kv, str layout_out, "
    "float? softmax_scale, float softcap, bool return_softmax_lse, bool batch_invariant, "
    "int q_quant_mode, int k_quant_mode, int v_quant_mode, ScalarType? out_dtype) -> (Tensor, Tensor)"
)


def run_directly(tensors: dict[str, Tensor], options: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    try:
        run, missing = _prepare(signature(tensors), options, current_choice())
    except TypeError:
        checked_options(options, paged=False)  # names the option that could not be hashed
        raise
    if "out" in tensors:
        check_disjoint("out", tensors)
        torch.autograd.graph.increment_version(tensors["out"])
    for result in missing:
        tensors[result.name] = tensors["q"].new_empty(result.shape, dtype=result.dtype)
    run(tensors)
    return tensors["out"], tensors.get("lse")


@lru_cache(maxsize=256)
def _prepare(signature: tuple[Any, ...], options: tuple[Any, ...], choice: Choice) -> tuple[Run, list[Spec]]:
    """The kernel for calls of this kind, and the results to allocate for it."""
    specs = {fields[0]: Spec(*fields) for fields in signature}
    problem, results = lower(signature, checked_options(options, "block_table" in specs))
    if "out" in specs:
        check_no_self_overlap(specs["out"])
    return choice.load(specs["q"].device).attention(problem), [spec for spec in results if spec.name not in specs]


def run_registered(tensors: dict[str, Tensor], options: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """The registered operator changes no argument: `out` is filled by a copy that tracers and autograd can see."""
    check_tensors(tensors)
    result, lse = _operator(
        *[tensors.get(name) for name in _TENSORS], *checked_options(options, "block_table" in tensors)
    )
    if (out := tensors.get("out")) is None:
        return result, lse
    given, wanted = (Spec(name, t.dtype, t.shape, (), t.device) for name, t in (("out", out), ("q", result)))
    check_one_device((wanted, given))
    check_out(given, wanted)
    if have_addresses(tensors):
        check_no_self_overlap(Spec.of("out", out))
        check_disjoint("out", tensors)
    return out.copy_(result), lse


def _split(arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], tuple[Any, ...]]:
    return present(_TENSORS, arguments), arguments[len(_TENSORS) :]


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = run_directly(*_split(arguments))
    return out, _no_lse(out) if lse is None else lse


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = _split(arguments)
    _, results = lower(signature(tensors), checked_options(options, "block_table" in tensors))
    out, *lse = (tensors["q"].new_empty(spec.shape, dtype=spec.dtype) for spec in results)
    return out, lse[0] if lse else _no_lse(out)


def _no_lse(out: Tensor) -> Tensor:
    return out.new_empty(0, dtype=torch.float32)


_operator = register("flash_attn", _SCHEMA, _real, _fake)
