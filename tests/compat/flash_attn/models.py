"""A script: transformers' models give the logits of `eager` with `flash_attention_2`, once the drop-in is installed."""

import copy
from pkgutil import resolve_name
from unittest import mock

import torch
from transformers import GenerationConfig
from transformers.utils import is_flash_attn_2_available, is_flash_attn_greater_or_equal

from tests.compat.tiny_models import assert_agree, decoder, generated_logits, padding, tokens


def check_family(family):
    eager = decoder(family)[1]
    flash = copy.deepcopy(eager)
    flash.set_attn_implementation("flash_attention_2")
    assert flash.config._attn_implementation == "flash_attention_2"
    models, mask = (flash, eager), padding("left")
    positions = torch.cat([torch.arange(7), torch.arange(12)])[None]
    assert_agree(models, lambda model: model(tokens()).logits)
    assert_agree(models, lambda model: generated_logits(model, tokens(), mask))
    assert_agree(models, lambda model: model(tokens(batch=1), position_ids=positions, use_cache=False).logits)
    return models


def check_training(models):
    mask = padding("right")
    for model in models:
        model(tokens(), attention_mask=mask).logits[mask.bool()].square().mean().backward()
    gradients = ([parameter.grad for parameter in model.parameters()] for model in models)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def check_continuous_batching(models):
    (flash, eager), prompts = models, [tokens(length, batch=1)[0].tolist() for length in (9, 4)]
    settings = GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    from transformers import ContinuousBatchingConfig

    sizes = ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=32)
    allocator = "transformers.generation.continuous_batching.cache_allocators.FullAttentionCacheAllocator"
    with mock.patch(f"{allocator}.update", autospec=True, side_effect=resolve_name(allocator).update) as update:
        replies = flash.generate_batch(prompts, settings, continuous_batching_config=sizes, progress_bar=False)
    assert {len(call.args[4]) for call in update.call_args_list} == {0}, "it gathered a copy of the cache"
    assert flash.config._attn_implementation == "flash_attention_2"
    wanted = [eager.generate(torch.tensor([prompt]), settings)[0, -4:].tolist() for prompt in prompts]
    assert [reply.generated_tokens for reply in replies.values()] == wanted


assert is_flash_attn_2_available()
assert is_flash_attn_greater_or_equal("2.6.0")
for name in ("mistral", "gemma2", "gpt_oss", "deepseek_v3"):
    check_family(name)
llama = check_family("llama")
check_training(llama)
check_continuous_batching(llama)
