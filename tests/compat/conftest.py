import pytest

from attnkit.compat.transformers import cache


@pytest.fixture(autouse=True)
def _small_caches_grow_in_place(monkeypatch):
    """Or those of tiny models would never get as far as the buffers."""
    monkeypatch.setattr(cache, "_SMALL_BYTES", 0)
