"""Stop strings."""

from collections.abc import Sequence

from sash.text.tokenizer import Tokenizer


class StopScanner:
    """Cuts the text before the first stop string, and holds back what may be the start of one.

    It takes text with symbols and gives text without. A special token has no text, so a stop string
    matches across it, unless some stop string spells that token out.
    """

    def __init__(self, stops: Sequence[str], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spelt_out = {
            tokenizer.symbols[token]: spelling
            for token, spelling in (tokenizer.special.items() if stops else ())
            if token in tokenizer.symbols and any(spelling in stop for stop in stops)
        }
        self._kept_symbols = spelt_out.keys()
        self._stops = {*stops, *(self._visible(tokenizer.with_symbols(stop)) for stop in stops)}
        self._held = ""
        self.stopped = False

    def add(self, text: str, last: bool) -> str:
        text, self._held = self._held + self._visible(text), ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            text = text[: min(found)]
        elif not last:
            for at in range(len(text)):
                if any(stop.startswith(text[at:]) for stop in self._stops):
                    text, self._held = text[:at], text[at:]
                    break
        return self._tokenizer.shown(text)

    def _visible(self, text: str) -> str:
        shown = self._tokenizer.shown
        return "".join(own if own in self._kept_symbols else shown(own) for own in text)


def stop_tokens(stops: Sequence[str], tokenizer: Tokenizer) -> set[int]:
    """The control tokens that are stop strings by themselves. These end a reply in any part."""
    return {token for token, spelling in tokenizer.control.items() if spelling in stops}
