"""Attention and its gradients, a sequence at a time. Tensors are (heads, tokens, channels).

S   = options(Q K^T), and -inf where a key is not visible
P   = softmax(S)
out = P V,   lse = log(sum(exp(S)))

A query that sees no key gets an `out` of 0. The columns of S are all the sequence's keys, or each query's listed ones.
"""

import math
from dataclasses import fields

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit.backends.reference.programs import evaluate
from attnkit.backends.reference.sequence import Columns, SequenceOperands, visible_pairs
from attnkit.problem import attention
from attnkit.problem.attention import AttentionGradientProblem, AttentionProblem, BlockMap, Scores, Tile
from attnkit.problem.dropout import kept
from attnkit.problem.lengths import checked_spans, checked_spans_by_head
from attnkit.problem.program import derivative
from attnkit.problem.view import Operands, View

_MAX_AND_SUM = 2  # the channels of an lse that holds `row_max` and `row_sum` instead
_KEY_BLOCK = 128  # matters only to int8 probabilities


def attend(problem: AttentionProblem, operands: Operands, dtype: torch.dtype) -> None:
    """Run attention. If KV heads have lengths of their own, each takes a pass, of which only its rows are kept."""
    storage, passes = problem.storage, checked_spans_by_head(problem, operands)
    heads = storage.q.shape.head // len(passes)
    for kv_head, spans in enumerate(passes):
        queries_before = 0
        for index, (queries, keys) in enumerate(spans):
            sequence = SequenceOperands(problem, operands, dtype, index, queries, keys, queries_before)
            _attend_sequence(problem, sequence, slice(kv_head * heads, (kv_head + 1) * heads))
            queries_before += queries.length


def _attend_sequence(problem: AttentionProblem, sequence: SequenceOperands, heads: slice) -> None:
    storage, integers, queries, keys = problem.storage, problem.integers, sequence.queries, sequence.keys
    out = sequence.result(storage.out)[heads].zero_()
    lse = sequence.result(storage.lse)[heads].fill_(math.inf) if storage.lse else None
    if lse is not None and lse.shape[-1] == _MAX_AND_SUM:
        lse[..., 0], lse[..., 1] = -math.inf, 0
    if queries.length == 0 or keys.length == 0:
        return
    q, k, v = sequence.q(), sequence.k(), sequence.v()
    for positions in sequence.row_blocks():
        columns = sequence.columns(positions)
        scores = columns.dot(q[:, positions], k)
        if integers:
            scores = scores * sequence.per_head(integers.score_scales)
        scores = _masked_scores(scores, problem, sequence, positions, columns)
        probs, row_lse = _softmax(scores, problem.scores.sinks, sequence)
        probs = probs * _dropout_factors(problem, sequence, positions)
        if integers and integers.prob_steps:
            probs = _quantised_probs(scores, sequence.per_head(integers.prob_steps).abs())
        if integers:
            probs = probs * sequence.per_head(integers.value_scales)
        empty = scores.isneginf().all(-1, keepdim=True)
        out[:, positions] = columns.mix(probs, v).masked_fill(empty, 0)[heads].to(out.dtype)
        if lse is not None and lse.shape[-1] == _MAX_AND_SUM:
            lse[:, positions] = _max_and_sum(scores, problem.scores.sinks, sequence)[heads].float()
        elif lse is not None:
            lse[:, positions] = row_lse.masked_fill(row_lse.isneginf(), math.inf)[heads].float()


def differentiate_attention(problem: AttentionGradientProblem, operands: Operands, dtype: torch.dtype) -> None:
    for index, (queries, keys) in enumerate(checked_spans(problem.forward, operands)):
        sequence = SequenceOperands(problem.forward, operands, dtype, index, queries, keys, 0)
        _differentiate_sequence(problem, sequence)


