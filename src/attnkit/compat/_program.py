"""What `attnkit run` sets up in each process of a program: the drop-ins, and `patch` for the models that it loads."""

import sys
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

from torch.nn import Module

from attnkit.compat._device import Device, answer_to
from attnkit.compat._imports import after_import
from attnkit.compat._install import install
from attnkit.compat._shared import warn_once
from attnkit.compat.modules import patching

_LOADERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "peft.peft_model": "PeftModel",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
}
"""The classes that define a `from_pretrained`, by module. Auto classes and pipelines call these."""


def set_up(installs: dict[Any, dict[str, Any]], patch: bool, device: Device | None = None) -> None:
    """Call `install` with each name and its options. Children get these arguments as JSON."""
    if device:
        answer_to(device)
    for name, options in installs.items():
        install(name, **options)
    if patch:
        _patch_loaded_models()


@cache
def _patch_loaded_models() -> None:
    for module, name in _LOADERS.items():
        after_import(module, partial(_wrap_loader, name))
    after_import("sentence_transformers", _wrap_sentence_transformer)


def _wrap_sentence_transformer(module: ModuleType) -> None:
    """Patch each new SentenceTransformer again as a whole, which tells whether its model may skip padding."""
    build = module.SentenceTransformer.__init__

    @wraps(build)
    def __init__(self: Module, *arguments: Any, **keywords: Any) -> None:
        build(self, *arguments, **keywords)
        _patch(self)

    module.SentenceTransformer.__init__ = __init__


def _wrap_loader(name: str, module: ModuleType) -> None:
    base = getattr(module, name)
    load = base.from_pretrained.__func__

    @wraps(load)
    def from_pretrained(*arguments: Any, **keywords: Any) -> Any:
        loaded = load(*arguments, **keywords)
        if isinstance(model := loaded[0] if isinstance(loaded, tuple) else loaded, Module):  # `output_loading_info`
            _patch(model)
        return loaded

    base.from_pretrained = classmethod(from_pretrained)


def _has_options(model: Module) -> bool:
    adapter = sys.modules.get("attnkit.compat.transformers.model")
    return adapter is not None and any(adapter.OPTIONS in vars(module) for module in model.modules())


def _patch(model: Module) -> None:
    if _has_options(model):  # the program has patched a part itself, and another call would undo its choice
        return
    try:
        report = patching.patch(model)
    except Exception as error:  # the program did not ask for this call, and works without it
        patching.unpatch(model)
        warn_once(f"attnkit leaves {type(model).__name__} as it is: {error!r}")
    else:
        if report.left and not report.swapped:
            warn_once(f"attnkit leaves {type(model).__name__} as it is: {'; '.join(report.left)}")
