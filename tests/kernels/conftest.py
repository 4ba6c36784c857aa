import pytest

from meshwright.kernels import sizes


@pytest.fixture(autouse=True)
def tiny_tiles(monkeypatch):
    """So that small arrays make several tiles, and uneven ones."""
    monkeypatch.setattr(sizes, "AS_WRITTEN_BYTES", 0)
    monkeypatch.setattr(sizes, "TILE_BYTES", dict.fromkeys(sizes.TILE_BYTES, 2000))
    monkeypatch.setattr(sizes, "QUERIES", dict.fromkeys(sizes.QUERIES, 4))
