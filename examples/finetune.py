"""Fine-tunes a pretrained BERT, with its default dropout, twice: as it comes, and patched.

Each variant has a process of its own, and so its own peak of memory. They take turns on the same batches, so a busy
machine slows both alike. Their dropout masks differ, so their losses agree only as those of two seeds do.
"""

import ctypes
import multiprocessing
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from statistics import mean, median
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.console import Console
from rich.table import Column, Table
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

import attnkit

MODEL = "google-bert/bert-base-uncased"
VARIANTS = ("stock", "patched")
VERDICTS = (["awful", "dreadful", "poor", "disgusting"], ["wonderful", "excellent", "lovely", "delicious"])
DISHES = ["soup", "bread", "fish", "salad", "cake", "coffee"]
REMARKS = ["We came by train", "It was a Tuesday", "Our table was by the door", "My aunt paid", "The walls are blue"]
LEARNING_RATE = 3e-5

Batch = dict[str, Any]


class Step(NamedTuple):
    loss: float
    seconds: float
    peak_bytes: int


def reviews(tokenizer: Any, count: int, tokens: int, rng: random.Random) -> Batch:
    """Make up padded reviews of a restaurant, of about half of `tokens` and up. One sentence says if it is good."""
    labels, texts = [rng.randrange(2) for _ in range(count)], []
    for label in labels:
        sentences = rng.choices(REMARKS, k=rng.randint(tokens // 12, tokens // 6))
        verdict = f"The {rng.choice(DISHES)} was {rng.choice(VERDICTS[label])}"
        sentences.insert(rng.randint(0, len(sentences) // 2), verdict)  # early enough to escape truncation
        texts.append(". ".join(sentences) + ".")
    return {**tokenizer(texts, padding="max_length", truncation=True, max_length=tokens), "labels": labels}


@cache
def learner(name: str, variant: str) -> tuple[Any, torch.optim.Optimizer]:
    logging.set_verbosity_error()  # of course the classifier is new
    logging.disable_progress_bar()
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).train()
    if variant == "patched":
        attnkit.patch(model)
    return model, torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)


def train(name: str, variant: str, batch: Batch) -> Step:
    """Take one step, in the variant's process."""
    model, optimizer = learner(name, variant)
    inputs = {key: torch.tensor(values) for key, values in batch.items()}
    start = time.perf_counter()
    loss = model(**inputs).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    seconds = time.perf_counter() - start
    return Step(loss.item(), seconds, peak_bytes())


def peak_bytes() -> int:
    if sys.platform == "win32":
        this_process, counters = ctypes.c_void_p(-1), (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return counters[1]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def new_process() -> ProcessPoolExecutor:
    if sys.platform == "win32":
        return ProcessPoolExecutor(1)
    context = multiprocessing.get_context("forkserver")  # a spawned child would inherit this process's peak
    context.set_forkserver_preload(["attnkit.compat.transformers"])
    return ProcessPoolExecutor(1, context)


def summary(history: dict[str, list[Step]], title: str) -> Table:
    figures = ("first losses", "last losses", "step time", "speed", "peak memory")
    table = Table("model", *(Column(name, justify="right") for name in figures), title=title)
    times = {variant: median(step.seconds for step in steps[1:] or steps) for variant, steps in history.items()}
    for variant, steps in history.items():
        quarter = max(len(steps) // 4, 1)
        losses = (f"{mean(step.loss for step in part):.3f}" for part in (steps[:quarter], steps[-quarter:]))
        speed, peak = times["stock"] / times[variant], steps[-1].peak_bytes / 2**20
        table.add_row(variant, *losses, f"{1e3 * times[variant]:.0f} ms", f"{speed:.2f}x", f"{peak:.0f} MiB")
    return table


def main(
    model: str = MODEL,
    steps: Annotated[int, typer.Option(min=1)] = 32,
    batch: Annotated[int, typer.Option(min=1)] = 8,
    tokens: Annotated[int, typer.Option(min=16)] = 128,
) -> None:
    """Fine-tune a BERT to tell good reviews from bad ones, stock and patched, and compare the two."""
    console, tokenizer, rng = Console(highlight=False), AutoTokenizer.from_pretrained(model), random.Random(0)
    batches = [reviews(tokenizer, batch, tokens, rng) for _ in range(steps)]
    with console.status("Loading (the first run downloads the model and compiles the kernels)"), new_process() as spare:
        spare.submit(train, model, "patched", batches[0]).result()  # keeps the compiler's memory out of both peaks

    history: dict[str, list[Step]] = {variant: [] for variant in VARIANTS}
    with new_process() as stock, new_process() as patched:
        for number, inputs in enumerate(batches, 1):
            line = f"step {number:3}"
            for variant, process in zip(VARIANTS, (stock, patched), strict=True):
                history[variant].append(step := process.submit(train, model, variant, inputs).result())
                line += f"   {variant}: loss {step.loss:.3f}, {1e3 * step.seconds:5.0f} ms"
            console.print(line)
    console.print(summary(history, f"{batch} x {tokens} tokens (float32, threads: {torch.get_num_threads()})"))


if __name__ == "__main__":
    typer.run(main)
