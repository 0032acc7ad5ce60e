"""Installing the flash_attn drop-in: its version and metadata, and fallbacks to a real package that it replaces."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from attnkit.compat._flash_attn._plain import unserved_attention
from attnkit.compat._flash_attn._transformers import convince_transformers
from attnkit.compat._flash_attn.bert_padding import unpad_input_before_2_7
from attnkit.compat._shared import unserved, warn_once

LATEST = "2.8.4"


def set_up(modules: dict[str, ModuleType], version: str = LATEST) -> None:
    if not (release := re.fullmatch(r"2\.(\d+)\.\d+(\.post\d+)?", str(version))):
        raise ValueError(f"version is {version!r}, but must be a release of FlashAttention 2, such as {LATEST!r}")
    vars(modules["flash_attn"])["__version__"] = version
    if int(release[1]) < 7:
        vars(modules["flash_attn.bert_padding"])["unpad_input"] = unpad_input_before_2_7
    _ReplacedPackage().back_up(modules)
    others = [finder for finder in sys.meta_path if not isinstance(finder, _Distribution)]
    sys.meta_path[:] = [_Distribution(version), *others]
    convince_transformers()


class _Distribution(metadata.Distribution):
    """The distribution `flash-attn` for `importlib.metadata`, and also the finder that lists it."""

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


class _ReplacedPackage:
    """The package that `import flash_attn` would have given. Its modules run only when they are needed."""

    def __init__(self) -> None:
        loaded = sys.modules.get("flash_attn")
        if earlier := getattr(loaded, "__dict__", {}).get("__replaced__"):
            vars(self).update(vars(earlier))
            return
        spec = importlib.util.find_spec("flash_attn") if loaded is None else getattr(loaded, "__spec__", None)
        self.folders = [Path(folder) for folder in getattr(spec, "submodule_search_locations", None) or ()]
        self.modules = {name: module for name, module in sys.modules.items() if name.startswith("flash_attn.")}

    def back_up(self, stand_ins: dict[str, ModuleType]) -> None:
        """Let this package supply the modules, the names and the calls that the drop-in does not serve."""
        vars(stand_ins["flash_attn"])["__replaced__"] = self
        if not self.folders:
            return
        for name, module in stand_ins.items():
            if "__path__" in vars(module):
                module.__path__ = self._path(name)
            else:
                vars(module)["__getattr__"] = partial(self._attribute, name)
        interface = stand_ins["flash_attn.flash_attn_interface"]
        for name in interface.__attnkit__.__all__:
            setattr(interface, name, self._with_fallback(interface.__name__, getattr(interface, name)))
            if hasattr(stand_ins["flash_attn"], name):
                setattr(stand_ins["flash_attn"], name, getattr(interface, name))

    def _path(self, package: str) -> list[str]:
        return [str(folder.joinpath(*package.split(".")[1:])) for folder in self.folders]

    def _attribute(self, module: str, name: str) -> Any:
        if module not in self.modules and not name.startswith("__"):
            self.modules[module] = ModuleType(module)  # stays if there is none, or if it fails as without a GPU
            with suppress(Exception):
                spec: Any = PathFinder.find_spec(module, self._path(module.rpartition(".")[0]))
                spec.loader.exec_module(real := importlib.util.module_from_spec(spec))
                self.modules[module] = real
        if name.startswith("__") or not hasattr(self.modules[module], name):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(self.modules[module], name)

    def _with_fallback(self, module: str, ours: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap our function, so that what no kernel serves is offered to the replaced one before plain PyTorch."""
        names = list(inspect.signature(ours).parameters)

        @wraps(ours)
        def attend(*arguments: Any, **keywords: Any) -> Any:
            given = dict(zip(names, arguments, strict=False)) | keywords
            q = given.get("q", given.get("qkv"))
            if torch.is_tensor(q) and (what := unserved_attention(q, q) or unserved(q)):
                try:
                    result = self._attribute(module, ours.__name__)(*arguments, **keywords)
                except torch.OutOfMemoryError:
                    raise
                except (AssertionError, AttributeError, RuntimeError, TypeError):  # its ways to refuse
                    pass
                else:
                    warn_once(f"attnkit has no kernel for attention with {what}, so the real flash_attn runs it")
                    return result
            return ours(*arguments, **keywords)

        return attend
