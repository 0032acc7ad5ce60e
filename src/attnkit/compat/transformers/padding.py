"""Running an encoder on its real tokens alone.

The tokens of a few texts at a time are packed into one row, which goes through all the stock layers with a mask that
keeps the texts apart. A row is short, so what one layer hands to the next stays in the CPU's caches.
"""

import sys
from abc import abstractmethod
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Sequential
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from attnkit.compat._shared import may_run_on_cpu
from attnkit.compat.modules.calls import Call, is_intercepted
from attnkit.compat.modules.mixins import Mixin, mix_in, mix_out
from attnkit.compat.modules.report import Report
from attnkit.compat.transformers import keywords
from attnkit.compat.transformers.families import NAME
from attnkit.compat.transformers.fusions import attention, layers, mlp
from attnkit.compat.transformers.fusions.module import Arguments, Fused, is_unobserved
from attnkit.compat.transformers.fusions.recognition import Code, code_of, find_original
from attnkit.compat.transformers.mask import is_causal_marker, is_compact, pack_compact, unpack_compact
from attnkit.runtime.torch_internals import (
    CALL_SLOT,
    has_backward_hooks,
    has_global_backward_hooks,
    has_global_forward_hooks,
    is_watched,
)

_FUSED = (
    *(attention.BertAttention, attention.MpnetAttention, layers.DistilBertLayer),
    *(mlp.BertIntermediate, mlp.BertOutput, mlp.DistilBertMlp),
)
_WRAPPERS = {
    "bert.BertLayer": (0x2AFF84FE, 0x3132E815),
    "bert.BertAttention": (0x75696B8A, 0xFCEB0528),
    "mpnet.MPNetLayer": (0x90B621F2, 0x8BEB7CE9),
    "mpnet.MPNetAttention": (0x02F90F9D, 0xA900D657),
}
"""With `_FUSED`, the modules that are known to mix tokens only in attention."""
_LEAF_FILES = ("torch.nn.modules.activation", "transformers.activations", "peft.tuners.lora.layer")
_LEAVES = (torch.nn.Linear, torch.nn.LayerNorm, torch.nn.Dropout, torch.nn.Identity, torch.nn.Embedding)


class SkipsPadding(Mixin):
    """A mixin for a stack of layers. The embeddings before it have given each token its position already."""

    _row_tokens: ClassVar[int]

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock, arguments = super().__call__, kwargs.copy()  # type: ignore[misc]
        x = args[0] if args else arguments.pop("hidden_states", None)
        if is_watched() or len(args) > 1 or (used := self._tokens_in_use(x, arguments)) is None:
            return stock(*args, **kwargs)
        tokens, result, output = x.flatten(0, 1), None, None
        indices, start = used.flatten().nonzero()[:, 0], 0
        for texts in _rows(used.sum(1).tolist(), self._row_tokens):
            chosen = indices[start : (start := start + sum(texts))]
            output = self._run_row(stock, tokens.index_select(0, chosen)[None], texts, chosen % x.shape[1], arguments)
            result = output[0].new_zeros(tokens.shape) if result is None else result
            result.index_copy_(0, chosen, output[0][0])
        return _with_result(output, result.view(x.shape))  # type: ignore[union-attr]

    def _tokens_in_use(self: Any, x: Any, arguments: Arguments) -> Tensor | None:
        """Return a boolean (B, S) that is False on padding, or None if the call is for the stock code."""
        if type(x) is not Tensor or x.ndim != 3 or not x.is_cpu or not x.numel() or not self._takes(arguments):
            return None
        mask = arguments.get("attention_mask")
        used = torch.ones(x.shape[:2], dtype=torch.bool, device="cpu") if mask is None else self._read(mask, x.shape[1])
        if used is None or used.shape != x.shape[:2] or not used.any():
            return None
        gains = not used.all() or (len(x) > 1 and used.numel() > 2 * self._row_tokens)
        return used if gains and self._is_private() else None

    def _is_private(self: Any) -> bool:
        """Whether nobody would see the packed rows, and nothing but attention would mix their tokens."""
        if has_global_forward_hooks() or has_global_backward_hooks() or not all(map(_is_unobserved, self.modules())):
            return False
        return _is_original(type(self).__bases__[-1]) and _unknown_part(self) is None

    @abstractmethod
    def _takes(self, arguments: Arguments) -> bool: ...

    @abstractmethod
    def _read(self, mask: Tensor, tokens: int) -> Tensor | None:
        """Return the keys in use, if the mask says no more than that."""

    @abstractmethod
    def _run_row(self, stock: Any, x: Tensor, texts: list[int], positions: Tensor, arguments: Arguments) -> Any:
        """Return the stock output for (1, T, hidden) tokens of texts of these lengths."""


class BertStack(SkipsPadding):
    """BERT's layers, whose attention is attnkit's, and is told the range of each token's text."""

    _row_tokens = 1024

    def _takes(self: Any, arguments: Arguments) -> bool:
        options = {name: value for name, value in arguments.items() if value is not None and name != "attention_mask"}
        attentions: list[Any] = [module for module in self.modules() if isinstance(module, attention.BertAttention)]
        return all(
            each.config._attn_implementation == NAME and not each.is_causal and keywords.are_plain(each, options)
            for each in attentions
        )

    def _read(self, mask: Tensor, tokens: int) -> Tensor | None:
        if not is_compact(mask) or is_causal_marker(mask):
            return None
        ranges, hidden = unpack_compact(mask, tokens, tokens)
        if ranges.shape[1] != 1:
            return None
        keys = torch.arange(tokens, device="cpu")
        used = (ranges[..., 0] <= keys) & (keys < ranges[..., 1])
        return used if hidden is None else used & ~hidden[:, 0]

    def _run_row(self, stock: Any, x: Tensor, texts: list[int], positions: Tensor, arguments: Arguments) -> Any:
        lengths = torch.tensor(texts, device="cpu")
        ends = lengths.cumsum(0)
        ranges = torch.stack([ends - lengths, ends], dim=1).repeat_interleave(lengths, dim=0)
        return stock(x, **arguments | {"attention_mask": pack_compact(ranges[None])})


