"""What decides a model's kernels, from its configuration alone."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import typer

from attnkit.ops.checks import FLOATS
from attnkit.problem.attention import MAX_HEAD_SIZE


class Heads(NamedTuple):
    of_queries: int
    of_keys: int
    size: int
    rotary: int = 0
    """The width of a second part of each key, which latent attention has."""


class Model(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    heads: tuple[Heads, ...]


_COMMON = Heads(8, 2, 64)
ANY_MODEL = Model(FLOATS, (_COMMON, Heads(2, 1, 512, rotary=64)))


def read_model(name: str) -> Model:
    if not find_spec("transformers"):
        why = "reading it needs transformers: pip install 'attnkit[transformers]', or leave it out to serve any model"
        raise typer.BadParameter(why, param_hint="MODEL")
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the JSON parser and each configuration's checks raise classes of their own
        raise typer.BadParameter(f"cannot read the config of {name}: {error}", param_hint="MODEL") from None
    parts = list(_parts(config))
    dtype = next((part.dtype for part in parts if part.dtype in FLOATS), torch.float32)
    stated = [heads for part in parts for heads in _heads_in(part) if heads.size + heads.rotary <= MAX_HEAD_SIZE]
    # Some layers' heads go by other names, as in vision towers. Common heads need the same kernels as those.
    return Model((dtype,), tuple(dict.fromkeys([_COMMON, *stated])))


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _parts(part)


def _heads_in(config: Any) -> Iterator[Heads]:
    def number(name: str) -> int:
        value = vars(config).get(config.attribute_map.get(name, name))
        return value if isinstance(value, int) and value > 0 else 0

    if queries := number("num_attention_heads"):
        keys = number("num_key_value_heads") or queries
        if size := number("head_dim") or number("hidden_size") // queries:
            yield Heads(queries, queries if queries % keys else keys, size)
        if latent := number("kv_lora_rank"):
            yield Heads(queries, 1, latent, number("qk_rope_head_dim"))
            if expanded := min(number("qk_nope_head_dim") + number("qk_rope_head_dim"), number("v_head_dim")):
                yield Heads(queries, queries, expanded)
