"""Tiny random models of transformers, and the comparison of attnkit with `eager` on them."""

from functools import cache

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from attnkit.compat.transformers import patch

LENGTH, WINDOW = 19, 5
SIZES = {
    **{"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "initializer_range": 0.3,  # at the default, attention is nearly uniform and hides errors in the scores
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_HYBRID = {**_GROUPED, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {
    **{"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 2},
    **{"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 12},
}
DECODERS = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": WINDOW},
    "qwen3": {**_HYBRID, "use_sliding_window": True},
    "gemma2": {**_HYBRID, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": {**_HYBRID, "query_pre_attn_scalar": 4},
    "gpt_oss": {**_HYBRID, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {
        **_GROUPED,
        **{"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 32},
    },
    "cohere2": _HYBRID,
    "olmo2": _GROUPED,
    "phi3": {"num_key_value_heads": 2, "sliding_window": WINDOW},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.3},
    "deepseek_v2": {**_LATENT, "q_lora_rank": None, "attention_bias": True},
    "deepseek_v3": _LATENT,
    "deepseek_v32": {**_LATENT, "index_topk": 6, "index_head_dim": 16, "index_n_heads": 8},
    "doge": {"num_key_value_heads": 2},
    "falcon": {"alibi": True},
}


def stock(family, auto=AutoModelForCausalLM, implementation="eager", **options):
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model = auto.from_config(AutoConfig.for_model(family, **options), attn_implementation=implementation).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:  # they start as ones or zeros, which would hide a weight that is not applied
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def build(family, auto=AutoModelForCausalLM, patched=True, **options):
    """The same model twice: patched, or else with attnkit's attention alone, and with `eager`."""
    ours = stock(family, auto, "eager" if patched else "attnkit", **options)
    if patched:
        patch(ours)
    return ours, stock(family, auto, **options)


def new_decoder(family, patched=True, **options):
    return build(family, patched=patched, **SIZES | DECODERS[family] | options)


decoder = cache(new_decoder)
"""For tests that leave the models as they are."""


def tokens(length=LENGTH, batch=2):
    return torch.randint(3, SIZES["vocab_size"], (batch, length), generator=torch.Generator().manual_seed(length))


def padding(kind, length=LENGTH):
    mask = torch.ones(2, length, dtype=torch.long)
    hidden = {"none": [], "left": [0, 1, 2], "right": [-3, -2, -1], "holes": [0, 6, 7, -3]}[kind]
    mask[0, hidden] = 0
    return mask


def relative_error(got, wanted):
    assert got.shape == wanted.shape
    return ((got - wanted).abs().max() / wanted.abs().max()).item()


def assert_agree(models, run):
    with torch.no_grad():
        assert relative_error(*map(run, models)) < 1e-4


def assert_gradients_agree(models, loss):
    def gradients(model):
        found = torch.autograd.grad(loss(model), list(model.parameters()), allow_unused=True, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in found])

    assert relative_error(*map(gradients, models)) < 1e-4


def generated_logits(model, ids, mask, steps=3, **options):
    settings = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(ids, attention_mask=mask, max_new_tokens=steps, **settings, **options).logits)
