"""A folder of checksummed entries within a size budget, which several processes may share.

docs/disk-cache.md describes the format. Reading takes no lock, since an entry appears whole, by a
rename. Nothing is synced: after a power cut, the checksum turns a torn entry into a miss.
"""

import fcntl
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from sash.errors import SashError

DEFAULT_BUDGET = 10 * 10**9

_SUBFOLDER, _MAGIC = "sash-pages-1", b"sash-page-1\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_ENTRY_NAME = re.compile("[0-9a-f]{64}")
_BLOCK_BYTES, _DIRECTORY_ENTRY_BYTES = 4096, 128
_RESERVED_BYTES = 3 * _BLOCK_BYTES  # the two folders and the lock
_EVICT_TO = 0.9  # of the budget, so that the folder is not listed for every entry
_MAX_QUEUED_BYTES = 1 << 30  # past it, the disk is too slow, and entries are dropped

_log = logging.getLogger(__name__)


class CacheFolder:
    """An entry's `used` is a time in nanoseconds, and the earliest are evicted first.

    Once it is open, no failure raises: it is logged, and the entry is missing.
    """

    def __init__(self, path: Path, budget: int) -> None:
        self.path, self._budget = path / _SUBFOLDER, budget - _RESERVED_BYTES
        self._partial = self.path / "partial"  # only the holder of the lock writes it
        try:
            self._create()
            self.path.chmod(0o700)
            with tempfile.TemporaryFile(dir=self.path):
                pass
        except OSError as error:
            raise SashError(f"cannot write to the cache folder {path}: {error}") from error
        self._queued: dict[bytes, bytes] = {}
        self._submitted_bytes = self._finished_bytes = 0  # each is changed by one thread
        self._failing = self._lagging = False  # each is logged once, until it has passed
        # Python waits for its queue before it exits.
        self._writer = ThreadPoolExecutor(1, "cache folder")
        self._writer.submit(self._recount)

    def touch(self, key: bytes, used: int) -> bool:
        """Whether there is such an entry, which then counts as used at that time."""
        with suppress(OSError):
            os.utime(self._file(key), ns=(used, used))
            return True
        return key in self._queued

    def prefetch(self, key: bytes) -> bool:
        """Whether there is such an entry, which the system then starts to read."""
        queued = key in self._queued  # first, since it may be renamed into place meanwhile
        with suppress(OSError), self._file(key).open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
            return True
        return queued

    def read(self, key: bytes, size: int) -> bytes | None:
        """None unless the entry is there, intact and of that size."""
        if queued := self._queued.get(key):
            return queued
        try:
            with self._file(key).open("rb") as file:
                header, payload = file.read(_HEADER_BYTES), file.read(size + 1)
            if len(payload) == size and header == _header(key, payload):
                return payload
            cause = "it is corrupt, or is not the entry that its name says"
        except FileNotFoundError:
            return None
        except OSError as error:
            cause = str(error)
        _log.warning("dropping %s from the cache folder: %s", self._file(key), cause)
        with suppress(OSError):
            self._file(key).unlink()
        return None

    def write(self, key: bytes, payload: bytes, used: int) -> None:
        """In the background. Until then, `read` finds it in memory."""
        waiting = self._submitted_bytes - self._finished_bytes
        if waiting > _MAX_QUEUED_BYTES:
            if not self._lagging:
                _log.warning("pages are left out of %s, since the disk cannot keep up", self.path)
            self._lagging = True
            return
        self._lagging &= waiting > 0
        self._queued[key] = payload
        self._submitted_bytes += len(payload)
        self._writer.submit(self._write, key, payload, used)

    def flush(self) -> None:
        """Waits for the writes so far."""
        self._writer.submit(lambda: None).result()

    def _write(self, key: bytes, payload: bytes, used: int) -> None:
        size = _footprint(_HEADER_BYTES + len(payload))
        try:
            if size > self._budget:
                raise OSError(f"a page takes {size:,} bytes, which is over its budget")
            header = _header(key, payload)
            with self._locked() as lock:
                total = int.from_bytes(stored := os.pread(lock, 8, 0), "little")
                if len(stored) < 8 or total + size > self._budget:
                    total = self._evict(int(self._budget * _EVICT_TO) - size)
                # First, so that a kill leaves the count too high, and never too low.
                os.pwrite(lock, (total + size).to_bytes(8, "little"), 0)
                try:
                    with open(self._partial, "wb", opener=_owner_only) as file:
                        file.writelines((header, payload))
                    os.utime(self._partial, ns=(used, used))
                    self._partial.replace(self._file(key))
                finally:
                    self._partial.unlink(missing_ok=True)
            self._failing = False
        except OSError as error:
            self._fail(error)
        finally:
            self._queued.pop(key, None)
            self._finished_bytes += len(payload)

    def _recount(self) -> None:
        """The budget may be smaller than last time."""
        try:
            with self._locked() as lock:
                os.pwrite(lock, self._evict(self._budget).to_bytes(8, "little"), 0)
        except OSError as error:
            self._fail(error)

    def _evict(self, target: int) -> int:
        """Gives the bytes that are left."""
        self._partial.unlink(missing_ok=True)
        entries = []
        for entry in list(os.scandir(self.path)):
            with suppress(FileNotFoundError):  # a reader has dropped it
                if _ENTRY_NAME.fullmatch(entry.name) and entry.is_file():
                    status = entry.stat()
                    entries.append((status.st_mtime_ns, entry.name, _footprint(status.st_size)))
        total = sum(size for _, _, size in entries)
        for _, name, size in sorted(entries):
            if total <= target:
                break
            (self.path / name).unlink(missing_ok=True)
            total -= size
        return total

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """The lock's file holds the folder's size. Deleting the folder is safe at any time."""
        self._create()
        lock = _owner_only(self.path / "lock", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child may have the descriptor too
            os.close(lock)

    def _create(self) -> None:
        for folder in (self.path.parent, self.path):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if self.path.stat().st_uid != os.geteuid():
            raise PermissionError(f"{self.path} belongs to another user")

    def _fail(self, cause: object) -> None:
        if not self._failing:
            _log.warning("cannot write to the cache folder %s: %s", self.path, cause)
        self._failing = True

    def _file(self, key: bytes) -> Path:
        return self.path / key.hex()


def _header(key: bytes, payload: bytes) -> bytes:
    checksum = hashlib.sha256(key)
    checksum.update(payload)
    return _MAGIC + checksum.digest()


def _footprint(file_bytes: int) -> int:
    return file_bytes + -file_bytes % _BLOCK_BYTES + _DIRECTORY_ENTRY_BYTES


def _owner_only(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)
