"""Hooks that make transformers 4 and 5 accept `attn_implementation="flash_attention_2"` on the drop-in, without a GPU.

That takes their private names. Each hook reads all that it needs before it changes anything, so where a release has
other names, `after_import` warns and the module stays as it was.
"""

import sys
from collections.abc import Iterator
from functools import cache, wraps
from types import ModuleType
from typing import Any

from attnkit.compat._flash_attn import flash_attn_varlen_qkvpacked_func
from attnkit.compat._flash_attn.layers.rotary import RotaryEmbedding
from attnkit.compat._flash_attn.ops.triton.rotary import apply_rotary
from attnkit.compat._imports import after_import


def convince_transformers() -> None:
    """Set the hooks without importing transformers, which reads an environment that a script may yet change."""
    after_import("transformers.utils.import_utils", _pass_availability_checks)
    after_import("transformers.modeling_flash_attention_utils", _adapt_loader)
    after_import("transformers.modeling_utils", _adapt_models)
    after_import("transformers.models.modernbert.modeling_modernbert", _adapt_modernbert)
    after_import("transformers.generation.continuous_batching.continuous_api", _adapt_batching)


def _available(*_: Any, **__: Any) -> bool:
    return True


def _is_version_4() -> bool:
    return sys.modules["transformers"].__version__.startswith("4.")


def _namespaces_with(name: str) -> Iterator[dict[str, Any]]:
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] == "transformers" and name in getattr(module, "__dict__", ()):
            yield vars(module)


def _pass_availability_checks(checks: ModuleType) -> None:
    """Replace the check that also wants a GPU, and clear the caches that say that the package is missing."""
    for name, function in vars(checks).items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(function, "cache_clear"):
            function.cache_clear()
    for namespace in _namespaces_with("is_flash_attn_2_available"):
        namespace["is_flash_attn_2_available"] = _available


def _adapt_loader(loader: ModuleType) -> None:
    if _is_version_4():
        forward = loader._flash_attention_forward
        for namespace in _namespaces_with("is_flash_attn_available"):  # models imported too early went without it
            namespace.setdefault("_flash_attention_forward", forward)
        return
    row = loader.FLASH_ATTENTION_COMPATIBILITY_MATRIX[2]
    devices = tuple(dict.fromkeys((*row["supported_devices"], (_available, "cpu"))))
    row.update(general_availability_check=_available, supported_devices=devices)
    vars(loader)["_loaded_implementation"] = None  # it may hold the functions of another installation


@cache
def _adapt_models(modeling: ModuleType) -> None:
    (_allow_cpus if _is_version_4() else _allow_sinks)(modeling.PreTrainedModel)


def _allow_cpus(base: Any) -> None:
    """Make transformers 4 skip its check of the device, for which each release has an argument."""
    if hasattr(base, "_check_and_enable_flash_attn_2"):  # before 4.54
        enable = base._check_and_enable_flash_attn_2.__func__

        def enable_on_any_device(cls: type, config: Any, *arguments: Any, **keywords: Any) -> Any:
            return enable(cls, config, *arguments, **keywords | {"check_device_map": False})

        base._check_and_enable_flash_attn_2 = classmethod(enable_on_any_device)
        return
    check = base._flash_attn_2_can_dispatch

    @wraps(check)
    def check_on_any_device(model: Any, is_init_check: bool = False) -> bool:
        return check(model, is_init_check=True)

    base._flash_attn_2_can_dispatch = check_on_any_device


def _allow_sinks(base: Any) -> None:
    """Let models with sinks use the drop-in, where they would download FlashAttention 4's GPU kernel."""
    choose = base._check_and_adjust_attn_implementation

    @wraps(choose)
    def choose_with_sinks(model: Any, *arguments: Any, **keywords: Any) -> str:
        compatible = getattr(model, "_compatible_flash_implementations", None) or ()
        if "flash_attention_4" in compatible and "flash_attention_2" not in compatible:
            model._compatible_flash_implementations = ["flash_attention_2", *compatible]
        return choose(model, *arguments, **keywords)

    base._check_and_adjust_attn_implementation = choose_with_sinks


@cache
def _adapt_batching(api: ModuleType) -> None:
    """On a CPU transformers hands FlashAttention a copy of the paged cache, so let attnkit's attention stand in."""
    if (choose := getattr(api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)) is None:
        return

    @wraps(choose)
    def choose_in_place(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        choose(manager, model, *arguments, **keywords)
        if model.config._attn_implementation == "flash_attention_2" and model.device.type == "cpu":
            from attnkit.compat import transformers as adapter

            if not adapter._UNSUPPORTED:
                from attnkit.compat.transformers.batching import stand_in

                stand_in(manager, model)

    api.ContinuousBatchingManager.switch_to_cb_friendly_attn = choose_in_place


@cache
def _adapt_modernbert(modeling: ModuleType) -> None:
    """Stop transformers 4's ModernBERT from taking flash_attn unasked, which rounds float32 to bfloat16."""
    if not _is_version_4():
        return
    base, rotary = modeling.ModernBertPreTrainedModel, modeling.ModernBertUnpaddedRotaryEmbedding
    for preference in {"_autoset_attn_implementation", "_check_and_adjust_attn_implementation"} & vars(base).keys():
        delattr(base, preference)
    if modeling.RotaryEmbedding is object:  # it imports from flash_attn itself, and did so before the drop-in came
        bases = rotary, RotaryEmbedding
        vars(modeling).update(
            ModernBertUnpaddedRotaryEmbedding=type(rotary.__name__, bases, {"__module__": modeling.__name__}),
            apply_rotary=apply_rotary,
            flash_attn_varlen_qkvpacked_func=flash_attn_varlen_qkvpacked_func,
        )
