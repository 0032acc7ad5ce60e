"""Whole models in transformers, stock and patched. They generate with `generate`, as a user's do."""

import copy
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnkit import patch
from attnkit.bench.workloads.model import (
    PATCHED,
    STOCK,
    TIMED_STEPS,
    ModelForms,
    ModelWorkload,
    ReadyModel,
    sharing_weights,
    timed,
)


def forms(work: ModelWorkload) -> ModelForms:
    run = {"decode": _decode, "first token": _first_token, "encode": _encode}[work.phase]
    stock = {} if work.weights else {STOCK: lambda: run(work.stock(), work.sequences())}
    return stock | {PATCHED: lambda: run(_patched(work), work.sequences())}


def _patched(work: ModelWorkload) -> Any:
    """Patch a copy of the stock model. Unless it is to be quantised, the two share their weights."""
    model = copy.deepcopy(work.stock()) if work.weights else sharing_weights(work.stock())
    patch(model, weights=work.weights)
    return model


class _Clock(list[float]):
    """A streamer that notes when `generate` hands it the prompt, and then each new token."""

    def put(self, tokens: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def _generate(model: Any, prompt: Tensor, **options: Any) -> Any:
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **options)


@torch.no_grad()
def _decode(model: Any, sequences: list[Tensor]) -> ReadyModel:
    """Read the prompt only once, since that takes the stock model far longer than the steps do."""
    prompt, *steps = sequences
    first = output = model(prompt, logits_to_keep=1)
    cache, logits = copy.deepcopy(first.cache), [first.logits[:, 0]]
    for token in steps:
        output = model(token, cache=output.cache)
        logits.append(output.logits[:, 0])

    def turn() -> float:
        clock, resumed = _Clock(), torch.cat([prompt, steps[0]], dim=1)
        _generate(model, resumed, cache=copy.deepcopy(cache), max_new_tokens=1 + TIMED_STEPS, streamer=clock)
        return (clock[-1] - clock[1]) / TIMED_STEPS

    turn()
    return ReadyModel(torch.cat(logits), turn)


def _first_token(model: Any, sequences: list[Tensor]) -> ReadyModel:
    run = partial(_generate, model, sequences[0], max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    return ReadyModel(run().logits[0], partial(timed, run))


def _encode(model: Any, sequences: list[Tensor]) -> ReadyModel:
    tokens = pad_sequence(sequences, batch_first=True)
    mask = pad_sequence([torch.ones_like(text) for text in sequences], batch_first=True)
    run = partial(torch.no_grad()(model.__call__), tokens, attention_mask=mask)
    return ReadyModel(run().last_hidden_state[mask.bool()], partial(timed, run))
