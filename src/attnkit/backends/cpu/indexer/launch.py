"""Launching the lightning indexer."""

from typing import Any


class IndexerLauncher:
    def __init__(self, *arguments: Any) -> None:
        raise NotImplementedError("lightning_indexer has no CPU kernel")
