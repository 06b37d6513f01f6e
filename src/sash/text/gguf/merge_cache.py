"""Keeps derived merges in the user's cache folder. If it cannot, they are derived again."""

import hashlib
import os
import sys
import uuid
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = 32


def cached_ids(inputs: Iterable[bytes], derive: Callable[[], "array[int]"]) -> "array[int]":
    """An entry is named by a hash of `inputs`. It holds a checksum, and then the ids."""
    key = b"".join(map(_digest, [sys.byteorder.encode(), *inputs]))
    if (folder := _folder()) is None:
        return derive()
    path = folder / _digest(key).hex()
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(key + (data := stored[_DIGEST_BYTES:])):
            return array("I", data)
    ids = derive()
    partial = path.with_suffix(f".{uuid.uuid4().hex}")  # other processes may be writing too
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(_digest(key + ids.tobytes()) + ids.tobytes())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return ids


def _folder() -> Path | None:
    """None for a user without a home. The XDG standard ignores a relative path."""
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        return (root if root.is_absolute() else Path.home() / ".cache") / "sash" / "merges"
    except RuntimeError:
        return None


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
