"""The adapter for llama.cpp, which runs whole models. It writes the transformers model's weights to a GGUF file.

It calls the C interface, so none of its wrapper's Python is timed. All settings but the threads are the defaults, and
attention is tried with and without its flash kernel.
"""

import tempfile
import time
import weakref
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

from attnkit.bench.workloads.model import TIMED_STEPS, ModelForms, ModelWorkload, ReadyModel, timed

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "bert": gguf.MODEL_ARCH.BERT}
_ATTENTION = {
    "": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    ", flash attention": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
}

llama_cpp.llama_backend_init()


def whole_model(work: ModelWorkload) -> ModelForms:
    if work.stock().config.model_type not in _ARCHITECTURES or (work.texts > 1 and work.phase != "encode"):
        return {}
    run = {"decode": _decode, "first token": _first_token, "encode": _encode}[work.phase]

    def form(attention: int) -> ReadyModel:
        return run(_Context(work, attention), [tokens.flatten().tolist() for tokens in work.sequences()])

    return {_TYPES[work.precision] + name: partial(form, attention) for name, attention in _ATTENTION.items()}


class _Model:
    def __init__(self, work: ModelWorkload) -> None:
        # The file stays mapped after it has lost its name. Windows refuses to take that away.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.gguf")
            _write(work, path)
            self.pointer = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.pointer:
            raise ValueError("llama.cpp could not load the model")
        weakref.finalize(self, llama_cpp.llama_model_free, self.pointer)


_model_of = lru_cache(maxsize=1)(_Model)


class _Context:
    """A model with the cache of one sequence."""

    def __init__(self, work: ModelWorkload, attention: int) -> None:
        self._model, self.config = _model_of(work), work.stock().config
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = max(map(torch.numel, work.sequences())) + 1 + TIMED_STEPS
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type, options.embeddings = attention, work.phase == "encode"
        self._pointer = llama_cpp.llama_init_from_model(self._model.pointer, options)
        if not self._pointer:
            raise ValueError("llama.cpp could not make a context")
        weakref.finalize(self, llama_cpp.llama_free, self._pointer)

    def keep(self, tokens: int) -> None:
        """Drop all but so many tokens from the cache."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._pointer), 0, tokens, -1)

    def logits(self, tokens: list[int]) -> np.ndarray:
        """Append the tokens, and return a view of the last one's logits."""
        self._run(llama_cpp.llama_decode, tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._pointer, -1), (1, self.config.vocab_size))

    def hidden_states(self, tokens: list[int]) -> Tensor:
        self._run(llama_cpp.llama_encode, tokens)
        shape = len(tokens), self.config.hidden_size
        return torch.tensor(np.ctypeslib.as_array(llama_cpp.llama_get_embeddings(self._pointer), shape))

    def _run(self, function: Any, tokens: list[int]) -> None:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if status := function(self._pointer, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama.cpp returned {status}")


def _decode(context: _Context, sequences: list[list[int]]) -> ReadyModel:
    def turn() -> float:
        context.keep(len(sequences[0]))
        token = [int(context.logits(sequences[1]).argmax())]
        start = time.perf_counter()
        for _ in range(TIMED_STEPS):
            token = [int(context.logits(token).argmax())]
        return (time.perf_counter() - start) / TIMED_STEPS

    return ReadyModel(torch.cat([torch.tensor(context.logits(tokens)) for tokens in sequences]), turn)


def _first_token(context: _Context, sequences: list[list[int]]) -> ReadyModel:
    def run() -> np.ndarray:
        context.keep(0)
        return context.logits(sequences[0])

    return ReadyModel(torch.tensor(run()), partial(timed, run))


def _encode(context: _Context, sequences: list[list[int]]) -> ReadyModel:
    """Take one text at a time. In a batch, llama.cpp would score each token against all the texts, and then mask."""

    def run() -> list[Tensor]:
        return [context.hidden_states(text) for text in sequences]

    return ReadyModel(torch.cat(run()), partial(timed, run))


def _write(work: ModelWorkload, path: Path) -> None:
    """Write the model without a vocabulary. As under `patch`, int4 leaves the embeddings and the head in int8."""
    config = work.stock().config
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config.model_type]])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "bert":
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_token_type_count(config.type_vocab_size)
        writer.add_causal_attention(False)
    else:
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, weight in _named_weights(work.stock()):
        precision = "int8" if work.weights and not name.startswith("blk.") else work.precision
        stored = gguf.GGMLQuantizationType[_TYPES[precision if weight.ndim > 1 else "float32"]]
        if work.weights or weight.ndim == 1:
            writer.add_tensor(name, gguf.quantize(weight.float().numpy(), stored), raw_dtype=stored)
        else:
            writer.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _named_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights under GGUF's names. Its Llama rotates neighbouring channels, and transformers' the halves."""
    config = model.config
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if not name.startswith("pooler."):
            yield names.get_name(name, try_suffixes=(".weight", ".bias")), weight.detach()
