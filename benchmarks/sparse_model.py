"""A DeepSeek-V3.2 layer with random weights at a long context, stock and patched."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from attnkit.compat.transformers import patch

SIZES = {"vocab_size": 1024, "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 1, "q_lora_rank": 384}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 16, "index_n_heads": 8}


def prefill(model: Any, tokens: int) -> Callable[[], Any]:
    return lambda: model(torch.randint(1024, (1, tokens)), logits_to_keep=1)


def decode(model: Any, tokens: int) -> Callable[[], Any]:
    """Return a step after so many tokens, whose cache is filled with noise."""
    config, cache = model.config, model(torch.zeros(1, 1, dtype=torch.long)).cache
    layer = cache.layers[0]
    layer.keys = torch.randn(1, 1, tokens, config.kv_lora_rank, dtype=model.dtype)
    layer.values = torch.randn(1, 1, tokens, config.qk_rope_head_dim, dtype=model.dtype)
    layer.compressed_states["indexer"] = torch.randn(1, tokens, config.index_head_dim, dtype=model.dtype)
    return lambda: model(torch.randint(1024, (1, 1)), cache=cache)


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill", type=int, nargs="*", default=[64, 1024, 4096])
    parser.add_argument("--decode", type=int, nargs="*", default=[64, 4096, 32768])
    parser.add_argument("--topk", type=int, default=2048)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    config = AutoConfig.for_model("deepseek_v32", index_topk=options.topk, **SIZES)
    stock = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype)).eval()
    patch(patched := copy.deepcopy(stock))
    for workload, lengths in ((prefill, options.prefill), (decode, options.decode)):
        for tokens in lengths:
            runs = [workload(model, tokens) for model in (stock, patched)]
            runs[1]()  # loads the kernels
            times = zip(*([seconds(run) for run in runs] for _ in range(options.rounds)), strict=True)
            theirs, ours = (1e3 * statistics.median(each) for each in times)
            print(f"{workload.__name__} {tokens}: stock {theirs:.1f} ms, patched {ours:.1f} ms, {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
