"""Adapters that let code written for other libraries run on attnkit."""

from attnkit.compat._install import install

__all__ = ["install"]
