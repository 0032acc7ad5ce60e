"""The compile cache: one checksummed file for each variant. It can be deleted at any time.

Its files are run, so they and their folder must be beyond the reach of other users. Each is judged once it is open,
and so cannot be swapped in between.
"""

import hashlib
import os
import uuid
import warnings
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import llvmlite
import platformdirs

from attnkit.runtime.language import Variant
from attnkit.runtime.permissions import REMEDY, UnsafeError, check_safe, safe_folder

PRECOMPILED = Path(__file__).parents[1] / "precompiled"
_KERNEL_SOURCES = ("problem", "runtime", "backends/cpu")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_FOLDER_MODE, _FILE_MODE = 0o755, 0o644  # others may read what root has filled
_warned_of: set[Path] = set()


def directory() -> Path:
    return Path(os.environ.get("ATTNKIT_CACHE_DIR") or platformdirs.user_cache_dir("attnkit"))


def read(variant: Variant) -> bytes | None:
    """Return the object code, or None if the file is missing, unsafe or damaged: a truncated one would crash."""
    with suppress(OSError):  # whoever can change these can change the package itself
        shipped = PRECOMPILED / precompiled_name(variant)
        if code := _unsealed(shipped, shipped.read_bytes()):
            return code
    path = _path(variant)
    try:
        with (
            safe_folder(path.parent) as (parent, folder),
            open(parent / path.name, "rb", opener=partial(os.open, dir_fd=folder)) as file,
        ):
            check_safe(path, file.fileno())
            return _unsealed(path, file.read())
    except OSError as error:
        _warn_if_unsafe(error, path.parent)
        return None


def write(variant: Variant, code: bytes) -> None:
    """Store the code atomically. Without a writable folder nothing is stored, and each process compiles for itself."""
    if _sources() != _SOURCES_AT_IMPORT:  # upgraded meanwhile, so this process may hold a mix of two versions
        return
    path = _path(variant)
    try:
        with safe_folder(create()) as (parent, folder):
            draft = parent / f"{path.stem}.{uuid.uuid4().hex}"
            try:
                with open(draft, "xb", opener=partial(os.open, mode=_FILE_MODE, dir_fd=folder)) as file:
                    file.write(sealed(path, code))
                os.replace(draft, parent / path.name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)
    except OSError as error:
        _warn_if_unsafe(error, path.parent)


def create() -> Path:
    """Return the folder, and make it if it is missing. Raise `OSError` if it cannot be made, or is unsafe."""
    folder = directory()
    for level in (*reversed(folder.parents), folder):  # with `parents=True`, only the last would get the mode
        level.mkdir(_FOLDER_MODE, exist_ok=True)
    with safe_folder(folder):
        return folder


def _warn_if_unsafe(error: OSError, folder: Path) -> None:
    if isinstance(error, UnsafeError) and folder not in _warned_of:
        _warned_of.add(folder)
        warnings.warn(
            f"attnkit compiles its kernels again rather than load them from its cache, because {error}. "
            f"{REMEDY}, or name another in ATTNKIT_CACHE_DIR",
            stacklevel=1,
        )


def _path(variant: Variant) -> Path:
    return directory() / _name(variant, _toolchain())


def precompiled_name(variant: Variant) -> str:
    """Name a kernel that comes with a wheel, and so serves whichever versions of Numba and LLVM its user has."""
    return _name(variant, _SOURCES_AT_IMPORT)


def _name(variant: Variant, origin: bytes) -> str:
    return f"{variant.name}-{hashlib.sha256(origin + variant.describe().encode()).hexdigest()[:32]}.kernel"


def sealed(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest() + code


def _unsealed(path: Path, contents: bytes) -> bytes | None:
    code = contents[_CHECKSUM_BYTES:]
    return code if contents == sealed(path, code) else None


@cache
def _toolchain() -> bytes:
    """Identify all that decides the code, apart from the variant."""
    return _SOURCES_AT_IMPORT + f"{version('numba')} {llvmlite.__version__}".encode()


def _sources() -> bytes:
    digest = hashlib.sha256()
    for folder in _KERNEL_SOURCES:
        for source in sorted((Path(__file__).parents[1] / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()


_SOURCES_AT_IMPORT = _sources()
