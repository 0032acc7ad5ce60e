"""The compile cache: one checksummed file for each variant. It can be deleted at any time."""

import hashlib
import os
import uuid
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite
import platformdirs

from attnkit.runtime.variant import Variant

_KERNEL_SOURCES = ("problem", "runtime", "planner", "backends/cpu")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    return Path(os.environ.get("ATTNKIT_CACHE_DIR") or platformdirs.user_cache_dir("attnkit"))


def read(variant: Variant) -> bytes | None:
    """The object code, unless the file is missing or damaged: loading a truncated one would crash."""
    path = _path(variant)
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(path, code) else None


def write(variant: Variant, code: bytes) -> None:
    """Other processes see the whole file or none. Without a writable folder, every process compiles for itself."""
    if _sources() != _SOURCES_AT_IMPORT:  # upgraded meanwhile, so this process may hold a mix of two versions
        return
    path = _path(variant)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(path, code) + code)
        draft.replace(path)


def _path(variant: Variant) -> Path:
    digest = hashlib.sha256(_toolchain() + variant.describe().encode()).hexdigest()
    return directory() / f"{variant.name}-{digest[:32]}.kernel"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


@cache
def _toolchain() -> bytes:
    """Everything but the variant that decides the code."""
    return _SOURCES_AT_IMPORT + f"{version('numba')} {llvmlite.__version__}".encode()


def _sources() -> bytes:
    digest = hashlib.sha256()
    for folder in _KERNEL_SOURCES:
        for source in sorted((Path(__file__).parents[1] / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()


_SOURCES_AT_IMPORT = _sources()
