"""AMD's PACE, loaded without its serving stack."""

from functools import partial
from importlib.metadata import distribution

import torch

from attnkit.cli.bench.attention import Attention, Inputs
from attnkit.cli.bench.norm import EPS, Norm, Normed, NormInputs
from attnkit.cli.bench.workload import Call, Forms
from attnkit.cli.tensors import heads_first

_PAGE_SIZE = 128

torch.ops.load_library(str(distribution("amd-pace").locate_file("pace/lib/libpace_cpp.so")))


def attention(work: Attention) -> Forms:
    if work.latent_size or work.dtype != torch.bfloat16:
        return {}
    if work.decode or work.causal:
        return {"SlabPool": partial(_slab_pool, work)}
    return {} if work.ragged else {"multi_head_attention": partial(_multi_head, work)}


def norm(work: Norm) -> Forms:
    if work.quantised:
        return {}
    return {"new results": _add_norm} if work.residual else {"rmsnorm": _norm}


def _slab_pool(work: Attention, inputs: Inputs) -> Call:
    """The pool chooses its own pages, so they are not shuffled."""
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

    return Call(attend if work.decode else prefill, lambda out: out)


def _multi_head(work: Attention, inputs: Inputs) -> Call:
    q, k, v = (heads_first(work.batched(tokens)) for tokens in inputs)
    return Call(partial(torch.ops.pace.multi_head_attention, q, k, v, None, False), lambda out: out.transpose(1, 2))


def _norm(inputs: NormInputs) -> Call:
    return Call(partial(torch.ops.pace.rmsnorm.default, inputs.x, inputs.weight, EPS), Normed)


def _add_norm(inputs: NormInputs) -> Call:
    """It has no form that works in place."""
    return Call(partial(torch.ops.pace.fused_add_rmsnorm.default, *inputs, EPS), lambda results: Normed(*results))
