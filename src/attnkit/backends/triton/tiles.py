"""Tile sizes."""

from typing import NamedTuple


class Table(NamedTuple):
    elements: int
    """In a tile of the kernels that only stream memory."""


DEFAULT = Table(2048)
INTERPRETER = Table(1 << 16)


def table_for(capability: tuple[int, int]) -> Table:
    return DEFAULT
