"""What it takes, beyond importable modules, for programs to believe that FlashAttention is installed."""

import re
import sys
from collections.abc import Iterator
from functools import cache, wraps
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from attnkit.compat._after_import import after_import
from attnkit.compat._flash_attn.bert_padding import unpad_input_before_2_7

LATEST = "2.8.4"


def set_up(modules: dict[str, ModuleType], version: str = LATEST) -> None:
    if not (release := re.fullmatch(r"2\.(\d+)\.\d+(\.post\d+)?", str(version))):
        raise ValueError(f"version is {version!r}, but must be a release of FlashAttention 2, such as {LATEST!r}")
    vars(modules["flash_attn"])["__version__"] = version
    if int(release[1]) < 7:
        vars(modules["flash_attn.bert_padding"])["unpad_input"] = unpad_input_before_2_7
    sys.meta_path[:] = [_Metadata(version), *(finder for finder in sys.meta_path if not isinstance(finder, _Metadata))]
    # transformers is not imported here: it reads its settings from the environment, which a script may yet change.
    after_import("transformers.utils.import_utils", _pass_transformers_checks)
    after_import("transformers.modeling_flash_attention_utils", _allow_cpus)
    after_import("transformers.modeling_utils", _allow_sinks)


class _Metadata(metadata.Distribution):
    """The distribution `flash-attn`, and the finder that lists it."""

    def __init__(self, version: str) -> None:
        self._files = {"METADATA": f"Name: flash-attn\nVersion: {version}\n", "top_level.txt": "flash_attn\n"}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path

    def find_spec(self, *_: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if context is None or context.name in (None, "flash-attn", "flash_attn"):
            yield self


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
