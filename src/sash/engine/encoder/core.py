"""The engine of an encoder. Open requests take turns, a text at a time, to fill each step."""

from collections import OrderedDict, defaultdict, deque
from time import perf_counter
from typing import NamedTuple

from sash.engine.encoder.inputs import EncoderInputs, EncoderRequest
from sash.engine.request import EngineStats, Stats, Update
from sash.errors import SashError
from sash.model.encoder.open import OpenEncoder
from sash.model.encoder.spec import Encoded


class _Open(NamedTuple):
    request: EncoderRequest
    left: deque[Encoded]
    since: float


class EncoderEngine:
    """Has the `add`, `abort` and `step` of `Engine`, and so the same drivers."""

    def __init__(self, model: OpenEncoder, inputs: EncoderInputs) -> None:
        self.model, self.inputs, self.spec = model, inputs, model.spec
        self._open = OrderedDict[str, _Open]()  # in the order of their turns

    def validated(self, request: EncoderRequest) -> EncoderRequest:
        return request

    def add(self, request: EncoderRequest) -> None:
        self._open[request.id] = _Open(request, deque(request.texts), perf_counter())

    def abort(self, request_id: str) -> None:
        self._open.pop(request_id, None)

    def step(self) -> list[Update]:
        texts, room = list[Encoded](), self.model.step_size
        rows, served = defaultdict[str, list[int]](list), dict[str, _Open]()
        while self._open:
            request_id, entry = next(iter(self._open.items()))
            if entry.left:
                room -= self.model.cost(entry.left[0])
                if texts and room < 0:
                    break
                rows[request_id].append(len(texts))
                texts.append(entry.left.popleft())
            served[request_id] = entry
            self._open.move_to_end(request_id) if entry.left else self._open.pop(request_id)
        vectors, updates = self.model.vectors(texts), []
        for request_id, (request, left, since) in served.items():
            updates.append(update := Update(request_id))
            try:
                done = self.model.finished(vectors[rows[request_id]], request.dimensions)
                update.vectors = [vector.tobytes() for vector in done]
            except SashError as error:
                update.error = error
                self.abort(request_id)
            if not (left or update.error):
                seconds, kernel = perf_counter() - since, self.model.kernels.name
                update.finish_reason = "stop"
                update.stats = Stats(
                    request.prompt_tokens, 0, 0, 0, seconds, 0, kernel, self.spec.lossy
                )
        return updates

    def stats(self) -> EngineStats:
        return EngineStats(len(self._open), 0, 0, 0, 0, self.inputs.max_tokens, self.spec.lossy)

    def setting(self) -> list[object]:
        """All that a result depends on, besides its request."""
        tokenizer = self.inputs.tokenizer
        return [
            self.model.digest(),
            tokenizer and tokenizer.backend.to_str(),
            repr(self.inputs.rules),
        ]

    def close(self) -> None:
        self.model.close()
