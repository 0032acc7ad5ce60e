"""The adapter for AMD's PACE, whose kernels are loaded without its serving stack."""

from functools import partial
from importlib.metadata import distribution

import torch

from attnkit.bench.workloads import Forms, TimedCall
from attnkit.bench.workloads.attention import AttentionInputs, AttentionWorkload
from attnkit.bench.workloads.norm import EPS, Normed, NormInputs, NormWorkload
from attnkit.samples import heads_first

_PAGE_SIZE = 128

torch.ops.load_library(str(distribution("amd-pace").locate_file("pace/lib/libpace_cpp.so")))


def attention(work: AttentionWorkload) -> Forms:
    if work.latent_size or work.dtype != torch.bfloat16:
        return {}
    if work.decode or work.causal:
        return {"SlabPool": partial(_slab_pool, work)}
    return {} if work.ragged else {"multi_head_attention": partial(_multi_head, work)}


def norm(work: NormWorkload) -> Forms:
    if work.quantised:
        return {}
    return {"new results": _add_norm} if work.residual else {"rmsnorm": _norm}


def _slab_pool(work: AttentionWorkload, inputs: AttentionInputs) -> TimedCall:
    """Attend over PACE's paged cache. The pool chooses its own pages, so they are not shuffled."""
    sequences, lengths = list(range(work.batch)), list(work.keys)
    pages = sum(length // _PAGE_SIZE + 2 for length in lengths)
    pool = torch.classes.pace.SlabPool(pages, work.kv_heads, work.head_size, _PAGE_SIZE)
    for sequence, length in enumerate(lengths):
        pool.create_sequence(sequence, length)
    pool.cache_update(sequences, inputs.k, inputs.v, lengths)
    write = partial(pool.cache_update, sequences, inputs.k[work.new_keys], inputs.v[work.new_keys], list(work.queries))
    no_sinks = torch.empty(0)
    attend = partial(
        pool.attention, sequences, inputs.q, list(work.queries), [], work.scale, work.window or 0, no_sinks, 0
    )

    def prefill() -> torch.Tensor:
        for sequence, removed in enumerate(work.queries):
            pool.truncate_sequence(sequence, removed)
        write()
        return attend()

    return TimedCall(attend if work.decode else prefill)


def _multi_head(work: AttentionWorkload, inputs: AttentionInputs) -> TimedCall:
    q, k, v = (heads_first(work.batched(tokens)) for tokens in inputs)
    run = partial(torch.ops.pace.multi_head_attention, q, k, v, None, False)
    return TimedCall(run, lambda out: out.transpose(1, 2))


def _norm(inputs: NormInputs) -> TimedCall:
    return TimedCall(partial(torch.ops.pace.rmsnorm.default, inputs.x, inputs.weight, EPS), Normed)


def _add_norm(inputs: NormInputs) -> TimedCall:
    """Add and normalise into new tensors, since PACE has no form that works in place."""
    return TimedCall(partial(torch.ops.pace.fused_add_rmsnorm.default, *inputs, EPS), lambda results: Normed(*results))
