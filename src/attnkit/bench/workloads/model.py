"""The workloads of whole transformers models, and what a library offers to run one.

Every library gets the same weights and the same random tokens. Its result is held against the stock model's.
"""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attnkit.bench.workloads import TURN_SECONDS
from attnkit.literals import WeightDtype
from attnkit.samples import DRAWS, dtype_name, repeated

SMOLLM2, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
RANDOM_QWEN = "a random Qwen2.5-0.5B"
"""In place of a model's name: that model's shape, which needs no download."""
_QWEN_SHAPE: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
STOCK, PATCHED = "stock sdpa", "patch"
TIMED_STEPS, CHECKED_STEPS = 8, 2
_LENGTH_SPREAD = 0.2


@dataclass(frozen=True)
class ModelWorkload:
    model: str
    dtype: torch.dtype
    phase: Literal["decode", "first token", "encode"]
    tokens: int
    """The length of the prompt, or the mean length of the texts."""
    texts: int = 1
    """The number of texts or prompts in the batch."""
    weights: WeightDtype | None = None
    quantised_too: bool = False
    """Whether the same turns also time it with int8 and int4 weights."""

    family = "whole_model"

    @property
    def description(self) -> str:
        return f"{self.phase}, B{self.texts} S{self.tokens}, {self.precision}"

    @property
    def precision(self) -> str:
        return self.weights or dtype_name(self.dtype)

    def stock(self) -> Any:
        """Return transformers' model, which is not quantised. Callers share it, so they must not change it."""
        return _loaded(self.model, self.dtype, self.phase == "encode")

    def sequences(self) -> list[Tensor]:
        """Return the texts to encode; or the batch of prompts, and then the tokens of each checked step of decode."""
        shapes: list[tuple[int, ...]]
        if self.phase == "encode":
            spread = 1 + _LENGTH_SPREAD * torch.linspace(-1, 1, self.texts) * (self.texts > 1)
            shapes = [(length,) for length in (self.tokens * spread).round().int().tolist()]
        else:
            shapes = [(self.texts, self.tokens), *[(self.texts, 1)] * (CHECKED_STEPS if self.phase == "decode" else 0)]
        generator = torch.Generator().manual_seed(0)
        return [torch.randint(self.stock().config.vocab_size, shape, generator=generator) for shape in shapes]


class ReadyModel(NamedTuple):
    """One form of a workload, which has run once."""

    result: Tensor
    """The logits after each of `sequences`, or for an encoder the last hidden state of each of their tokens."""
    turn: Callable[[], float]
    """Runs the workload, and returns its seconds. In decode they are the mean of `TIMED_STEPS` greedy steps."""


ModelForms = dict[str, Callable[[], ReadyModel]]


def sharing_weights(model: Any) -> Any:
    """Return a copy of a model that has the very same parameters."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def timed(run: Callable[[], Any]) -> float:
    """Return the median seconds of as many runs as it takes to fill a turn."""
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@lru_cache(maxsize=1)
def _loaded(name: str, dtype: torch.dtype, encoder: bool) -> Any:
    import transformers

    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": "sdpa"}
    if encoder:
        return transformers.AutoModel.from_pretrained(name, **options)
    model: Any
    if name == RANDOM_QWEN:
        config, kind = transformers.Qwen2Config(**_QWEN_SHAPE), transformers.Qwen2ForCausalLM
        with torch.device("meta"):
            weights = _random_like(kind(config), dtype)
        model = kind.from_pretrained(None, config=config, state_dict=weights, **options)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    model.generation_config.eos_token_id = None  # so that every turn has all its steps
    return model


def _random_like(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return weights of the usual initial spread, in a small part of the time that drawing them all would take."""
    generator = torch.Generator().manual_seed(0)
    draws = (torch.randn(DRAWS, generator=generator, device="cpu") * model.config.initializer_range).to(dtype)
    weights = {}
    for name, like in model.named_parameters():
        shift = int(torch.randint(DRAWS, (), generator=generator, device="cpu"))
        weight = repeated(draws.roll(shift)[: like.numel()], like.shape)
        weights[name] = weight + 1 if "norm" in name else weight
    return weights
