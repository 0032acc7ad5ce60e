"""The worker's side of `generation`: one model in three forms, which share weights and take turns token by token."""

import statistics
import time
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from attnkit.bench.generation import PLAIN, GenerationTurn, GenerationWorkload
from attnkit.bench.workloads.model import PATCHED, STOCK, sharing_weights
from attnkit.compat.modules.mixins import mix_in
from attnkit.compat.transformers import patch
from attnkit.compat.transformers.model import GeneratingModel
from attnkit.samples import distance

_FIRST_TOKEN = {"max_new_tokens": 1, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
_WARM_UP_TOKENS = 256
_TOKENS_IN_A_TURN = 160  # a shorter prompt is repeated, as one run of it would be mostly noise


def prepare(work: GenerationWorkload) -> str | None:
    """Load and warm up the models. Return why they cannot be timed, or None if they can."""
    try:
        _forms(work.model, work.dtype)
    except OSError as error:
        return f"{work.model} could not be loaded: {str(error).splitlines()[0]}"
    one_round(work._replace(prompt=min(work.prompt, _WARM_UP_TOKENS), steps=2), backwards=False)
    return None


@torch.no_grad()
def one_round(work: GenerationWorkload, backwards: bool) -> dict[str, GenerationTurn]:
    """Time each form on a prompt and its decode steps. All get the same random tokens, whatever they predict."""
    forms = _forms(work.model, work.dtype)
    vocabulary, generator = forms[STOCK].config.vocab_size, torch.Generator().manual_seed(0)
    prompt, rest = (torch.randint(vocabulary, (1, count), generator=generator) for count in (work.prompt, work.steps))
    prompts = [prompt] * max(1, _TOKENS_IN_A_TURN // work.prompt)
    order = list(forms)[::-1] if backwards else list(forms)
    caches: dict[str, Any] = {}
    seconds: dict[str, list[float]] = {name: [] for name in forms}
    logits: dict[str, list[Tensor]] = {name: [] for name in forms}
    for tokens in (*prompts, *rest.split(1, dim=1)):
        for name in order:
            start = time.perf_counter()
            if tokens is prompt:
                output = forms[name].generate(prompt, attention_mask=torch.ones_like(prompt), **_FIRST_TOKEN)
            else:
                output = forms[name](tokens, cache=caches[name])
            seconds[name].append(time.perf_counter() - start)
            caches[name] = output.cache
            logits[name].append(output.logits[0].float())
    wanted = torch.cat(logits[STOCK])
    return {
        name: GenerationTurn(
            statistics.median(seconds[name][: len(prompts)]),
            statistics.mean(seconds[name][len(prompts) :]),
            distance(torch.cat(logits[name]), wanted),
        )
        for name in forms
    }


@cache
def _forms(name: str, dtype: torch.dtype) -> dict[str, Any]:
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="sdpa")
    patched, plain = sharing_weights(stock), sharing_weights(stock)
    patch(patched)
    AttentionInterface.register("gqa_packed", _gqa_packed_attention)
    AttentionMaskInterface.register("gqa_packed", sdpa_mask)
    plain.set_attn_implementation("gqa_packed")
    mix_in(plain, GeneratingModel)  # which uses no kernel of ours
    return {PATCHED: patched, STOCK: stock, PLAIN: plain}


def _gqa_packed_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """Attend with GQA packing in decode: a KV head's query heads become rows, so that its keys are read once."""
    if q.shape[2] > 1 or mask is not None:
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    out = scaled_dot_product_attention(q.reshape(*k.shape[:2], -1, q.shape[-1]), k, v, scale=options["scaling"])
    return out.reshape(len(q), 1, q.shape[1], -1), None
