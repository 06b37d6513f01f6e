"""Gets running requests the vectors of their images, from the cache or from the tower.

On a CPU an image takes many seconds. So the tower runs one layer in each step, beside the others'
rows, and a request gets no rows until its next image is done.
"""

import hashlib
import json
import threading
from collections.abc import Generator, Mapping
from dataclasses import replace

from sash.cache.sequence import SequencePages
from sash.checkpoint.tower import TowerFinder
from sash.engine.request import Request
from sash.engine.state import RequestState
from sash.errors import SashError
from sash.kernels.arrays import HostArray
from sash.kernels.step import ImageRows
from sash.model.open import OpenModel
from sash.model.vision.image import Image
from sash.model.vision.tower import Tower


class Vision:
    """Any thread may call `identity` and `keyed`."""

    def __init__(self, find_tower: TowerFinder, model: OpenModel, reuse: bool) -> None:
        self._find_tower, self._model, self._reuse = find_tower, model, reuse
        self._cache, self._width = model.runner.cache.images, model.runner.decoder.spec.hidden_size
        self._opening = threading.Lock()
        self._opened: tuple[Tower, str] | None = None
        self._encoding: dict[bytes, Generator[None, None, HostArray]] = {}  # at most one

    def identity(self) -> str:
        """What vectors depend on, beyond the model's fingerprint. It is empty with no tower."""
        return self._open()[1]

    @property
    def lossy(self) -> tuple[str, ...]:
        """How an opened tower differs from the published one."""
        return self._opened[0].lossy if self._opened else ()

    def keyed(self, request: Request) -> Request:
        """Makes its images' digests cover the tower and the salt too."""
        if not request.images:
            return request
        if not (identity := self.identity()):
            raise SashError("the model's vision tower cannot be found")
        prefix = json.dumps([identity, request.salt]).encode()
        images = [
            replace(image, digest=hashlib.sha256(prefix + image.digest).digest())
            for image in request.images
        ]
        return replace(request, images=images)

    def advance(
        self, running: Mapping[RequestState, SequencePages]
    ) -> dict[RequestState, Exception]:
        """Runs at most one layer. Returns the requests for which that failed."""
        waiting: dict[bytes, list[tuple[RequestState, Image]]] = {}
        for state, sequence in running.items():
            if image := state.unseen_image(sequence.position):
                shape = len(image.block), self._width
                if self._reuse and (vectors := self._cache.get(image.digest, shape)) is not None:
                    self._show(state, image, vectors)
                else:
                    waiting.setdefault(image.digest, []).append((state, image))
        # It is put back only after a whole layer, since an interrupt ends a generator.
        started, self._encoding = self._encoding, {}
        if not waiting:
            return {}
        digest = next(iter(started.keys() & waiting.keys() or waiting))
        tower = self._open()[0]
        assert tower
        try:
            next(encoding := started.get(digest) or tower.encode(waiting[digest][0][1]))
            self._encoding = {digest: encoding}
        except StopIteration as done:
            if self._reuse:
                self._cache.put(digest, done.value)
            for state, image in waiting[digest]:
                self._show(state, image, done.value)
        except Exception as error:
            return {state: error for state, _ in waiting[digest]}
        return {}

    def _show(self, state: RequestState, image: Image, vectors: HostArray) -> None:
        state.seen = ImageRows(image.block, self._model.runner.kernels.arrays.from_host(vectors))

    def _open(self) -> tuple[Tower | None, str]:
        model = self._model
        with self._opening:
            if self._opened is None and (stored := self._find_tower()):
                kernels = model.runner.kernels
                tower = Tower(stored, self._width, kernels, model.dtype, model.automatic)
                if stored.is_own and tower.tensors.identity != model.tensors.identity:
                    raise SashError("the model's files have changed since it was loaded")
                weights, image = "" if stored.is_own else tower.tensors.digest, tower.spec.image
                pixels = tower.spec.pixel_scale, tower.spec.pixel_shift, image.resample
                # Stored keys depend on this text.
                self._opened = (
                    tower,
                    json.dumps([weights, model.automatic, *pixels, image.max_tokens]),
                )
            return self._opened or (None, "")
