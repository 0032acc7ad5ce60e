"""SmolLM2 answers several prompts at once from one paged cache, with chunks of prefill among the decodes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import attnkit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Name three colours.",
    "A lighthouse keeper climbs the stairs at dusk, trims the wick, winds the clockwork that turns the lens, and "
    "writes the weather in the log. In the morning he puts out the lamp. What does he write in the log?",
    "What is the capital of France?",
    "Explain in one sentence why the sky is blue on a clear day.",
]
PAGES, PAGE_SIZE = 64, 16
STEP_TOKENS = 48


@dataclass
class Request:
    prompt: list[int]
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def pending(self) -> list[int]:
        """The rest of the prompt, or the latest token of the answer."""
        return (self.prompt + self.answer)[self.cached :]


Batch = list[tuple[Request, range]]
"""The positions of each request that one step computes."""


class Step:
    """What all layers share in one pass through the model."""

    def __init__(self, batch: Batch, cache: Tensor, config: Any) -> None:
        self.cache = cache
        slots = [request.pages[j // PAGE_SIZE] * PAGE_SIZE + j % PAGE_SIZE for request, run in batch for j in run]
        self.slots = torch.tensor(slots)
        width = max(len(request.pages) for request, _ in batch)
        self.table = torch.tensor([request.pages + [-1] * (width - len(request.pages)) for request, _ in batch])
        self.options: dict[str, Any] = {
            "cu_seqlens_q": torch.tensor([0, *accumulate(len(run) for _, run in batch)]),
            "seqused_kv": torch.tensor([run.stop for _, run in batch]),
            "mask_mode": "causal",
            "layout_q": "TND",
            "layout_kv": "PA_BBND",
        }
        sizes = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.plan = attnkit.flash_attn_metadata(*sizes, **self.options)


def paged_attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, step: Step, **_: Any
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))  # the model sees the batch as one sequence, (1, N, T, D)
    k_cache, v_cache = step.cache[layer.layer_idx]
    attnkit.write_kv_cache(k, v, k_cache, v_cache, step.slots)
    out = attnkit.flash_attn(q, k_cache, v_cache, block_table=step.table, metadata=step.plan, **step.options)
    return out[None], None


AttentionInterface.register("attnkit_paged", paged_attention)


def schedule(requests: list[Request], free_pages: list[int]) -> Batch:
    """Choose one step's tokens: decodes come first, and prompts fill the room that is left."""
    batch, room = [], STEP_TOKENS
    for request in sorted(requests, key=lambda request: not request.answer):
        if count := min(len(request.pending), room):
            while len(request.pages) * PAGE_SIZE < request.cached + count:
                request.pages.append(free_pages.pop())  # a real server would evict a request when none is left
            batch.append((request, range(request.cached, request.cached + count)))
            room -= count
    return batch


@torch.inference_mode()
def serve(model: Any, requests: list[Request], max_new_tokens: int) -> Iterator[Batch]:
    """Answer the requests greedily, and yield each step's batch."""
    config, free_pages, running = model.config, list(range(PAGES)), list(requests)
    shape = config.num_hidden_layers, 2, PAGES, PAGE_SIZE, config.num_key_value_heads, config.head_dim
    cache = torch.empty(shape, dtype=model.dtype)
    while batch := schedule(running, free_pages):
        step = Step(batch, cache, config)
        tokens = torch.tensor([[token for request, run in batch for token in request.pending[: len(run)]]])
        positions = torch.tensor([[position for _, run in batch for position in run]])
        last = step.options["cu_seqlens_q"][1:] - 1
        logits = model(tokens, position_ids=positions, logits_to_keep=last, use_cache=False, step=step).logits
        for (request, run), token in zip(batch, logits[0].argmax(-1).tolist(), strict=True):
            request.cached = run.stop
            if not request.pending:
                request.answer.append(token)
                if token == config.eos_token_id or len(request.answer) == max_new_tokens:
                    running.remove(request)
                    free_pages += request.pages
        yield batch


def load() -> tuple[Any, Any, list[Request]]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="attnkit_paged")
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return model, tokenizer, [Request(prompt) for prompt in prompts]


def main(max_new_tokens: int = 32) -> None:
    model, tokenizer, requests = load()
    steps = [[len(run) for _, run in batch] for batch in serve(model, requests, max_new_tokens)]
    print("Tokens of each request in each step:", *steps)
    for prompt, request in zip(PROMPTS, requests, strict=True):
        print(f"\n> {prompt}\n{tokenizer.decode(request.answer, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
