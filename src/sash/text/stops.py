"""Stop strings."""

from collections.abc import Callable, Sequence

from sash.text.tokenizer import Tokenizer


class StopScanner:
    """Cuts the text before the first stop string, and holds back what may be the start of one.

    Its input has control tokens as symbols (see `tokenizer.py`), and `shown` makes them plain text.
    A stop string matches across a special token that has no text, unless some stop string contains
    that token's spelling.
    """

    def __init__(
        self, stops: Sequence[str], tokenizer: Tokenizer, shown: Callable[[str], str]
    ) -> None:
        self._shown, all_stops = shown, "\0".join(stops)
        named_in_stops = {
            tokenizer.symbols[token]: spelling
            for token, spelling in (tokenizer.special.items() if stops else ())
            if token in tokenizer.symbols and spelling in all_stops
        }
        self._kept_symbols = named_in_stops.keys()
        self._stops = {  # each as it may appear in the input, and as it was given
            form: stop
            for stop in stops
            for form in (stop, self._visible(tokenizer.with_symbols(stop)))
        }
        self._held = ""
        self.found: str | None = None

    def add(self, text: str, last: bool, may_stop: bool = True) -> str:
        text, self._held = self._held + self._visible(text), ""
        found = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and may_stop:
            at, stop = min(found)
            text, self.found = text[:at], self._stops[stop]
        elif not last:
            for at in range(len(text)):
                if any(stop[:-1].startswith(text[at:]) for stop in self._stops):
                    text, self._held = text[:at], text[at:]
                    break
        return self._shown(text)

    def _visible(self, text: str) -> str:
        return "".join(char if char in self._kept_symbols else self._shown(char) for char in text)


def stop_tokens(stops: Sequence[str], tokenizer: Tokenizer) -> set[int]:
    """The control tokens that equal a stop string. They end a reply even in reasoning or a call."""
    return {token for token, spelling in tokenizer.control.items() if spelling in stops}
