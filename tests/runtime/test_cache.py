"""The compile cache, as separate processes see it."""

import os
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import attnkit
from attnkit.backends.cpu.isa import select
from attnkit.backends.cpu.panels import Packing, pack_rows
from attnkit.problem.view import Element
from attnkit.runtime import cache, permissions
from attnkit.runtime.language import Variant
from tests.support.process import ROOT
from tests.support.samples import SAMPLES

CALL = """
import torch, attnkit
v = torch.arange(40.0).view(1, 40, 1, 1).expand(1, 40, 1, 16).contiguous()
assert attnkit.flash_attn(torch.zeros(1, 1, 1, 16), v, v).eq(19.5).all()
"""
EVERY_CALL = """
import torch, attnkit
from tests.support.samples import SAMPLES
for sample in SAMPLES.values():
    call = sample.make(9)
    results = [result.clone() for result in sample.run(call)]
    with attnkit.backend("reference"):
        for result, exact in zip(results, sample.run(call), strict=True):
            torch.testing.assert_close(result, exact, rtol=0.02, atol=1 if result.dtype == torch.int8 else 0.02)
"""
REPORT = "import sys; print('compiled' if 'numba' in sys.modules else 'loaded')"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs the modes of POSIX")
one_or_every_operator = pytest.mark.parametrize(
    "script", [pytest.param(CALL, id="one"), pytest.param(EVERY_CALL, id="every", marks=pytest.mark.large)]
)


def start(script, folder=None, **environment):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("ATTNKIT", "XDG"))}
    if folder:
        environment["ATTNKIT_CACHE_DIR"] = str(folder)
    command = [sys.executable, "-c", script + REPORT]
    return subprocess.Popen(command, env=kept | environment, stdout=subprocess.PIPE, text=True, cwd=ROOT)


def outcome(process):
    said = process.communicate(timeout=900)[0].strip()
    assert process.returncode == 0
    return said


@one_or_every_operator
def test_processes_share_an_empty_cache_and_rebuild_damaged_entries(script, tmp_path):
    assert "compiled" in [outcome(process) for process in [start(script, tmp_path) for _ in range(4)]]
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}
    assert outcome(start(script, tmp_path)) == "loaded"

    packer, unpacker = (next(tmp_path.glob(f"{name}_rows-*")) for name in ("pack", "unpack"))
    sound = unpacker.read_bytes()
    packer.write_bytes(sound)  # whole, but another kernel's
    unpacker.write_bytes(sound[: len(sound) // 2])
    assert outcome(start(script, tmp_path)) == "compiled"
    assert outcome(start(script, tmp_path)) == "loaded"


@one_or_every_operator
def test_calls_need_no_writable_folder_and_no_compiler(script):
    folder = Path(__file__, "cache") if sys.platform == "win32" else None  # which does not go by HOME
    assert outcome(start(script, folder, HOME=os.devnull, PATH="", PYTHONDONTWRITEBYTECODE="1")) == "compiled"


def test_every_operator_loads_from_the_cache_without_a_home_or_a_compiler():
    for sample in SAMPLES.values():
        sample.run(sample.make(9))
    assert outcome(start(EVERY_CALL, cache.directory(), HOME=os.devnull, PATH="")) == "loaded"


@pytest.fixture
def variant(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path / "cache"))
    variant = Variant(pack_rows, select(None), (Packing(Element.FLOAT16),))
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


def entry():
    (path,) = cache.directory().iterdir()
    return path


def assert_refused_with_one_warning(variant, reason):
    with pytest.warns(UserWarning, match=reason) as said:
        outcomes = [cache.read(variant), cache.read(variant), cache.write(variant, b"new code")]
    assert outcomes == [None] * 3
    assert len(said) == 1


def as_another_user(monkeypatch, path):
    if os.geteuid() == 0:
        os.chown(path, 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)


def with_group(monkeypatch, members):
    monkeypatch.setattr(permissions.grp, "getgrgid", lambda _: SimpleNamespace(gr_name="ada", gr_mem=members))
    monkeypatch.setattr(permissions.pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="ada", pw_uid=1000))


@posix_only
def test_a_folder_that_only_the_users_own_group_can_write_serves(variant, monkeypatch):
    with_group(monkeypatch, [])
    cache.directory().chmod(0o775)
    assert cache.read(variant) == b"code"


@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777], ids=oct)
@posix_only
def test_a_folder_that_others_can_write_is_neither_read_nor_written(variant, mode, monkeypatch):
    before = entry().read_bytes()
    with_group(monkeypatch, ["ada", "bob"])
    cache.directory().chmod(mode)
    assert_refused_with_one_warning(variant, "cache can be written by other users")
    assert entry().read_bytes() == before


@posix_only
def test_a_folder_of_another_user_is_neither_read_nor_written(variant, monkeypatch):
    before = entry().read_bytes()
    as_another_user(monkeypatch, cache.directory())
    assert_refused_with_one_warning(variant, "cache belongs to another user")
    assert entry().read_bytes() == before


@pytest.mark.parametrize("mode", [0o664, 0o646], ids=oct)
@posix_only
def test_a_file_that_others_can_write_gives_way_to_a_safe_one(variant, mode, monkeypatch):
    with_group(monkeypatch, ["ada", "bob"])
    entry().chmod(mode)
    assert_refused_with_one_warning(variant, "kernel can be written by other users")
    assert cache.read(variant) == b"new code"


@posix_only
def test_a_file_of_another_user_is_not_read(variant, monkeypatch):
    as_another_user(monkeypatch, entry())
    assert_refused_with_one_warning(variant, "belongs to another user")


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="only root can make root's files")
def test_what_root_filled_serves_another_user(variant, monkeypatch):
    entry().chmod(0o444)
    cache.directory().chmod(0o555)
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert cache.read(variant) == b"code"


@pytest.mark.parametrize("umask", [0o000, 0o002, 0o077], ids=oct)
@posix_only
def test_what_is_created_is_safe_under_any_umask(variant, umask, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path / "new" / "parents" / "cache"))
    before = os.umask(umask)
    try:
        cache.write(variant, b"code")
    finally:
        os.umask(before)
    assert cache.read(variant) == b"code"
    assert [path.stat().st_mode & 0o022 for path in (tmp_path / "new", *(tmp_path / "new").rglob("*"))] == [0] * 4


def test_a_write_that_fails_leaves_no_draft(variant):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
    try:
        cache.write(variant, bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert entry().suffix == ".kernel"
    assert cache.read(variant) == b"code"
