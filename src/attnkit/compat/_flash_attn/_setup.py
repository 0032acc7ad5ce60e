"""What it takes, beyond importable modules, for programs to believe that FlashAttention is installed."""

import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from attnkit.compat._flash_attn._replaced import Replaced
from attnkit.compat._flash_attn._transformers import convince_transformers
from attnkit.compat._flash_attn.bert_padding import unpad_input_before_2_7

LATEST = "2.8.4"


def set_up(modules: dict[str, ModuleType], version: str = LATEST) -> None:
    if not (release := re.fullmatch(r"2\.(\d+)\.\d+(\.post\d+)?", str(version))):
        raise ValueError(f"version is {version!r}, but must be a release of FlashAttention 2, such as {LATEST!r}")
    vars(modules["flash_attn"])["__version__"] = version
    if int(release[1]) < 7:
        vars(modules["flash_attn.bert_padding"])["unpad_input"] = unpad_input_before_2_7
    Replaced().back_up(modules)
    sys.meta_path[:] = [_Metadata(version), *(finder for finder in sys.meta_path if not isinstance(finder, _Metadata))]
    convince_transformers()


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
