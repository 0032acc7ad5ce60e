"""SmolLM2 answers a question about a long text through attnkit. Its attention is then replayed beside PyTorch's."""

import random
import time
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, logging

import attnkit.compat.transformers  # noqa: F401  (registers attn_implementation="attnkit")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT = "The keeper hid the spare key under the green kettle."
QUESTION = "Where did the keeper hide the spare key?"
ATTENTION = {"attnkit": AttentionInterface()["attnkit"], "PyTorch SDPA": AttentionInterface()["sdpa"]}

Call = tuple[tuple[Any, ...], dict[str, Any]]
console = Console(highlight=False)


def logbook(days: int) -> str:
    """Return weeks of routine entries, with one fact in the middle."""
    pick = random.Random(0).choice
    weather = ["Fog lay on the bay", "The sea was calm", "A gale blew from the west", "It rained until noon"]
    ships = ["a ferry", "two trawlers", "the mail boat", "a coal barge", "no ship"]
    chores = ["polished the lens", "trimmed the wick", "painted the rail", "mended a net", "swept the stairs"]
    entries = [f"Day {n + 1}. {pick(weather)}, and {pick(ships)} passed. The crew {pick(chores)}." for n in range(days)]
    entries[days // 2] += f" {FACT}"
    return "\n".join(entries)


def answer(text: str) -> tuple[str, int, list[Call]]:
    """Return the model's answer, the length of the prompt, and the attention calls of the first two steps."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="attnkit")
    chat = [{"role": "user", "content": f"Here is the log of a lighthouse.\n\n{text}\n\n{QUESTION}"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    calls: list[Call] = []

    def recording(*arguments: Any, **options: Any) -> Any:
        if len(calls) < 2 * model.config.num_hidden_layers:
            calls.append((arguments, options))
        return ATTENTION["attnkit"](*arguments, **options)

    AttentionInterface.register("attnkit", recording)
    length = prompt.input_ids.shape[1]
    reply = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, length:]
    AttentionInterface.register("attnkit", ATTENTION["attnkit"])
    return tokenizer.decode(reply, skip_special_tokens=True).partition("\n")[0], length, calls


def seconds(attend: Callable[..., Any], calls: list[Call]) -> float:
    start = time.perf_counter()
    for arguments, options in calls:
        attend(*arguments, **options)
    return time.perf_counter() - start


def errors(call: Call) -> list[float]:
    """Return each implementation's largest distance from float64. This also warms them up."""
    (module, q, k, v, mask), options = call
    exact, _ = ATTENTION["PyTorch SDPA"](module, q.double(), k.double(), v.double(), mask, **options)
    return [(attend(module, q, k, v, mask, **options)[0] - exact).abs().max().item() for attend in ATTENTION.values()]


def compare(table: Table, step: str, calls: list[Call], rounds: int) -> None:
    worst = torch.tensor([errors(call) for call in calls]).amax(0)
    best = torch.tensor([[seconds(attend, calls) for attend in ATTENTION.values()] for _ in range(rounds)]).amin(0)
    for name, taken, error in zip(ATTENTION, best, worst, strict=True):
        table.add_row(step, name, f"{1e3 * taken:.1f} ms", f"{best[-1] / taken:.2f}x", f"{error:.1e}")
    table.add_section()


@torch.inference_mode()
def main(days: int = 80) -> None:
    logging.disable_progress_bar()
    with console.status("Reading (the first run downloads the model and compiles the kernels)"):
        reply, length, calls = answer(logbook(days))
    console.print(f"In the middle of a logbook of {length} tokens: [italic]{FACT}")
    console.print(f"[bold]Question:[/] {QUESTION}\n[bold]Answer:[/]   {reply}\n")

    layers = len(calls) // 2
    figures = (Column(name, justify="right") for name in ("time", "speed", "error against float64"))
    title = f"Attention in all {layers} layers (float32, threads: {torch.get_num_threads()})"
    table = Table("step", "attention", *figures, title=title)
    with console.status("Timing"):
        compare(table, "prefill", calls[:layers], rounds=2)
        compare(table, "decode", calls[layers:], rounds=20)
    console.print(table)


if __name__ == "__main__":
    main()
