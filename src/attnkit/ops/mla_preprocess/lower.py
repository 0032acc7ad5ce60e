"""From the arguments of `mla_preprocess` to an `MlaPreprocessProblem`."""

import torch

from attnkit.ops.checks import FLOATS, INDICES, Specs, bad_shape, check_dtype, check_one_device, check_shape, required
from attnkit.ops.mla_preprocess.caches import lower_caches, two_parts
from attnkit.ops.mla_preprocess.options import CacheMode, Options
from attnkit.ops.mla_preprocess.weights import lower_weights
from attnkit.problem.mla_preprocess import Activations, MlaPreprocessProblem, Rotation
from attnkit.problem.view import Spec, View


def lower(specs: Specs, options: Options) -> tuple[MlaPreprocessProblem, list[Spec]]:
    """The problem, and the results that the call returns."""
    x, slots, mode = required(specs, "x"), required(specs, "slot_mapping"), CacheMode(options.cache_mode)
    check_one_device(specs.values())
    check_dtype(x, FLOATS)
    if len(x.shape) != 2 or x.shape[1] == 0:
        raise bad_shape(x, "(tokens, hidden size)")
    tokens, hidden = x.shape
    check_dtype(slots, INDICES)
    check_shape(slots, (tokens,), why=", one for each token")
    weights = lower_weights(specs, options, x.dtype, hidden)
    heads, latent, rotary = weights.absorbed.shape.head, weights.absorbed.channels, weights.rotary
    latent_cache, rope_cache = lower_caches(specs, mode, x.dtype, latent, rotary)

    if mode is CacheMode.COMBINED:
        results = [Spec.dense("q", x.dtype, (tokens, heads, latent + rotary), x.device)]
        q_nope, q_rope = two_parts(View.of(results[0], "SND"), latent, "q_rope")
    else:
        results = [
            Spec.dense("q_nope", latent_cache.element.dtype, (tokens, heads, latent), x.device),
            Spec.dense("q_rope", x.dtype, (tokens, heads, rotary), x.device),
        ]
        q_nope, q_rope = (View.of(result, "SND") for result in results)
    if options.return_q_latent:
        results.append(Spec.dense("q_latent", x.dtype, (tokens, weights.up.weight.channels), x.device))
    problem = MlaPreprocessProblem(
        x=View.of(x, "SD"),
        rotation=_rotation(specs, tokens, rotary),
        activations=Activations(options.quant_mode),
        eps=options.eps,
        slots=View.of(slots, "S"),
        latent_cache=latent_cache,
        rope_cache=rope_cache,
        q_nope=q_nope,
        q_rope=q_rope,
        q_latent=View.of(results[-1], "SD") if options.return_q_latent else None,
        **weights._asdict(),
    )
    return problem, results


def _rotation(specs: Specs, tokens: int, rotary: int) -> Rotation | None:
    if "cos" not in specs and "sin" not in specs:
        return None
    tables = required(specs, "cos", " with sin"), required(specs, "sin", " with cos")
    for table in tables:
        check_dtype(table, dict.fromkeys((specs["x"].dtype, torch.float32)))
        check_shape(table, (tokens, rotary), why=", a row of R for each token")
    return Rotation(*(View.of(table, "SD") for table in tables))
