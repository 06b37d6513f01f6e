"""The vision tower's results, by an image's digest.

Only whole pages of keys are reused. So an image's last rows are often computed again, and they
need its vectors.
"""

import hashlib
import time

import numpy as np

from sash.cache.folder import CacheFolder
from sash.kernels.arrays import HostArray

MAX_BYTES = 256 << 20  # a hundred images of Gemma 3 4B


class ImageCache:
    def __init__(self) -> None:
        self.in_memory: dict[bytes, HostArray] = {}  # the least recently used first
        self.disk: tuple[CacheFolder, bytes] | None = None  # with the model's fingerprint

    def get(self, digest: bytes, shape: tuple[int, int]) -> HostArray | None:
        if (vectors := self.in_memory.get(digest)) is None and self.disk:
            folder, model = self.disk
            if stored := folder.read(_key(model, digest), 4 * shape[0] * shape[1]):
                vectors = np.frombuffer(stored, np.float32).reshape(shape).copy()
        if vectors is not None:
            self.put(digest, vectors)
        return vectors

    def put(self, digest: bytes, vectors: HostArray) -> None:
        held = self.in_memory
        held[digest] = held.pop(digest, vectors)
        while sum(each.nbytes for each in held.values()) > MAX_BYTES:
            del held[next(iter(held))]
        if self.disk:
            folder, key, now = self.disk[0], _key(self.disk[1], digest), time.time_ns()
            if not folder.touch(key, now):
                folder.write(key, vectors.tobytes(), now)


def _key(model: bytes, digest: bytes) -> bytes:
    return hashlib.sha256(b"image " + model + digest).digest()
