"""What a patched model does around its forward pass, around `generate`, and when it is pickled."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch.compiler import is_compiling
from transformers import Cache, PreTrainedConfig

from attnkit.compat.transformers import cache
from attnkit.compat.transformers.families import NAME
from attnkit.compat.transformers.keywords import request
from attnkit.compat.transformers.mixins import Mixin

IMPLEMENTATION = "_attn_implementation_internal"  # the public setter overwrites the parts' too


def configs_of(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """The configuration, and those of its parts."""
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            yield from configs_of(part)


class _Call:
    """Unpickling this calls the function."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._arguments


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
        calls = [_Call(operator.methodcaller("__setstate__", state), self), _Call(patch, self)]
        calls += [_Call(setattr, config, IMPLEMENTATION, name) for config, name in others if name != NAME]
        return new, arguments, calls, None, None, operator.is_  # the calls have set the state, so this sets nothing


class GeneratingModel(PatchedModel):
    """The caches that the model makes grow in place. A caller's cache does so only while `generate` runs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)
        if not is_compiling() and not _caches_among([*args, *kwargs.values()]):
            for made in _caches_among(output):
                cache.let_grow(made)
        return output

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        ours = [config for config in configs_of(self.config) if config._attn_implementation == NAME]
        given = [(each, cache.grows(each)) for each in _caches_among(kwargs)]
        try:
            output = super().generate(*args, **kwargs)  # type: ignore[misc]
        finally:
            for config in ours:  # Whisper turns to `eager` for timestamps, and does not turn back
                setattr(config, IMPLEMENTATION, NAME)
            for each, grew in given:
                cache.settle(each, keeps_growing=grew)
        for each in _caches_among(output):
            cache.settle(each, keeps_growing=True)
        return output

    def _prepare_cache_for_generation(self, config: Any, model_kwargs: dict[str, Any], *args: Any, **more: Any) -> Any:
        result = super()._prepare_cache_for_generation(config, model_kwargs, *args, **more)  # type: ignore[misc]
        if not is_compiling():
            cache.let_grow(model_kwargs.get("cache"), crops_in_place=True)
        return result


def _caches_among(values: Any) -> list[Cache]:
    parts: Iterable[Any] = values.values() if isinstance(values, dict) else values
    return [part for part in parts if isinstance(part, Cache)] if isinstance(values, (dict, tuple, list)) else []
