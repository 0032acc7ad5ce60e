"""Qwen3's and DeepSeek-V3's decoders, written as for an Ascend machine. Start it with `attnkit run --device npu`.

Each takes the weights of a tiny random model from transformers, and generates from a paged cache. Its greedy tokens
are printed beside that model's own. DeepSeek's layers are the dense ones, without experts.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DeepseekV3Config, Qwen3Config

PROMPTS = [[5, 81, 17], [9, 2, 64, 33, 120, 7, 41, 98, 12, 76, 50]]
PAGES, PAGE_SIZE = 16, 8
SIZES: dict[str, Any] = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "eos_token_id": None}
LATENT_SIZES: dict[str, Any] = {"q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 16}
LATENT_SIZES |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16}


class Step(NamedTuple):
    """What all layers know about the packed tokens of one step."""

    positions: Tensor
    slots: Tensor
    totals: list[int]
    lengths: list[int]
    block_table: Tensor
    causal: Tensor
    cos_sin_cache: Tensor

    def attend(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, scale: float, **ropes: Tensor) -> Tensor:
        out: Tensor = torch_npu.npu_fused_infer_attention_score(
            *(q, k_cache.flatten(2), v_cache.flatten(2)),
            input_layout="TND",
            num_heads=q.shape[1],
            num_key_value_heads=k_cache.shape[2],
            scale=scale,
            block_table=self.block_table,
            block_size=PAGE_SIZE,
            actual_seq_lengths=self.totals,
            actual_seq_lengths_kv=self.lengths,
            sparse_mode=3,
            atten_mask=self.causal,
            **ropes,
        )[0]
        return out


def joined(*layers: nn.Linear) -> Tensor:
    """Return the layers' weights as one matrix of (in, out), on the NPU."""
    weight: Tensor = torch_npu.npu_format_cast(torch.cat([layer.weight for layer in layers]).T.npu(), 29)
    return weight


def pages(heads: int, channels: int) -> Tensor:
    return torch.zeros(PAGES, PAGE_SIZE, heads, channels, device="npu")


class QwenAttention:
    """Grouped queries, with a norm on each head of the queries and the keys."""

    def __init__(self, stock: Any) -> None:
        self.head_size, kv_heads = stock.head_dim, stock.config.num_key_value_heads
        self.heads, self.eps = [stock.config.num_attention_heads, kv_heads, kv_heads], stock.config.rms_norm_eps
        self.qkv, self.o = joined(stock.q_proj, stock.k_proj, stock.v_proj), joined(stock.o_proj)
        self.q_gamma, self.k_gamma = stock.q_norm.weight.npu(), stock.k_norm.weight.npu()
        self.k_cache, self.v_cache = pages(kv_heads, self.head_size), pages(kv_heads, self.head_size)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = (x @ self.qkv).unflatten(1, (-1, self.head_size)).split(self.heads, 1)
        q, _ = torch_npu.npu_rms_norm(q, self.q_gamma, self.eps)
        k, _ = torch_npu.npu_rms_norm(k, self.k_gamma, self.eps)
        flat_q, flat_k = q.view(len(x), -1), k.view(len(x), -1)
        torch_npu._npu_rotary_embedding(step.positions, flat_q, flat_k, self.head_size, step.cos_sin_cache, True)
        torch_npu._npu_reshape_and_cache(k, v, self.k_cache, self.v_cache, step.slots)
        return step.attend(q, self.k_cache, self.v_cache, self.head_size**-0.5).flatten(1) @ self.o


class LatentAttention:
    """MLA with the keys' projection absorbed into the queries, so that attention reads the latents alone."""

    def __init__(self, stock: Any) -> None:
        by_head = stock.kv_b_proj.weight.npu().unflatten(0, (stock.num_heads, -1))
        uk, uv = by_head.split([stock.qk_nope_head_dim, stock.v_head_dim], 1)
        self.weights = joined(stock.q_a_proj), joined(stock.q_b_proj), uk, joined(stock.kv_a_proj_with_mqa)
        self.gammas = stock.q_a_layernorm.weight.npu(), stock.kv_a_layernorm.weight.npu()
        self.uv, self.o, self.scale = uv.mT, joined(stock.o_proj), stock.scaling
        self.eps = stock.q_a_layernorm.variance_epsilon
        self.kv_cache, self.kr_cache = pages(1, stock.kv_lora_rank), pages(1, stock.qk_rope_head_dim)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        cos, sin = (half.repeat(1, 2) for half in step.cos_sin_cache[step.positions].chunk(2, 1))
        q, q_rope, *_ = torch_npu.npu_mla_prolog_v3(
            *(x, *self.weights, *self.gammas, sin, cos, self.kv_cache, self.kr_cache),
            cache_index=step.slots,
            rmsnorm_epsilon_cq=self.eps,
            rmsnorm_epsilon_ckv=self.eps,
        )
        ropes = {"query_rope": q_rope, "key_rope": self.kr_cache.flatten(2)}
        latents = step.attend(q, self.kv_cache, self.kv_cache, self.scale, **ropes)
        values: Tensor = torch_npu.npu_transpose_batchmatmul(latents, self.uv, perm_x1=[1, 0, 2])
        return values.flatten(1) @ self.o


