"""A DeepSeek-V2-Lite attention layer with random weights: prefill and decode, beside transformers' own module."""

import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import DeepseekV2Config, DynamicCache
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Attention, DeepseekV2RotaryEmbedding

import attnkit

V2_LITE = {"hidden_size": 2048, "num_attention_heads": 16, "q_lora_rank": None}
PAGE_SIZE = 128


def timed(function: Callable[..., Tensor], *arguments: object) -> tuple[Tensor, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


@torch.inference_mode()
def compare(sizes: dict, steps: list[int]) -> Iterator[tuple[float, float, float]]:
    """Yield the relative difference, transformers' seconds and ours, for each step's number of new tokens."""
    config = DeepseekV2Config(**sizes, attn_implementation="sdpa")
    attention, rotary, past = DeepseekV2Attention(config, 0).eval(), DeepseekV2RotaryEmbedding(config), DynamicCache()

    layer = attnkit.nn.MLAAttention.from_transformers(attention)
    pages = -(-sum(steps) // PAGE_SIZE)
    cache, table = layer.new_cache(pages, PAGE_SIZE), torch.randperm(pages)[None]

    def stock(x: Tensor, positions: Tensor) -> Tensor:
        return attention(x, cache=past, position_embeddings=rotary(x, positions))[0]

    def ours(x: Tensor, positions: Tensor) -> Tensor:
        slots = table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        return layer(x, rotary(x, positions), slots, cache, block_table=table, seqused_kv=positions[:, -1] + 1)

    for positions in torch.arange(sum(steps))[None].split(steps, dim=1):
        x = torch.randn(*positions.shape, config.hidden_size)
        (expected, stock_seconds), (out, seconds) = timed(stock, x, positions), timed(ours, x, positions)
        yield ((out - expected).norm() / expected.norm()).item(), stock_seconds, seconds


def main(prompt: int = 2000) -> None:
    steps = [prompt, 1, 1, 1, 1]
    print("The first prefill and the first decode may compile kernels.")
    print("tokens  difference  transformers     attnkit")
    for tokens, (difference, stock_seconds, seconds) in zip(steps, compare(V2_LITE, steps), strict=True):
        print(f"{tokens:6}  {difference:10.1e}  {stock_seconds * 1e3:9.1f} ms  {seconds * 1e3:7.1f} ms")


if __name__ == "__main__":
    main()
