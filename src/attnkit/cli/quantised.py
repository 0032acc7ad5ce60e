"""Made-up quantised keys and values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnkit.backends.reference.codes import decoded
from attnkit.cli.tensors import DRAWS, Pages, heads_first, repeated
from attnkit.ops.quantisation import Mode
from attnkit.problem.element import Element
from attnkit.problem.quantisation import GROUP_CHANNELS

_FLOAT8_NAN = 0x7F


class Quantised(NamedTuple):
    """Both are (tokens, heads, ...), with the sequences back to back."""

    octets: Tensor
    """The codes as bytes, which PyTorch can move about whatever they hold."""
    scales: Tensor


class Format(NamedTuple):
    name: str
    element: Element
    mode: Mode
    """CHANNEL, PAGED_TOKEN_HEAD or TOKEN_GROUP."""

    def bytes_per_head(self, channels: int) -> int:
        """Of one token, with its scales."""
        scales = {Mode.PAGED_TOKEN_HEAD: 4, Mode.TOKEN_GROUP: channels // GROUP_CHANNELS}.get(self.mode, 0)
        return self._code_bytes(channels) + scales

    def drawn(self, tokens: int, heads: int, channels: int, seed: int) -> Quantised:
        """Random codes, with scales that take them to about 1."""
        generator = torch.Generator().manual_seed(seed)
        shape = (tokens, heads, self._code_bytes(channels))
        octets = torch.randint(256, (min(math.prod(shape), DRAWS),), generator=generator, dtype=torch.uint8)
        if self.element is Element.FLOAT8_E4M3FN:
            octets[octets & _FLOAT8_NAN == _FLOAT8_NAN] = 0
        spread = self._values(octets[: len(octets) // 4 * 4]).std().item()
        if self.mode is Mode.TOKEN_GROUP:
            least, groups = 127 - math.ceil(math.log2(spread)), channels // GROUP_CHANNELS
            scales = torch.randint(least, least + 2, (tokens, heads, groups), generator=generator, dtype=torch.uint8)
        else:
            varying = (1, heads, channels) if self.mode is Mode.CHANNEL else (tokens, heads, 1)
            scales = ((0.5 + torch.rand(varying, generator=generator)) / spread).expand(tokens, -1, -1)
        return Quantised(repeated(octets, shape), scales)

    def real(self, octets: Tensor, scales: Tensor) -> Tensor:
        """In float64."""
        if self.mode is Mode.TOKEN_GROUP:
            scales = decoded(scales, Element.E8M0).repeat_interleave(GROUP_CHANNELS, -1)
        return self._values(octets) * scales

    def scale_arguments(self, side: str, scales: Tensor, lengths: Sequence[int], pages: Pages) -> dict[str, Any]:
        """For `flash_attn`; `side` is "k" or "v"."""
        if self.mode is Mode.CHANNEL:
            scale = scales[0]
        elif self.mode is Mode.PAGED_TOKEN_HEAD:
            scale = heads_first(pages.cache(scales))[..., 0]
        else:
            scale = heads_first(pad_sequence(list(scales.split(list(lengths))), batch_first=True))[None]
        return {f"{side}_scale": scale, f"{side}_quant_mode": int(self.mode)}

    def _code_bytes(self, channels: int) -> int:
        return channels * self.element.size // self.element.per_item

    def _values(self, octets: Tensor) -> Tensor:
        return decoded(octets.view(self.element.dtype), self.element)


INT8_BY_CHANNEL = Format("int8 per channel", Element.INT8, Mode.CHANNEL)
INT8_BY_TOKEN = Format("int8 per token and head", Element.INT8, Mode.PAGED_TOKEN_HEAD)
FLOAT8 = Format("fp8 per channel", Element.FLOAT8_E4M3FN, Mode.CHANNEL)
INT4 = Format("int4 per token and head", Element.INT4, Mode.PAGED_TOKEN_HEAD)
FLOAT4 = Format("fp4 per 32 channels", Element.FLOAT4, Mode.TOKEN_GROUP)
FORMATS = (INT8_BY_CHANNEL, INT8_BY_TOKEN, FLOAT8, INT4, FLOAT4)
