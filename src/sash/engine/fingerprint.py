"""What stored results depend on. Cache files, the cache folder and `sash batch` must match it."""

import hashlib
import time

from sash.cache.folder import CacheFolder
from sash.checkpoint.tensors import Tensors
from sash.model.open import OpenModel

_YEAR_NANOSECONDS = 365 * 24 * 3600 * 10**9
_SAME_BITS = {"neon": "portable", "neon_model": "portable"}  # so they share cached keys


def fingerprint_of(
    model: OpenModel, config_digest: str, folder: CacheFolder | None
) -> dict[str, str]:
    """A new part must be absent wherever it changes nothing, or folders would lose their pages."""
    path, floats = model.runner.decoder.kernels.name, model.float_precision
    return {
        "weights digest": _remembered(model.tensors, folder) if folder else model.tensors.digest,
        "config digest": config_digest,
        "dtype": model.dtype,
        "precision of inputs": model.input_precision,
        **({"precision of float weights": floats} if floats else {}),
        "kernel path": _SAME_BITS.get(path, path),
    }


def _remembered(tensors: Tensors, folder: CacheFolder) -> str:
    """Hashing a large model takes longer than loading it, so the folder keeps the digest."""
    key = hashlib.sha256(b"weights " + tensors.identity).digest()
    used = time.time_ns() + _YEAR_NANOSECONDS  # so that it outlasts the pages of this run
    if stored := folder.read(key, hashlib.sha256().digest_size):
        folder.touch(key, used)
        return stored.hex()
    folder.write(key, bytes.fromhex(tensors.digest), used)
    return tensors.digest
