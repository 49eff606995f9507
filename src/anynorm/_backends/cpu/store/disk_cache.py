"""Compiled code, kept on disk for later processes.

An entry is a file that is named by the digest of its key. It holds a checksum of that name and of
the data, and then the data. The data will be run, so an entry counts only if its checksum is right
and nobody but this user can have written it. Whatever goes wrong here costs only a compilation.
"""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .... import _system

MAX_BYTES = 128 << 20

_SUFFIX = ".kernel"
_OUR_NAMES = re.compile(r"([0-9a-f]{64}|unfinished-\w+)\.kernel")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Entry(NamedTuple):
    last_used: float
    nbytes: int
    path: str


def folder() -> Path | None:
    """Where the entries are, or None if the cache is off.

    They have a folder of their own, which can be private even if the user names a shared one.
    """
    chosen = os.environ.get("ANYNORM_CACHE_DIR")
    try:
        if chosen is None:
            import platformdirs

            chosen = platformdirs.user_cache_dir("anynorm", appauthor=False, opinion=False)
        return _absolute(chosen) / "kernels" if chosen else None
    except (OSError, RuntimeError):  # As in a container whose user has no home.
        return None


@cache
def _absolute(chosen: str) -> Path:
    """A relative path must not follow the working directory around."""
    return Path(chosen).expanduser().absolute()


def is_trusted(path: Path) -> bool:
    """Whether `path` exists, and nobody but this user can change it."""
    try:
        return _system.is_private(path.stat())
    except OSError:
        return False


def read(key: str) -> bytes | None:
    """The data that was written under `key`, if it is still there and whole."""
    directory = folder()
    if directory is None or not is_trusted(directory):
        return None
    path = directory / _name(key)
    try:
        status = path.lstat()
        if not (stat.S_ISREG(status.st_mode) and _system.is_private(status)):
            return None
        content = path.read_bytes() if status.st_size <= MAX_BYTES else b""
    except OSError:
        return None
    checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, data):
        return None
    with suppress(OSError):
        os.utime(path)  # The entries that were used longest ago are the first to go.
    return data


def write(key: str, data: bytes) -> None:
    directory = folder()
    if directory is None:
        return
    with suppress(OSError):
        directory.parent.mkdir(0o700, parents=True, exist_ok=True)
        directory.mkdir(0o700, exist_ok=True)
        if is_trusted(directory):
            _replace(directory / _name(key), _checksum(key, data) + data)
            _evict()


def entries() -> list[Entry]:
    """They include the files that are being written, or whose writer was killed."""
    directory, found = folder(), []
    if directory is None:
        return []
    with suppress(OSError), os.scandir(directory) as files:
        for file in files:
            with suppress(OSError):  # Another process may have removed it.
                if _OUR_NAMES.fullmatch(file.name) and not file.is_dir(follow_symlinks=False):
                    status = file.stat(follow_symlinks=False)
                    found.append(Entry(status.st_mtime, status.st_size, file.path))
    return found


def _name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest() + _SUFFIX


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(_name(key).encode() + data).digest()


def _replace(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, and of several writers the last one wins."""
    descriptor, temporary = tempfile.mkstemp(_SUFFIX, "unfinished-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


def _evict() -> None:
    kept = 0
    for entry in sorted(entries(), reverse=True):
        kept += entry.nbytes
        if kept > MAX_BYTES:
            with suppress(OSError):
                os.unlink(entry.path)
