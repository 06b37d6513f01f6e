"""A folder of checksummed entries within a size budget, which several processes may share.

docs/disk-cache.md describes the format. Reading takes no lock, since an entry appears whole, by a
rename. Nothing is synced: after a power cut, the checksum turns a torn entry into a miss.
"""

import errno
import fcntl
import hashlib
import logging
import os
import re
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from sash.errors import SashError

DEFAULT_BUDGET = 10 * 10**9

_SUBFOLDER, _MAGIC = "sash-pages-1", b"sash-page-1\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_ENTRY_NAME = re.compile("[0-9a-f]{64}")
_BLOCK_BYTES, _DIRECTORY_ENTRY_BYTES = 4096, 128
_RESERVED_BYTES = 3 * _BLOCK_BYTES  # the two folders and the lock
_EVICT_TO = 0.9  # of the budget, so that the folder is not listed for every entry
_MAX_QUEUED_BYTES = 1 << 30  # past it, the disk is too slow, and entries are dropped
_SPARE_BYTES, _SPARE_SHARE = 1 << 30, 0.1  # the less of them stays free for other programs
_LOCK_SECONDS = 5.0
_READERS = 4
_LISTED = struct.Struct("=qq32s")  # an entry's time, footprint and key

_log = logging.getLogger(__name__)
_open_folders: WeakSet["CacheFolder"] = WeakSet()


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
        self._start()
        _open_folders.add(self)
        _run_on(self._writer, self._trim)

    def _start(self) -> None:
        """Makes the queue and its threads. A child of `fork` starts afresh with its own."""
        self._queued: dict[bytes, bytes] = {}
        self._submitted_bytes = self._finished_bytes = 0  # each is changed by one thread
        self._failing = self._lagging = False  # each is logged once, until it has passed
        # Python waits for its queue before it exits.
        self._writer = ThreadPoolExecutor(1, "cache folder")
        self._readers = ThreadPoolExecutor(_READERS, "cache folder")
        self.reads = WeakValueDictionary[object, Future[list[bytes]]]()

    def has(self, key: bytes) -> bool:
        # The queue first, since the entry may be renamed into place meanwhile.
        return key in self._queued or os.access(self._file(key), os.F_OK)

    def touch(self, key: bytes, used: int) -> bool:
        """Whether there is such an entry, which then counts as used at that time."""
        with suppress(OSError):
            os.utime(self._file(key), ns=(used, used))
            return True
        return key in self._queued

    def fetch(self, entries: tuple[tuple[bytes, int], ...]) -> Future[list[bytes]]:
        """Reads entries by key and size in the background, up to the first that is missing.

        While anyone holds the result, asking again gives the same one.
        """

        def read_all() -> list[bytes]:
            # All are on their way before the first is read.
            found = list(takewhile(lambda entry: self._prefetch(entry[0]), entries))
            return list(filter(None, takewhile(bool, (self.read(*entry) for entry in found))))

        read = self.reads[entries] = self.reads.get(entries) or _run_on(self._readers, read_all)
        return read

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
        _run_on(self._writer, lambda: self._write(key, payload, used))

    def flush(self) -> None:
        """Waits for the writes so far."""
        _run_on(self._writer, lambda: None).result()

    def close(self) -> None:
        """Waits for the writes, and ends the threads."""
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def _prefetch(self, key: bytes) -> bool:
        """Whether there is such an entry, which the system then starts to read."""
        queued = key in self._queued
        with suppress(OSError), self._file(key).open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
            return True
        return queued

    def _write(self, key: bytes, payload: bytes, used: int) -> None:
        size = _footprint(_HEADER_BYTES + len(payload))
        try:
            if size > self._budget:
                raise OSError(f"a page takes {size:,} bytes, which is over its budget")
            header = _header(key, payload)
            with self._locked() as lock:
                if not self._make_room(lock, size):
                    raise OSError("its disk is nearly full")
                try:
                    with open(self._partial, "wb", opener=_owner_only) as file:
                        file.writelines((header, payload))
                    os.utime(self._partial, ns=(used, used))
                    self._partial.replace(self._file(key))
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):  # of a quota, or of inodes
                        _set_total(lock, self._evict(int((_total(lock) or 0) * _EVICT_TO) - size))
                    raise
                finally:
                    self._partial.unlink(missing_ok=True)
            self._failing = False
        except OSError as error:
            self._fail(error)
        finally:
            self._queued.pop(key, None)
            self._finished_bytes += len(payload)

    def _trim(self) -> None:
        """The budget, or the disk's room, may be smaller than last time."""
        try:
            with self._locked() as lock:
                self._make_room(lock, 0)
        except OSError as error:
            self._fail(error)

    def _make_room(self, lock: int, size: int) -> bool:
        """Counts that many more bytes, if they fit. Only eviction lists the folder."""
        if (total := _total(lock)) is None or total + size > self._limit(total):
            total = self._evict(None, size)
        fits = total + size <= self._limit(total)
        # Before the entry is written, so that a kill leaves the count too high, and never too low.
        _set_total(lock, total + size * fits)
        return fits

    def _limit(self, total: int) -> int:
        """The most that the entries may take, now that they take `total`."""
        disk = shutil.disk_usage(self.path)
        if not disk.total:  # some network file systems do not say
            return self._budget
        spare = min(_SPARE_BYTES, int(disk.total * _SPARE_SHARE))
        return min(self._budget, total + disk.free - spare)

    def _evict(self, target: int | None, incoming: int = 0) -> int:
        """Gives the bytes that are left. With no target, it makes room for `incoming` and more."""
        self._partial.unlink(missing_ok=True)
        listed = bytearray()  # packed, since there may be millions
        with os.scandir(self.path) as files:
            for file in files:
                with suppress(FileNotFoundError):  # a reader has dropped it
                    if _ENTRY_NAME.fullmatch(file.name) and file.is_file():
                        status, key = file.stat(), bytes.fromhex(file.name)
                        listed += _LISTED.pack(status.st_mtime_ns, _footprint(status.st_size), key)
        entries = np.frombuffer(listed, np.int64).reshape(-1, _LISTED.size // 8)
        total = int(entries[:, 1].sum())
        if target is None:
            target = int(self._limit(total) * _EVICT_TO) - incoming
        for index in map(int, entries[:, 0].argsort()):
            if total <= target:
                break
            _, size, key = _LISTED.unpack_from(listed, index * _LISTED.size)
            self._file(key).unlink(missing_ok=True)
            total -= size
        return total

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """The lock's file holds the folder's size. Deleting the folder is safe at any time."""
        self._create()
        lock = _owner_only(self.path / "lock", os.O_RDWR | os.O_CREAT)
        try:
            # Its holder may be stopped. Once a wait has failed, the queue is not held up again.
            deadline = time.monotonic() + (0 if self._failing else _LOCK_SECONDS)
            while not _try_to_lock(lock):
                if time.monotonic() >= deadline:
                    raise OSError("another process does not let go of its lock")
                time.sleep(0.001)
            try:
                yield lock
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child may have the descriptor too
        finally:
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


def _total(lock: int) -> int | None:
    return int.from_bytes(stored, "little") if len(stored := os.pread(lock, 8, 0)) == 8 else None


def _set_total(lock: int, total: int) -> None:
    os.pwrite(lock, total.to_bytes(8, "little"), 0)


def _try_to_lock(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _run_on[T](threads: ThreadPoolExecutor, work: Callable[[], T]) -> Future[T]:
    """Runs the work on the pool, or here if Python is exiting and its pools refuse work."""
    try:
        return threads.submit(work)
    except RuntimeError:
        (done := Future[T]()).set_result(work())
        return done


def _restart_folders() -> None:
    for folder in _open_folders:
        folder._start()


os.register_at_fork(after_in_child=_restart_folders)
