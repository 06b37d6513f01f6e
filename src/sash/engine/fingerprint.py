"""What stored results depend on. Cache files, the cache folder and `sash batch` must match it."""

import hashlib
import time
from dataclasses import dataclass

from sash.cache.file import Origin
from sash.cache.folder import CacheFolder
from sash.checkpoint.tensors import Tensors
from sash.errors import SashError
from sash.model.open import OpenModel

_YEAR_NANOSECONDS = 365 * 24 * 3600 * 10**9
# Paths that give another's bits, and so share its cached keys.
_SAME_BITS = {"neon": "portable", "avx_vnni": "avx2", "avx512_vnni": "avx512"}
_SAME_BITS |= {"neon_model": "portable", "avx_vnni_model": "avx2"}


@dataclass(frozen=True)
class Provenance:
    """What computes an engine's keys. Its first use reads the weight files, to hash them."""

    model: OpenModel
    config_digest: str
    gguf_options: tuple[str, ...] | None  # the lossy options, if the model is a GGUF file
    folder: CacheFolder | None
    reuse: bool

    def fingerprint(self) -> dict[str, str]:
        """A new part must be absent wherever it changes nothing, or folders would lose pages."""
        model, folder = self.model, self.folder
        path, floats = model.runner.kernels.name, model.float_precision
        return {
            "weights digest": _remembered(model.tensors, folder)
            if folder
            else model.tensors.digest,
            "config digest": self.config_digest,
            "dtype": model.dtype,
            "precision of inputs": model.input_precision,
            **({"precision of float weights": floats} if floats else {}),
            "kernel path": _SAME_BITS.get(path, path),
        }

    def origin(self) -> Origin:
        """The fingerprint, as a cache file records it."""
        if not self.reuse:
            raise SashError("this engine has reuse=False, so it has no cache to save or load")
        return Origin(self.fingerprint(), self.gguf_options)


def _remembered(tensors: Tensors, folder: CacheFolder) -> str:
    """Hashing a large model takes longer than loading it, so the folder keeps the digest."""
    key = hashlib.sha256(b"weights " + tensors.identity).digest()
    used = time.time_ns() + _YEAR_NANOSECONDS  # so that it outlasts the pages of this run
    if stored := folder.read(key, hashlib.sha256().digest_size):
        folder.touch(key, used)
        return stored.hex()
    folder.write(key, bytes.fromhex(tensors.digest), used)
    return tensors.digest
