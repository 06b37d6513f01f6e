"""All that cached keys depend on, which cache files and the cache folder must match."""

import hashlib
import time

from sash.cache.folder import CacheFolder
from sash.checkpoint.tensors import Tensors
from sash.model.open import OpenModel

_SAME_BITS = {"neon": "portable", "neon_model": "portable"}  # so they share cached keys


def fingerprint_of(
    model: OpenModel, config_digest: str, folder: CacheFolder | None
) -> dict[str, str]:
    path = model.runner.decoder.kernels.name
    return {
        "weights digest": _remembered(model.tensors, folder) if folder else model.tensors.digest,
        "config digest": config_digest,
        "dtype": model.dtype,
        "precision of inputs": model.input_precision,
        "kernel path": _SAME_BITS.get(path, path),
    }


def _remembered(tensors: Tensors, folder: CacheFolder) -> str:
    """Hashing a large model takes longer than loading it, so the folder keeps the digest."""
    key, now = hashlib.sha256(b"weights " + tensors.identity).digest(), time.time_ns()
    if stored := folder.read(key, hashlib.sha256().digest_size):
        folder.touch(key, now)
        return stored.hex()
    folder.write(key, bytes.fromhex(tensors.digest), now)
    return tensors.digest
