"""Turns tokens into text as they come, holding back what is not final yet."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from sash.engine.tokenizer import Tokenizer

# Enough of the prompt to tell whether the first new token has a space before it.
_CONTEXT_TOKENS = 8
# A run of invalid bytes never becomes text, and each step would decode all of it again.
_MOST_PENDING = 256


class Detokenizer:
    """Holds back the bytes of an unfinished character."""

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int], keep_special: bool = False
    ) -> None:
        self._backend, self._skip_special = tokenizer.backend, not keep_special
        self._skipped = () if keep_special else tokenizer.special
        self._pending: list[int] = []
        self._continue_from(context)

    def _continue_from(self, context: Sequence[int]) -> None:
        """Primes the decoder with the shortest tail that is whole characters, if there is one."""
        tails = (list(context[-count:]) for count in range(1, _CONTEXT_TOKENS + 1))
        whole = (tail for tail in tails if (text := self._decode(tail)) and "\ufffd" not in text)
        self._stream = DecodeStream(next(whole, []), self._skip_special)

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._backend.decode(tokens, self._skip_special)
        return text

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._pending.append(token)
        try:
            text: str | None = self._stream.step(self._backend, token)
        except Exception:
            # Invalid bytes changed how text already given out decodes. Start afresh after them.
            self._continue_from(self._pending)
            return self.flush()
        if text is not None:
            self._pending.clear()
        elif len(self._pending) > _MOST_PENDING:
            self._continue_from(())
            return self.flush()
        return text or ""

    def flush(self) -> str:
        text = self._decode(self._pending)
        self._pending.clear()
        return text


class StopScanner:
    """Cuts the text before the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, text: str, last: bool) -> str:
        text, self._held = self._held + text, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        if not last:
            for at in range(len(text)):
                if any(stop.startswith(text[at:]) for stop in self._stops):
                    text, self._held = text[:at], text[at:]
                    break
        return text