def _differentiate_sequence(problem: AttentionGradientProblem, sequence: SequenceOperands) -> None:
    forward, options = problem.forward, problem.forward.scores
    q, k, v, dout = sequence.q(), sequence.k(), sequence.v(), sequence.result(problem.dout).to(sequence.dtype)
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    finite_k = k.nan_to_num(0, 0, 0)
    for positions in sequence.row_blocks():
        columns = sequence.columns(positions)
        products = columns.dot(q[:, positions], k)
        scores = _masked_scores(products, forward, sequence, positions, columns)
        probs, lse = _softmax(scores, options.sinks, sequence)
        probs, factors = probs.masked_fill(lse.isneginf(), 0), _dropout_factors(forward, sequence, positions)
        dprobs = (columns.dot(dout[:, positions], v) * factors).masked_fill(scores.isneginf(), 0)
        dlse = sequence.result(problem.dlse)[:, positions].masked_fill(lse.isneginf(), 0) if problem.dlse else 0.0
        delta = (probs * dprobs).sum(-1, keepdim=True) - dlse
        dscores = probs * (dprobs - delta)
        _add_option_gradients(problem, sequence, positions, columns, scores, probs, dscores, delta, dlse)
        if mod := options.score_mod:
            backward = derivative(mod.program, [slot for slot, spec in enumerate(problem.dcaptured) if spec])
            inputs = sequence.pairs(positions, columns) | {"score": products * options.scale, "dscore": dscores}
            dscores = evaluate(backward, mod, inputs, sequence.operands, sequence.dtype, problem.dcaptured)
            dscores = dscores.expand_as(probs)
        if options.softcap:
            dscores *= (1 - torch.tanh(products * options.scale / options.softcap).square()).nan_to_num()
        dq[:, positions] = columns.mix(dscores * options.scale, finite_k)
        columns.add_to_keys(dk, dscores * options.scale, q[:, positions])
        columns.add_to_keys(dv, probs * factors, dout[:, positions])
    sequence.store(dq, sequence.queries, problem.dq, problem.dq_rope)
    sequence.store(dk, sequence.keys, problem.dk, problem.dk_rope)
    sequence.store(dv, sequence.keys, problem.dv)


def _add_option_gradients(
    problem: AttentionGradientProblem,
    sequence: SequenceOperands,
    positions: Tensor,
    columns: Columns,
    scores: Tensor,
    probs: Tensor,
    dscores: Tensor,
    delta: Tensor,
    dlse: Tensor | float,
) -> None:
    sinks, dsinks = problem.forward.scores.sinks, torch.zeros_like(delta)
    if sinks:
        logits = _with_sinks(scores, sinks, sequence)
        dsinks = -delta * logits.softmax(-1)[..., -1:].masked_fill(logits[..., -1:].isneginf(), 0)
    if problem.dsinks:
        sequence.result(problem.dsinks)[:, positions] = dsinks.float()
    if problem.dslopes:  # -sum(ds * reach). As sum(ds) = dlse - dsinks, the mean reach can be taken out first
        reach = sequence.distances(positions, columns).abs()
        origin = (probs * reach).sum(-1, keepdim=True)
        dslopes = (dscores * (origin - reach)).sum(-1, keepdim=True) - origin * (dlse - dsinks)
        sequence.result(problem.dslopes)[:, positions] = dslopes.float()
    if problem.dbias:
        dbias = sequence.entry(problem.dbias).flatten(-2)
        rows = dbias.narrow(1, int(positions[0]), len(positions)) if dbias.shape[1] > 1 else dbias
        columns.add_to_pairs(rows, dscores)


def _masked_scores(
    products: Tensor, problem: AttentionProblem, sequence: SequenceOperands, positions: Tensor, columns: Columns
) -> Tensor:
    tiles = _tiles(problem.visibility.block_map, sequence, positions)
    scores = _apply_score_options(products, problem.scores, sequence, positions, columns, tiles < Tile.WHOLE)
    scores = scores.masked_fill(tiles == Tile.HIDDEN, -math.inf)
    return scores.where(visible_pairs(problem.visibility, sequence, positions, columns), -math.inf)


