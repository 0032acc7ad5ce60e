"""SmolLM2 as it would be written for Ascend: paged prefill, then decode. Start it with `attnkit run`."""

from itertools import accumulate
from typing import Any

import torch
import torch_npu
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "A lighthouse keeper climbs the stairs at dusk, trims the wick, and"]
PAGE_SIZE = 8
CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def forward(model: Any, tokens: list[list[int]], lengths: list[int], cache: Tensor, table: Tensor) -> Tensor:
    """Return each sequence's next token. `tokens` are the last of its `lengths`, and the rest are in the cache."""
    config, decoder = model.config, model.model
    heads, kv_heads, eps = config.num_attention_heads, config.num_key_value_heads, config.rms_norm_eps
    places = [(b, j) for b, length in enumerate(lengths) for j in range(length - len(tokens[b]), length)]
    sequences, positions = torch.tensor(places).T
    slots = table[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    totals, scale = list(accumulate(map(len, tokens))), config.head_dim**-0.5

    def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        if len(q) == len(lengths):
            out, context = torch.empty_like(q), torch.tensor(lengths, dtype=torch.int32)
            torch_npu._npu_paged_attention(q, k_cache, v_cache, kv_heads, heads, scale, table, context, out)
            return out
        return torch_npu.npu_fused_infer_attention_score(
            *(q, k_cache.flatten(2), v_cache.flatten(2)),
            input_layout="TND",
            num_heads=heads,
            num_key_value_heads=kv_heads,
            scale=scale,
            block_table=table,
            block_size=PAGE_SIZE,
            actual_seq_lengths=totals,
            actual_seq_lengths_kv=lengths,
            sparse_mode=3,
            atten_mask=CAUSAL,
        )[0]

    x = decoder.embed_tokens(torch.tensor([token for run in tokens for token in run]))
    residual = torch.zeros_like(x)
    cos, sin = (angles[0, :, None] for angles in decoder.rotary_emb(x, positions[None]))
    for layer, (k_cache, v_cache) in zip(decoder.layers, cache, strict=True):
        attention = layer.self_attn
        x, _, residual = torch_npu.npu_add_rms_norm(x, residual, layer.input_layernorm.weight, eps)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (project(x).unflatten(1, (-1, config.head_dim)) for project in projections)
        q, k = torch_npu.npu_rotary_mul(q, cos, sin), torch_npu.npu_rotary_mul(k, cos, sin)
        torch_npu._npu_reshape_and_cache(k, v, k_cache, v_cache, slots)
        x = attention.o_proj(attend(q, k_cache, v_cache).flatten(1))
        x, _, residual = torch_npu.npu_add_rms_norm(x, residual, layer.post_attention_layernorm.weight, eps)
        x = layer.mlp(x)
    x, _ = torch_npu.npu_rms_norm((x + residual)[torch.tensor(totals) - 1], decoder.norm.weight, eps)
    return model.lm_head(x).argmax(-1)


@torch.inference_mode()
def generate(model: Any, prompts: list[list[int]], new_tokens: int) -> Tensor:
    config, width = model.config, (max(map(len, prompts)) + new_tokens) // PAGE_SIZE + 1
    table = torch.randperm(len(prompts) * width, dtype=torch.int32).view(-1, width)
    shape = config.num_hidden_layers, 2, table.numel(), PAGE_SIZE, config.num_key_value_heads, config.head_dim
    cache, tokens, answers = torch.empty(shape, dtype=model.dtype), prompts, []
    for step in range(new_tokens):
        answers.append(forward(model, tokens, [len(prompt) + step for prompt in prompts], cache, table))
        tokens = answers[-1][:, None].tolist()
    return torch.stack(answers, 1)


def main(new_tokens: int = 24) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    answers = generate(model, tokenizer(PROMPTS).input_ids, new_tokens)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        print(f"> {prompt}{tokenizer.decode(answer)}")


if __name__ == "__main__":
    main()
