"""What a patched model does around its forward pass, around `generate`, and when it is pickled."""

import operator
import threading
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.compiler import is_compiling
from transformers import Cache, PreTrainedConfig
from transformers.generation.continuous_batching import PagedAttentionCache

from attnkit.compat.modules.mixins import Mixin, UnpicklesAs
from attnkit.compat.transformers import bindings, cache, int8_cache
from attnkit.compat.transformers.families import NAME
from attnkit.compat.transformers.keywords import request

IMPLEMENTATION = "_attn_implementation_internal"  # the public setter overwrites the parts' too
OPTIONS = "_attnkit_options"
"""A model's attribute, if `patch` was given options that its weights do not hold. So they follow copies and pickles."""


def configs_of(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """The configuration, and those of its parts."""
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            yield from configs_of(part)


class PatchedModel(Mixin):
    config: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("output_attentions") or request.wants_weights:
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        try:
            request.wants_weights = True
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        finally:
            request.wants_weights = False

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """The stock model, and a call of `patch` on it once it has its state."""
        from attnkit.compat.transformers import patch

        new, arguments, state = super().__reduce_ex__(protocol)
        others = [(config, config._attn_implementation) for config in configs_of(self.config)]
        again = partial(patch, **options) if (options := vars(self).get(OPTIONS)) else patch
        calls = [UnpicklesAs(operator.methodcaller("__setstate__", state), self), UnpicklesAs(again, self)]
        calls += [UnpicklesAs(setattr, config, IMPLEMENTATION, name) for config, name in others if name != NAME]
        return new, arguments, calls, None, None, operator.is_  # the calls have set the state, so this sets nothing


class _Generation(threading.local):
    def __init__(self) -> None:
        self.caches: WeakKeyDictionary[Cache, bool] | None = None
        """While `generate` runs, the caches that it has used, and whether each goes on growing afterwards."""


_generation = _Generation()


class GeneratingModel(PatchedModel):
    """The caches that the model makes grow in place. A caller's cache does so only while `generate` runs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return super().__call__(*args, **kwargs)
        given = _caches_among([*args, *kwargs.values()])
        if quantises := "kv_cache" in vars(self).get(OPTIONS, ()):
            for each in given:
                int8_cache.quantise(each, self)
        held = given[0] if given else kwargs.get("cache")  # that of continuous batching is no `Cache`
        if isinstance(held, (Cache, PagedAttentionCache)) and isinstance(held, Hashable):
            output = bindings.keeping(self, held, super().__call__, *args, **kwargs)  # type: ignore[arg-type]
        else:
            output = super().__call__(*args, **kwargs)
        for each in _caches_among(output) if quantises else ():
            int8_cache.quantise(each, self)
        if (in_use := _generation.caches) is not None:
            for each in _caches_among(output):
                in_use.setdefault(each, True)
                cache.let_grow(each, crops_in_place=True)
        elif not given:
            for each in _caches_among(output):
                cache.let_grow(each)
        return output

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        ours = [config for config in configs_of(self.config) if config._attn_implementation == NAME]
        in_use = WeakKeyDictionary({each: cache.grows(each) for each in _caches_among(kwargs)})
        outer, _generation.caches = _generation.caches, in_use
        try:
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        finally:
            _generation.caches = outer
            for config in ours:  # Whisper turns to `eager` for timestamps, and does not turn back
                setattr(config, IMPLEMENTATION, NAME)
            for each, keeps_growing in list(in_use.items()):  # those that nobody holds are gone, and cost no copy
                cache.settle(each, keeps_growing=keeps_growing)


def _caches_among(values: Any) -> list[Cache]:
    parts: Iterable[Any] = values.values() if isinstance(values, dict) else values
    return [part for part in parts if isinstance(part, Cache)] if isinstance(values, (dict, tuple, list)) else []
