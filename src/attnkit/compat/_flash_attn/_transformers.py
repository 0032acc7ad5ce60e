"""Makes transformers accept `attn_implementation="flash_attention_2"` on the drop-in, without a GPU."""

import sys
from functools import cache, wraps
from types import ModuleType
from typing import Any

from attnkit.compat._after_import import after_import


def convince_transformers() -> None:
    """It is not imported here: it reads its settings from the environment, which a script may yet change."""
    after_import("transformers.utils.import_utils", _pass_transformers_checks)
    after_import("transformers.modeling_flash_attention_utils", _allow_cpus)
    after_import("transformers.modeling_utils", _allow_sinks)


def _available(*_: Any, **__: Any) -> bool:
    return True


def _pass_transformers_checks(checks: ModuleType) -> None:
    """Its own check also wants a GPU, and others have cached that the package is missing."""
    for name, function in vars(checks).items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(function, "cache_clear"):
            function.cache_clear()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "transformers" and "is_flash_attn_2_available" in getattr(module, "__dict__", ()):
            vars(module)["is_flash_attn_2_available"] = _available


def _allow_cpus(utilities: ModuleType) -> None:
    row = utilities.FLASH_ATTENTION_COMPATIBILITY_MATRIX[2]
    row["general_availability_check"] = _available
    row["supported_devices"] = tuple(dict.fromkeys((*row["supported_devices"], (_available, "cpu"))))
    vars(utilities)["_loaded_implementation"] = None  # it may hold the functions of another installation


@cache
def _allow_sinks(modeling: ModuleType) -> None:
    """Models that need the sinks of FlashAttention 4 would download a GPU kernel, though the drop-in has them."""
    choose = modeling.PreTrainedModel._check_and_adjust_attn_implementation

    @wraps(choose)
    def choose_with_sinks(model: Any, *arguments: Any, **keywords: Any) -> str:
        compatible = model._compatible_flash_implementations or ()
        if "flash_attention_4" in compatible and "flash_attention_2" not in compatible:
            model._compatible_flash_implementations = ["flash_attention_2", *compatible]
        return choose(model, *arguments, **keywords)

    modeling.PreTrainedModel._check_and_adjust_attn_implementation = choose_with_sinks
