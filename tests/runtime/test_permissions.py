"""The access lists of Windows, which any system can judge. `test_cache.py` has the modes of POSIX."""

import ctypes
import struct
import sys
from pathlib import Path

import pytest

from attnkit.runtime import cache
from attnkit.runtime.language import Target, Variant
from attnkit.runtime.permissions import UnsafeError, check_access_list
from tests.runtime.test_compiler import scale_some

ADA, BOB = "S-1-5-21-1-2-3-1001", "S-1-5-21-1-2-3-1002"
SYSTEM, ADMINISTRATORS, USERS, EVERYONE = "S-1-5-18", "S-1-5-32-544", "S-1-5-32-545", "S-1-1-0"
FULL, MODIFY, READ_AND_RUN = 0x1F01FF, 0x1301BF, 0x1200A9


def sid(text):
    revision, authority, *parts = map(int, text.split("-")[1:])
    return bytes([revision, len(parts)]) + authority.to_bytes(6, "big") + struct.pack(f"<{len(parts)}I", *parts)


def entry(who, rights, kind=0, flags=0):
    return struct.pack("<BBHI", kind, flags, 8 + len(sid(who)), rights) + sid(who)


def security(owner, *entries):
    access_list = struct.pack("<BxHH2x", 2, 8 + sum(map(len, entries)), len(entries)) + b"".join(entries)
    return (
        struct.pack("<BxHIIII", 1, 0x8004, 20, 0, 0, 20 + len(sid(owner)) if entries else 0) + sid(owner) + access_list
    )


PROFILE = entry(SYSTEM, FULL), entry(ADMINISTRATORS, FULL), entry(ADA, FULL)


@pytest.mark.parametrize(
    "descriptor",
    [
        pytest.param(security(ADA, *PROFILE), id="a profile"),
        pytest.param(security(ADMINISTRATORS, *PROFILE[:2], entry(USERS, READ_AND_RUN)), id="an administrator's"),
        pytest.param(security(ADA, entry(BOB, FULL, kind=1), *PROFILE), id="a denial"),
        pytest.param(security(ADA, *PROFILE, entry("S-1-3-0", 1 << 28, flags=0xB)), id="for children only"),
        pytest.param(security(ADA, *PROFILE, entry("S-1-15-2-1", FULL)), id="app containers"),
    ],
)
def test_what_only_the_user_and_the_system_can_write_is_safe(descriptor):
    check_access_list(Path("cache"), descriptor, ADA)


@pytest.mark.parametrize(
    ("descriptor", "reason"),
    [
        (security(BOB, *PROFILE), f"belongs to another user .{BOB}"),
        (security(ADA), "has no access list"),
        (security(ADA, *PROFILE, entry("S-1-5-11", MODIFY)), "other users .S-1-5-11"),
        *((security(ADA, *PROFILE, entry(EVERYONE, 1 << bit)), EVERYONE) for bit in (1, 2, 6, 16, 18, 19, 28, 30)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_another_user_can_write_is_not(descriptor, reason):
    with pytest.raises(UnsafeError, match=reason):
        check_access_list(Path("cache"), descriptor, ADA)


@pytest.mark.skipif(sys.platform != "win32", reason="sets an access list")
@pytest.mark.parametrize("pattern", ["cache", "cache/*.kernel"])
def test_the_cache_refuses_what_everyone_can_write(pattern, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path / "cache"))
    cache.write(variant := Variant(scale_some, Target()), b"code")
    assert cache.read(variant) == b"code"
    (path,), access_list = tmp_path.glob(pattern), 4
    assert ctypes.windll.advapi32.SetFileSecurityW(str(path), access_list, security(ADA, entry(EVERYONE, FULL)))
    with pytest.warns(UserWarning, match=f"{path.name} can be written by other users"):
        assert cache.read(variant) is None
