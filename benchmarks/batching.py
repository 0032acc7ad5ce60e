"""Tokens a second of transformers' `generate_batch`, stock and patched, for 16 requests of mixed lengths.

The time is that of the whole call, with the prompts and the cache's allocation. The sides take turns, and each one's
best round counts. The prompts are cut from Python's language reference, which comes with the interpreter.
"""

import argparse
import time
from pydoc_data.topics import topics
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import attnkit

REQUESTS, PAGE_SIZE = 16, 256
SIDES = ("stock", "patched")


def generate(model: Any, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    settings = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    pages = sum((len(prompt) + new_tokens) // PAGE_SIZE + 1 for prompt in prompts)
    sizes = ContinuousBatchingConfig(num_blocks=2 * pages, page_size=PAGE_SIZE)  # by default, 60% of the memory
    replies = [reply.generated_tokens for reply in model.generate_batch(prompts, settings, sizes).values()]
    if list(map(len, replies)) != [new_tokens] * len(prompts):
        raise SystemExit("a request failed")
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--longest", type=int, default=128, help="tokens; the prompts rise evenly to this length")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = [" ".join(text.split()) for text in sorted(topics.values(), key=len)[-REQUESTS:]]
    prompts = [
        tokenizer(text, truncation=True, max_length=max(1, options.longest * number // REQUESTS)).input_ids
        for number, text in enumerate(texts, 1)
    ]
    models = {name: AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype) for name in SIDES}
    attnkit.patch(models["patched"])
    generate(models["patched"], prompts, 3)  # compiles the kernels

    seconds: dict[str, list[float]] = {name: [] for name in SIDES}
    replies = {}
    for _ in range(options.rounds):
        for name, model in models.items():
            start = time.perf_counter()
            replies[name] = generate(model, prompts, options.new_tokens)
            seconds[name].append(time.perf_counter() - start)

    print(f"{options.dtype}: {sum(map(len, prompts))} tokens of prompts, and {options.new_tokens} new ones for each")
    for name in SIDES:
        best = min(seconds[name])
        print(f"{name:8}{REQUESTS * options.new_tokens / best:7.1f} tokens/s{min(seconds['stock']) / best:6.2f}x")
    print(f"{sum(a == b for a, b in zip(*replies.values(), strict=True))} of {REQUESTS} replies are the same")


if __name__ == "__main__":
    main()
