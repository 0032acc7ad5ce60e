"""From the arguments of `flash_attn` to an `AttentionProblem`."""

from typing import Any

import torch

from attnkit.ops.checks import FLOATS, INDICES, Specs, bad_shape, check_dtype, check_one_device, check_shape
from attnkit.ops.dispatch import specs_of
from attnkit.ops.flash_attn.compressed_mask import has_compressed_shape
from attnkit.ops.flash_attn.options import Options, reaches, row_order
from attnkit.ops.flash_attn.storage import lower_storage
from attnkit.ops.layouts import per_pair_view
from attnkit.problem.attention import Alibi, AttentionProblem, Schedule, Scores, Visibility
from attnkit.problem.recipe import HEADER
from attnkit.problem.view import Spec, View


def lower(signature: tuple[Any, ...], options: Options) -> tuple[AttentionProblem, list[Spec]]:
    """The problem, and the results that the call returns."""
    specs = specs_of(signature)
    # `attnkit.plan` takes no tensors, so its plans are on the host wherever the call is.
    check_one_device(spec for spec in specs.values() if not (spec.name == "metadata" and spec.device.type == "cpu"))
    batch, storage, results = lower_storage(specs, options)
    heads = storage.q.shape.head
    left, right = reaches(options.mask_mode, options.win_left, options.win_right)
    visibility = Visibility(left, right, lower_key_ranges(specs, batch))
    scores = Scores(
        scale=storage.key_channels**-0.5 if options.softmax_scale is None else options.softmax_scale,
        softcap=options.softcap,
        alibi=_alibi(specs, batch, heads),
        bias=_bias(specs, batch, heads),
        hidden=_explicit_mask(specs, batch, heads, options.mask_mode),
        sinks=_sinks(specs, heads),
    )
    schedule = Schedule(row_order(options.layout_q), options.batch_invariant, _recipe(specs, batch, options))
    return AttentionProblem(batch, storage, visibility, scores, schedule), results


def _recipe(specs: Specs, batch: int, options: Options) -> View | None:
    if (spec := specs.get("metadata")) is None:
        return None
    if options.batch_invariant:
        raise ValueError(
            "metadata is given, but must be None when batch_invariant is True: a plan depends on the batch"
        )
    check_dtype(spec, [torch.int64])
    if len(spec.shape) != 1 or spec.strides[0] != 1 or spec.shape[0] < HEADER or (spec.shape[0] - HEADER) % 2:
        raise bad_shape(spec, "the contiguous tensor of a plan")
    if spec.shape[0] != HEADER + 2 * batch:
        raise ValueError(
            f"metadata was planned for {(spec.shape[0] - HEADER) // 2} sequences, but the call has {batch}"
        )
    return View.of(spec, "B")


def lower_key_ranges(specs: Specs, batch: int) -> View | None:
    if (spec := specs.get("key_ranges")) is None:
        return None
    check_dtype(spec, (torch.uint8, torch.int8, torch.int16, *INDICES))
    if len(spec.shape) != 3 or spec.shape[0] not in (1, batch) or spec.shape[2] != 2:
        raise bad_shape(spec, f"({batch} or 1, queries or 1, 2)")
    return View.of(spec, "BSD")


def _alibi(specs: Specs, batch: int, heads: int) -> Alibi | None:
    if (spec := specs.get("alibi_slopes")) is None:
        return None
    check_dtype(spec, [torch.float32])
    check_shape(spec, (heads,), (batch, heads))
    return Alibi(View.of(spec, "BN"[-len(spec.shape) :]))


def _bias(specs: Specs, batch: int, heads: int) -> View | None:
    if (spec := specs.get("attn_bias")) is None:
        return None
    check_dtype(spec, (*FLOATS, torch.float64))
    return per_pair_view(spec, ("BNSD",), batch, heads, "queries or 1")


def _explicit_mask(specs: Specs, batch: int, heads: int, mask_mode: int) -> View | None:
    if (spec := specs.get("attn_mask")) is None:
        return None
    check_dtype(spec, (torch.bool, torch.int8, torch.uint8))
    if has_compressed_shape(spec, mask_mode):
        return None
    return per_pair_view(spec, ("SD", "BSD", "BNSD"), batch, heads, "queries or 1")


def _sinks(specs: Specs, heads: int) -> View | None:
    if (spec := specs.get("sinks")) is None:
        return None
    check_dtype(spec, [torch.float32])
    check_shape(spec, (heads,), (0,))
    return View.of(spec, "N") if spec.shape[0] else None
