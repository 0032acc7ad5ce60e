"""The private names in the pickles that release 0.1.0 wrote, and what each of them loads as today."""

from typing import Any

from transformers import DynamicLayer

from attnkit.compat.transformers import attention, cache, mixins, model, patching


class _Pair:
    def __new__(cls, *pair: Any) -> Any:
        return pair


def _empty(mixin: type, stock: type) -> Any:
    return object.__new__(mixins.subclass(mixin, stock))


def keep_loadable() -> None:
    """The mixins in `norms` and `latent` still have their names."""
    vars(attention).update(WarnsOfWeights=model.PatchedModel)
    vars(cache).update(GrowingLayer=DynamicLayer, GrowsItsCaches=model.GeneratingModel)
    vars(mixins).update(_empty=_empty)
    vars(patching).update(_Setting=_Pair)
