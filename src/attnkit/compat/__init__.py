"""Adapters that let code written for other libraries run on attnkit."""

from importlib import import_module
from types import ModuleType

from attnkit.compat import cann
from attnkit.compat._install import install, uninstall

__all__ = ["cann", "install", "uninstall"]

install.__module__ = uninstall.__module__ = __name__  # so that a pickle names the public path


def __getattr__(name: str) -> ModuleType:
    if name != "transformers":  # which is imported only on first use
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
