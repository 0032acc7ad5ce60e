"""A script: under transformers 4, `flash_attention_2` on the drop-in gives the results of `eager`."""

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "initializer_range": 0.3}
IDS = torch.randint(3, 96, (2, 19), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(19) >= torch.tensor([[3], [0]])).long()
RIGHT = LEFT.flip(1)


def build(auto, family, implementation, **options):
    torch.manual_seed(0)
    return auto.from_config(AutoConfig.for_model(family, **SIZES | options), attn_implementation=implementation).eval()


def assert_agree(models, run, tolerance=1e-4):
    got, wanted = map(run, models)
    assert (got - wanted).abs().max() <= tolerance * wanted.abs().max()


def gradients(model, results):
    found = torch.autograd.grad(results.sin().sum(), list(model.parameters()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


def check_decoder(family, **options):
    models = [build(AutoModelForCausalLM, family, "eager", num_key_value_heads=2, **options) for _ in range(2)]
    models[0].set_attn_implementation("flash_attention_2")
    assert [model.config._attn_implementation for model in models] == ["flash_attention_2", "eager"]
    packed = {"position_ids": torch.cat([torch.arange(7), torch.arange(12)])[None], "use_cache": False}
    greedy = {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    assert_agree(models, lambda model: model(IDS).logits)
    assert_agree(models, lambda model: model(IDS[:1], **packed).logits)
    assert_agree(models, lambda model: torch.stack(model.generate(IDS, attention_mask=LEFT, **greedy).logits))
    assert_agree(models, lambda model: gradients(model, model(IDS, attention_mask=RIGHT).logits[RIGHT.bool()]))


def check_encoder(family, tolerance, **options):
    def encode(model):
        return model(IDS, attention_mask=RIGHT).last_hidden_state[RIGHT.bool()]

    models = [build(AutoModel, family, name, **options) for name in ("flash_attention_2", "eager")]
    assert_agree(models, encode, tolerance)
    assert_agree(models, lambda model: gradients(model, encode(model)), tolerance)
    assert build(AutoModel, family, None, **options).config._attn_implementation == "sdpa"


assert transformers.__version__.startswith("4.")
check_decoder("llama")
check_decoder("mistral", sliding_window=5)
check_encoder("distilbert", 1e-4, hidden_dim=32)
# Its own code rounds q, k and v to bfloat16 for FlashAttention.
check_encoder("modernbert", 3e-2, local_attention=6, reference_compile=False, initializer_cutoff_factor=1.0)
