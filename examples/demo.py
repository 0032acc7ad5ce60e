"""SmolLM2 answers a short question, and one about a long text: as it comes, and after one call of `attnkit.patch`."""

import copy
import random
import time
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Column, Table
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import attnkit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "Why is the sea salty?"
FACT = "The keeper hid the spare key under the green kettle."
QUESTION = "Where did the keeper hide the spare key?"
WARM_UP_TOKENS = 64

console = Console(highlight=False)


class Reply(NamedTuple):
    tokens: torch.Tensor
    first_token: float
    """Seconds until the first token."""
    rate: float
    """Tokens a second after that."""


class Clock(list[float]):
    """A streamer that notes when `generate` hands it the prompt, and then each new token."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def logbook(days: int) -> str:
    """Return weeks of routine entries, with one fact in the middle."""
    pick = random.Random(0).choice
    weather = ["Fog lay on the bay", "The sea was calm", "A gale blew from the west", "It rained until noon"]
    ships = ["a ferry", "two trawlers", "the mail boat", "a coal barge", "no ship"]
    chores = ["polished the lens", "trimmed the wick", "painted the rail", "mended a net", "swept the stairs"]
    entries = [f"Day {n + 1}. {pick(weather)}, and {pick(ships)} passed. The crew {pick(chores)}." for n in range(days)]
    entries[days // 2] += f" {FACT}"
    return "\n".join(entries)


def load() -> dict[str, Any]:
    stock = AutoModelForCausalLM.from_pretrained(MODEL)
    patched, quantised = copy.deepcopy(stock), copy.deepcopy(stock)
    attnkit.patch(patched)
    attnkit.patch(quantised, weights="int8")
    return {"stock": stock, "patched": patched, "patched, int8": quantised}


def reply(model: Any, prompt: torch.Tensor, most_tokens: int) -> Reply:
    clock, options = Clock(), {"min_new_tokens": 2, "max_new_tokens": most_tokens, "do_sample": False}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **options)
    start, first, *rest = clock
    return Reply(tokens[0, prompt.shape[1] :], first - start, len(rest) / (rest[-1] - first))


def compare(title: str, message: str, models: dict[str, Any], tokenizer: Any, most_tokens: int) -> None:
    chat = [{"role": "user", "content": message}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
    replies = {}
    for name, model in models.items():
        console.print(f"[dim]Running {name}", end="\r")  # a spinner's thread would compete with the model
        reply(model, prompt[:, :WARM_UP_TOKENS], 2)
        replies[name] = reply(model, prompt, most_tokens)
    figures = (Column(name, justify="right") for name in ("first token", "speed-up", "tokens a second", "speed-up"))
    table, stock = Table("", *figures, title=f"{title}, {prompt.shape[1]} tokens"), replies["stock"]
    for name, (_, first_token, rate) in replies.items():
        reading = f"{first_token:.2f} s", f"{stock.first_token / first_token:.1f}x"
        table.add_row(name, *reading, f"{rate:.1f}", f"{rate / stock.rate:.1f}x")
    console.print(table)
    console.print(f"[bold]{message.splitlines()[-1]}")
    for name, (tokens, *_) in replies.items():
        answer = tokenizer.decode(tokens, skip_special_tokens=True).partition("\n")[0]
        console.print(f"  {name}: {answer}", markup=False)
    console.print()


def main(days: int = 60, most_tokens: int = 32) -> None:
    logging.disable_progress_bar()
    console.print("The first run downloads the model and compiles the kernels.")
    models, tokenizer = load(), AutoTokenizer.from_pretrained(MODEL)
    console.print(f"{MODEL} in {models['stock'].dtype}, on {torch.get_num_threads()} threads\n")
    compare("A short chat", CHAT, models, tokenizer, most_tokens)
    long_text = f"Here is the log of a lighthouse.\n\n{logbook(days)}\n\n{QUESTION}"
    compare("A logbook with one fact in its middle", long_text, models, tokenizer, most_tokens)


if __name__ == "__main__":
    main()