def _tiles(blocks: BlockMap | None, sequence: SequenceOperands, positions: Tensor) -> Tensor:
    """Return the `Tile` that each pair lies in. Without a map, the mask decides everywhere."""
    if blocks is None:
        return positions.new_full((), Tile.EDGE)
    keys = torch.arange(sequence.keys.length, device=positions.device)
    return sequence.rows(blocks.tiles, positions // blocks.queries)[..., keys // blocks.keys]


def _dropout_factors(problem: AttentionProblem, sequence: SequenceOperands, positions: Tensor) -> Tensor | float:
    if not (dropout := problem.dropout):
        return 1.0
    seed, heads = dropout.seed.on(sequence.operands), problem.storage.q.shape.head
    mask = kept(dropout.probability, seed, sequence.index, heads, positions, sequence.keys.length)
    return mask.to(sequence.dtype) * dropout.factor


def _apply_score_options(
    scores: Tensor, options: Scores, sequence: SequenceOperands, positions: Tensor, columns: Columns, edges: Tensor
) -> Tensor:
    """Apply each option that is set, in the order of the fields of `Scores`. The tests hold every backend to this."""
    distance = sequence.distances(positions, columns)
    for field in fields(Scores):
        option = getattr(options, field.name)
        match field.name:
            case "scale":
                scores = scores * option
            case name if not option or name == "sinks":  # sinks are further scores, which `_softmax` adds
                pass
            case "factors":
                scores = scores * sequence.rows(option, positions)
            case "score_mod":
                inputs = sequence.pairs(positions, columns) | {"score": scores}
                scores = evaluate(option.program, option, inputs, sequence.operands, scores.dtype).expand_as(scores)
            case "mask_mod":
                inputs = sequence.pairs(positions, columns)
                seen = evaluate(option.program, option, inputs, sequence.operands, scores.dtype)
                scores = scores.masked_fill(~seen & edges, -math.inf)
            case "clamp":
                scores = scores.clamp(*option)
            case "softcap":
                scores = option * torch.tanh(scores / option)
            case "alibi":
                reach = distance.abs().to(scores.dtype)
                reach = reach.sqrt() if option.root else reach
                scores = scores + option.sign * sequence.per_head(option.slopes) * reach
            case "distance_bias":
                scores = _add_bias(scores, sequence.entry(option).flatten(1)[:, (-distance).clamp(min=0)])
            case "bias":
                scores = _add_bias(scores, columns.of(sequence.rows(option, positions)))
            case "hidden":
                scores = scores.masked_fill((columns.of(sequence.rows(option, positions)) != 0) & edges, -math.inf)
            case name:
                raise NotImplementedError(f"the reference backend has no formula for the score option {name}")
    return scores


def _add_bias(scores: Tensor, bias: Tensor) -> Tensor:
    """Add a bias, of which -inf hides a key even if its score is NaN."""
    return (scores + bias.to(scores.dtype)).masked_fill(bias.isneginf(), -math.inf)


def _softmax(scores: Tensor, sinks: View | None, sequence: SequenceOperands) -> tuple[Tensor, Tensor]:
    """Return the keys' probabilities and the lse."""
    logits = _with_sinks(scores, sinks, sequence) if sinks else scores
    return logits.softmax(-1)[..., : scores.shape[-1]], logits.logsumexp(-1, keepdim=True)


def _max_and_sum(scores: Tensor, sinks: View | None, sequence: SequenceOperands) -> Tensor:
    logits = _with_sinks(scores, sinks, sequence) if sinks else scores
    row_max = logits.amax(-1, keepdim=True)
    row_sum = (logits - row_max).exp().sum(-1, keepdim=True).masked_fill(row_max.isneginf(), 0)
    return torch.cat([row_max, row_sum], -1)


def _with_sinks(scores: Tensor, sinks: View, sequence: SequenceOperands) -> Tensor:
    """Append each head's sink to the scores, as a key that has no value."""
    return torch.cat([scores, sequence.per_head(sinks).expand(*scores.shape[:2], 1)], dim=-1)


def _quantised_probs(scores: Tensor, step: Tensor) -> Tensor:
    """Round exp(score - running maximum) to multiples of `step`, as an online softmax in int8 would."""
    keys = scores.shape[-1]
    blocks = pad(scores, (0, -keys % _KEY_BLOCK), value=-math.inf).unflatten(-1, (-1, _KEY_BLOCK))
    running_max = blocks.amax(-1).cummax(-1).values.repeat_interleave(_KEY_BLOCK, -1)[..., :keys]
    quantised = ((scores - running_max).exp() / step).round().clamp(max=attention.LARGEST_PROB)
    row_sum = (scores - running_max[..., -1:]).exp().sum(-1, keepdim=True)
    return (quantised * step * (running_max - running_max[..., -1:]).exp() / row_sum).masked_fill(scores.isneginf(), 0)
