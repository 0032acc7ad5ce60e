"""Check that no other user could have written a file or a folder: by its mode, or on Windows by its access list."""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_WRITE_RIGHTS = 0x500D_0046  # to write, append, delete, delete a child, or change the access list or the owner
_ALLOWING_ENTRIES, _ONLY_INHERITED = (0, 9), 8
_TRUSTED = (
    "S-1-5-18",  # the system
    "S-1-5-32-544",  # administrators
    "S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464",  # TrustedInstaller
    "S-1-3-4",  # whoever the owner is
)
_APP_CONTAINERS = "S-1-15-"  # their rights only narrow those of the user who runs them


class UnsafeError(OSError):
    """Another user could have put code there."""


def check_access_list(path: Path, security: bytes, user: str) -> None:
    """Judge a Windows security descriptor, in its self-relative form."""
    owner_at, list_at = struct.unpack_from("<4xI8xI", security)
    if not (owner_at and list_at):
        raise UnsafeError(f"{path} can be written by other users (it has no access list)")
    if (owner := _sid(security, owner_at)) not in (user, *_TRUSTED):
        raise UnsafeError(f"{path} belongs to another user ({owner})")
    (count,), at = struct.unpack_from("<4xH", security, list_at), list_at + 8
    for _ in range(count):
        kind, flags, size, rights = struct.unpack_from("<BBHI", security, at)
        if kind in _ALLOWING_ENTRIES and rights & _WRITE_RIGHTS and not flags & _ONLY_INHERITED:
            writer = _sid(security, at + 8)
            if writer not in (user, *_TRUSTED) and not writer.startswith(_APP_CONTAINERS):
                raise UnsafeError(f"{path} can be written by other users ({writer})")
        at += size


def _sid(data: bytes, at: int) -> str:
    """Return the security identifier at that offset, as Windows writes it."""
    authority = int.from_bytes(data[at + 2 : at + 8], "big")
    parts = struct.unpack_from(f"<{data[at + 1]}I", data, at + 8)
    return "-".join(map(str, ("S", data[at], authority, *parts)))


if sys.platform == "win32":
    import msvcrt

    REMEDY = "Use a folder in your own profile"
    _OWNER_AND_ACCESS_LIST, _THIS_PROCESS_TOKEN, _TOKEN_USER = 5, -4, 1
    _ANSWER_BYTES = 1 << 17  # an access list has at most 64 KiB
    _advapi = ctypes.WinDLL("advapi32", use_last_error=True)

    @contextmanager
    def safe_folder(folder: Path) -> Iterator[tuple[Path, int | None]]:
        check_access_list(folder, _ask("GetFileSecurityW", str(folder), _OWNER_AND_ACCESS_LIST), _user())
        yield folder, None

    def check_safe(path: Path, descriptor: int) -> None:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        check_access_list(path, _ask("GetKernelObjectSecurity", handle, _OWNER_AND_ACCESS_LIST), _user())

    @cache
    def _user() -> str:
        return _sid(_ask("GetTokenInformation", ctypes.c_void_p(_THIS_PROCESS_TOKEN), _TOKEN_USER), 16)

    def _ask(function: str, subject: object, question: int) -> bytes:
        answer = ctypes.create_string_buffer(_ANSWER_BYTES)
        if not getattr(_advapi, function)(subject, question, answer, _ANSWER_BYTES, ctypes.byref(ctypes.c_uint32())):
            raise ctypes.WinError(ctypes.get_last_error())
        return answer.raw

else:
    import grp
    import pwd

    REMEDY = "Use `chmod -R go-w` on a folder of your own"

    @contextmanager
    def safe_folder(folder: Path) -> Iterator[tuple[Path, int | None]]:
        """Check a folder, and yield the parent path and the `dir_fd` by which to reach its files."""
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            check_safe(folder, descriptor)
            yield Path(), descriptor
        finally:
            os.close(descriptor)

    def check_safe(path: Path, descriptor: int) -> None:
        """Raise `UnsafeError` unless the open file is beyond the reach of other users."""
        status = os.fstat(descriptor)
        if status.st_uid not in (0, os.geteuid()):
            raise UnsafeError(f"{path} belongs to another user ({status.st_uid})")
        if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _has_private_group(status)):
            raise UnsafeError(f"{path} can be written by other users (its mode is {stat.S_IMODE(status.st_mode):o})")

    def _has_private_group(status: os.stat_result) -> bool:
        """Tell whether the group is the owner's alone. Many systems give one to each user, with a umask of 002."""
        try:
            group, owner = grp.getgrgid(status.st_gid), pwd.getpwuid(status.st_uid)
        except KeyError:
            return False
        return owner.pw_uid != 0 and group.gr_name == owner.pw_name and set(group.gr_mem) <= {owner.pw_name}
