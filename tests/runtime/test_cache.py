"""The compile cache, as separate processes see it."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import attnkit
from attnkit.backends.cpu.isa import select
from attnkit.backends.cpu.slabs import decode_rows
from attnkit.problem.element import Element
from attnkit.runtime import cache
from attnkit.runtime.variant import Variant

CALL = """
import sys, torch, attnkit
v = torch.arange(40.0).view(1, 40, 1, 1).expand(1, 40, 1, 16).contiguous()
out = attnkit.flash_attn(torch.zeros(1, 1, 1, 16), v, v)
assert out.eq(19.5).all()
print("compiled" if "numba" in sys.modules else "loaded")
"""


def start(folder=None, **environment):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("ATTNKIT", "XDG"))}
    if folder:
        environment["ATTNKIT_CACHE_DIR"] = str(folder)
    return subprocess.Popen([sys.executable, "-c", CALL], env=kept | environment, stdout=subprocess.PIPE, text=True)


def outcome(process):
    said = process.communicate(timeout=300)[0].strip()
    assert process.returncode == 0
    return said


def test_processes_share_an_empty_cache_and_rebuild_damaged_entries(tmp_path):
    assert "compiled" in [outcome(process) for process in [start(tmp_path) for _ in range(4)]]
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}
    assert outcome(start(tmp_path)) == "loaded"

    decoder, encoder = (next(tmp_path.glob(f"{name}_rows-*")) for name in ("decode", "encode"))
    sound = encoder.read_bytes()
    decoder.write_bytes(sound)  # whole, but another kernel's
    encoder.write_bytes(sound[: len(sound) // 2])
    assert outcome(start(tmp_path)) == "compiled"
    assert outcome(start(tmp_path)) == "loaded"


def test_calls_need_no_writable_folder_and_no_compiler():
    assert outcome(start(HOME=os.devnull, PATH="", PYTHONDONTWRITEBYTECODE="1")) == "compiled"


@pytest.fixture
def variant(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path / "cache"))
    variant = Variant(decode_rows, select(None), (Element.FLOAT16,))
    cache.write(variant, b"code")
    assert cache.read(variant) == b"code"
    yield variant
    cache._toolchain.cache_clear()


def test_another_cpu_or_constant_misses(variant):
    assert cache.read(variant._replace(target=replace(variant.target, cpu="another"))) is None
    assert cache.read(variant._replace(constants=(Element.BFLOAT16,))) is None


def test_another_numba_misses(variant, monkeypatch):
    monkeypatch.setattr(cache, "version", lambda package: "0.0")
    cache._toolchain.cache_clear()
    assert cache.read(variant) is None


@pytest.fixture
def change_a_callee(tmp_path, monkeypatch):
    package = shutil.copytree(Path(attnkit.__file__).parent, tmp_path / "attnkit")
    monkeypatch.setattr(cache, "__file__", str(package / "runtime" / "cache.py"))
    with (package / "backends" / "cpu" / "simd" / "memory.py").open("a") as source:
        source.write("LANES = 8\n")


def test_a_change_to_a_callee_in_another_file_misses(variant, change_a_callee, monkeypatch):
    monkeypatch.setattr(cache, "_SOURCES_AT_IMPORT", cache._sources())
    cache._toolchain.cache_clear()
    assert cache.read(variant) is None


def test_nothing_is_stored_once_the_sources_have_changed_under_a_process(variant, change_a_callee):
    cache.write(variant, b"a mix of two versions")
    assert cache.read(variant) == b"code"
