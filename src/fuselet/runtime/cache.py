"""Machine code on disk. Whatever goes wrong here, the worst outcome is that a kernel is compiled again.

An entry is named by the hash of its key and of fuselet's source, starts with a checksum, and appears by an
atomic rename. It will be executed, so it is read only from a directory that nobody else can write to.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fuselet import config
from fuselet.records import NamedTuple

LIMIT_BYTES = 256 << 20

_SUFFIXES = (".kernel", ".kernel-part")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Listing a full cache takes as long as compiling a kernel, so only about one write in this many does.
_WRITES_PER_TRIM = 32


class Summary(NamedTuple):
    directory: Path
    entries: int
    nbytes: int
    limit: int


def has(key: str) -> bool:
    """Whether `read` is likely to find an entry. This one changes nothing, and warns of nothing."""
    directory = config.cache_directory()
    with contextlib.suppress(OSError), os.scandir(directory) as listing:
        # An empty cache says no before the source is hashed, so that compiling starts sooner.
        return any(listing) and os.path.exists(directory / _name(key))
    return False


def read(key: str) -> bytes | None:
    name = _name(key)
    with contextlib.suppress(OSError), _open_directory() as directory:
        with _open(directory, name, "rb") as file:
            status = os.fstat(file.fileno())
            entry = file.read() if stat.S_ISREG(status.st_mode) and _is_private(status) else b""
        code = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == _checksum(name, code):
            with contextlib.suppress(OSError):
                os.utime(name, dir_fd=directory)
            return code
    return None


def write(key: str, code: bytes) -> None:
    name = _name(key)
    part = f"{os.urandom(8).hex()}-{name}-part"
    with contextlib.suppress(OSError), _open_directory(create=True) as directory:
        try:
            with _open(directory, part, "xb") as file:
                file.write(_checksum(name, code) + code)
            os.replace(part, name, src_dir_fd=directory, dst_dir_fd=directory)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(part, dir_fd=directory)
            raise
        if int(name[:4], 16) % _WRITES_PER_TRIM == 0:
            trim(LIMIT_BYTES)


def summary() -> Summary:
    entries = _entries()
    return Summary(config.cache_directory(), len(entries), sum(size for _, size, _ in entries), LIMIT_BYTES)


def clear() -> int:
    """Removes every entry, and nothing else. Gives their number."""
    return trim(-1)


def trim(limit: int) -> int:
    """Removes the entries that have gone unused for longest, until the rest fit in `limit` bytes."""
    removed = total = 0
    for _, size, path in sorted(_entries(), reverse=True):
        total += size
        if total > limit:
            with contextlib.suppress(OSError):
                os.unlink(path)
                removed += 1
    return removed


def _entries() -> list[tuple[float, int, str]]:
    found = []
    with contextlib.suppress(OSError), os.scandir(config.cache_directory()) as listing:
        for entry in listing:
            if entry.name.endswith(_SUFFIXES):
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    found.append((status.st_mtime, status.st_size, entry.path))
    return found


@contextlib.contextmanager
def _open_directory(create: bool = False) -> Iterator[int]:
    """A descriptor, so that the directory that was checked is the one that is used."""
    path = config.cache_directory()
    if create:
        os.makedirs(path, 0o700, exist_ok=True)
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(directory)):
            _warn_untrusted(path)
            raise PermissionError(path)
        yield directory
    finally:
        os.close(directory)


def _open(directory: int, name: str, mode: str) -> IO[bytes]:
    return open(
        name, mode, opener=lambda _, flags: os.open(name, flags | os.O_NONBLOCK, 0o600, dir_fd=directory)
    )


@functools.cache
def _warn_untrusted(path: Path) -> None:
    warnings.warn(
        f"fuselet: not caching kernels in {path}, because another user can write there. "
        "Make it yours alone (chmod go-w), or set FUSELET_CACHE_DIR.",
        RuntimeWarning,
        stacklevel=2,
    )


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


# No kernel's code depends on these: what they decide is in its key.
_NOT_IN_KERNELS = ("__pycache__", "api", "bench", "capture", "formats", "integrations", "nn", "ops", "optim")


def _name(key: str) -> str:
    return hashlib.sha256(_source_hash() + key.encode()).hexdigest()[:40] + _SUFFIXES[0]


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


@functools.cache
def _source_hash() -> bytes:
    if not os.path.isfile(config.__file__):
        return os.urandom(32)  # Imported from an archive: no entry can be trusted to match this source.
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(os.path.dirname(config.__file__)):
        subfolders[:] = sorted(name for name in subfolders if name not in _NOT_IN_KERNELS)
        for name in sorted(names):
            if name.endswith((".py", ".pyc")):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read())
    return digest.digest()