class MpnetStack(SkipsPadding):
    """MPNet's layers, which add a bias for each pair of tokens. That also hides other texts, so rows are shorter."""

    _row_tokens = 256

    def _takes(self, arguments: Arguments) -> bool:
        return not any(value for name, value in arguments.items() if name not in ("attention_mask", "return_dict"))

    def _read(self, mask: Tensor, tokens: int) -> Tensor | None:
        if mask.ndim != 4 or not mask.is_floating_point() or mask.requires_grad:
            return None
        first = mask[:, :1, :1]
        only_hides = ((first == 0) | (first <= torch.finfo(mask.dtype).min)).all()
        return first[:, 0, 0] == 0 if only_hides and (mask == first).all() else None

    def _run_row(self: Any, stock: Any, x: Tensor, texts: list[int], positions: Tensor, arguments: Arguments) -> Any:
        buckets = self.relative_position_bucket(positions - positions[:, None])
        text = torch.repeat_interleave(torch.tensor(texts, device="cpu"))
        bias = self.relative_attention_bias(buckets).permute(2, 0, 1).contiguous()
        bias = bias.masked_fill(text != text[:, None], torch.finfo(bias.dtype).min)[None]
        for layer in self.layer:
            x = layer(x, None, bias)[0]
        return BaseModelOutput(last_hidden_state=x) if arguments.get("return_dict") else (x,)


_STACKS: dict[str, tuple[int, int, type[SkipsPadding]]] = {
    "bert.BertEncoder": (0x0E26004B, 0x1BA75C0A, BertStack),
    "distilbert.Transformer": (0x4351C673, 0x0258E713, BertStack),
    "mpnet.MPNetEncoder": (0x173C7D3E, 0x8459DF66, MpnetStack),
}


def _rows(lengths: list[int], most: int) -> Iterator[list[int]]:
    """Split the texts into rows of about equal length, which is at most a text more than `most`."""
    total = sum(lengths)
    share, row = total / -(-total // most), list[int]()
    for length in filter(None, lengths):
        row.append(length)
        if sum(row) >= share:
            yield row
            row = []
    if row:
        yield row


def _with_result(output: Any, result: Tensor) -> Any:
    return (result,) if isinstance(output, tuple) else type(output)(last_hidden_state=result)


def _is_unobserved(module: Module) -> bool:
    if isinstance(vars(module).get(CALL_SLOT), Call):  # a patched linear layer
        return not (is_intercepted(vars(module)) or has_backward_hooks(vars(module)))
    return is_unobserved(module)


def _unknown_part(module: Module) -> str | None:
    """Name a module under this one that may mix tokens, as a convolution does."""
    for part in module.children():
        if isinstance(part, Fused):
            is_known = isinstance(part, _FUSED) and part._stock_code.is_current()
        elif type(part) in _LEAVES or type(part).__module__ in _LEAF_FILES:
            continue
        else:
            is_known = type(part) is ModuleList or _is_original(type(part))
        if unknown := _unknown_part(part) if is_known else type(part).__name__:
            return unknown
    return None


def _is_original(kind: Any) -> bool:
    code = _original_code(kind)
    return code is not None and code.is_current()


@cache
def _original_code(kind: type) -> Code | None:
    return code_of(kind) if find_original(kind, _WRAPPERS | _STACKS) else None


def pooled_by_mask(holder: Module) -> set[Module]:
    """Return the models in SentenceTransformers whose tokens only `Pooling` reads, which goes by the mask."""
    if (package := sys.modules.get("sentence_transformers")) is None:
        return set()
    encoders = [module for module in holder.modules() if isinstance(module, package.SentenceTransformer)]
    chains = [list(part) for encoder in encoders for part in encoder.modules() if isinstance(part, Sequential)]
    return {
        model
        for chain in chains
        for first, second in pairwise(chain)
        if _is_theirs(first, "Transformer") and _is_theirs(second, "Pooling")
        for model in first.children()
    }


def _is_theirs(module: Module, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith("sentence_transformers.")


def set_skipping(root: PreTrainedModel, skips: bool, report: Report) -> None:
    """Give the mixin to each stack of layers that can take it, or take it away."""
    stacks = [module for module in root.modules() if isinstance(module._modules.get("layer"), ModuleList)]
    for stack in stacks:
        if isinstance(stack, SkipsPadding):
            mix_out(stack)
    if not skips:
        return
    paths = {stack: path for stack in stacks if (path := find_original(type(stack), _STACKS))}
    if not paths:
        report.left[f"padding: {type(root).__name__} (no way to skip it is written for its code)"] += 1
    for stack, path in paths.items():
        if why := _obstacle(stack):
            report.left[f"padding: {type(stack).__name__} ({why})"] += 1
        else:
            mix_in(stack, _STACKS[path][-1])
            report.swapped[f"skipped padding: {type(stack).__name__}"] += 1


def _obstacle(stack: Module) -> str | None:
    if any(getattr(module, "is_causal", False) for module in stack.modules()):
        return "it is a decoder"
    if any(getattr(module, "chunk_size_feed_forward", 0) for module in stack.modules()):
        return "it runs its MLP in chunks"
    if not may_run_on_cpu(stack):
        return "only on a CPU"
    return (unknown := _unknown_part(stack)) and f"{unknown} may mix tokens"