class Layer:
    def __init__(self, stock: Any) -> None:
        is_latent = hasattr(stock.self_attn, "kv_b_proj")
        self.attention = LatentAttention(stock.self_attn) if is_latent else QwenAttention(stock.self_attn)
        self.gate_up, self.down = joined(stock.mlp.gate_proj, stock.mlp.up_proj), joined(stock.mlp.down_proj)
        self.gammas = stock.input_layernorm.weight.npu(), stock.post_attention_layernorm.weight.npu()
        self.eps = stock.input_layernorm.variance_epsilon

    def __call__(self, x: Tensor, residual: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        x, _, residual = torch_npu.npu_add_rms_norm(x, residual, self.gammas[0], self.eps)
        x, _, residual = torch_npu.npu_add_rms_norm(self.attention(x, step), residual, self.gammas[1], self.eps)
        return torch_npu.npu_swiglu(x @ self.gate_up) @ self.down, residual


class Decoder:
    def __init__(self, stock: Any) -> None:
        self.embedding, self.head = stock.model.embed_tokens.weight.npu(), joined(stock.lm_head)
        self.layers = [Layer(layer) for layer in stock.model.layers]
        self.gamma, self.eps = stock.model.norm.weight.npu(), stock.config.rms_norm_eps
        angles = torch.arange(PAGES * PAGE_SIZE)[:, None] * stock.model.rotary_emb.inv_freq
        self.cos_sin_cache = torch.cat([angles.cos(), angles.sin()], 1).npu()
        self.causal = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)

    def logits(self, tokens: list[list[int]], lengths: list[int], table: Tensor) -> Tensor:
        """Return each sequence's next logits. `tokens` are the last of its `lengths`, and the rest are cached."""
        places = [(b, j) for b, length in enumerate(lengths) for j in range(length - len(tokens[b]), length)]
        sequences, positions = torch.tensor(places, device="npu").T
        slots = table[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        step = Step(positions, slots, [*accumulate(map(len, tokens))], lengths, table, self.causal, self.cos_sin_cache)
        x = self.embedding[torch.tensor([token for run in tokens for token in run]).npu()]
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x, residual = layer(x, residual, step)
        x, _, _ = torch_npu.npu_add_rms_norm(x, residual, self.gamma, self.eps)
        return x[[total - 1 for total in step.totals]] @ self.head

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        table = torch.randperm(PAGES, dtype=torch.int32).view(len(prompts), -1).npu()
        tokens, answers = prompts, []
        for done in range(new_tokens):
            answers.append(self.logits(tokens, [len(prompt) + done for prompt in prompts], table).argmax(-1))
            tokens = answers[-1][:, None].tolist()
        torch.npu.synchronize()
        return torch.stack(answers, 1).cpu().tolist()


def random_model(config: Any) -> Any:
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:  # they start as ones, which would hide a mix-up
            weight.uniform_(0.5, 1.5)
    return model


@torch.no_grad()
def main(new_tokens: int = 12) -> None:
    torch.npu.set_device(0)
    torch.manual_seed(0)
    configs = {
        "Qwen3": Qwen3Config(**SIZES, num_key_value_heads=2, head_dim=16),
        "DeepSeek-V3": DeepseekV3Config(**SIZES, **LATENT_SIZES, num_key_value_heads=4),
    }
    for name, config in configs.items():
        stock = random_model(config)
        for prompt, answer in zip(PROMPTS, Decoder(stock).generate(PROMPTS, new_tokens), strict=True):
            theirs = stock.generate(torch.tensor([prompt]), max_new_tokens=new_tokens, do_sample=False)
            print(f"{name:12} torch_npu:    {answer}")
            print(f"{name:12} transformers: {theirs[0, len(prompt) :].tolist()}")


if __name__ == "__main__":
    main()
