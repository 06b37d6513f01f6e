"""Pattern matching on text that is still being written.

Parsers are generators over a scanner. Where the text so far cannot decide a match, they yield, and
are resumed when there is more. So they read like parsers of a whole text, and stream all the same.
"""

from collections.abc import Callable, Generator

import regex

type Parsing[T] = Generator[None, None, T]
type Match = regex.Match[str]


class Scanner:
    """No pattern may have an optional end: a match is taken even if more text could extend it."""

    def __init__(self) -> None:
        self.text = ""  # not yet consumed
        self.ended = False

    def peek(self, pattern: str) -> Parsing[Match | None]:
        """The match at the start. It is partial if the reply ended before that was decided."""
        while (found := regex.match(pattern, self.text, partial=True)) and found.partial:
            if self.ended:
                break
            yield
        return found

    def accept(self, pattern: str) -> Parsing[Match | None]:
        """Consumes a whole match at the start, if there is one."""
        if not (found := (yield from self.peek(pattern))) or found.partial:
            return None
        self.text = self.text[found.end() :]
        return found

    def until(self, pattern: str, write: Callable[[str], object]) -> Parsing[Match | None]:
        """Writes the text before the next match and consumes the match.

        None if the reply ends first.
        """
        compiled = regex.compile(pattern)
        while True:
            found = compiled.search(self.text, partial=not self.ended)
            start = found.start() if found else len(self.text)
            write(self.text[:start])
            if found and not found.partial:
                self.text = self.text[found.end() :]
                return found
            self.text = self.text[start:]
            if self.ended:
                return None
            yield

    def before(self, character: str) -> Parsing[str]:
        """Consumes and returns the text before the next character that matches."""
        parts: list[str] = []
        if found := (yield from self.until(character, parts.append)):
            self.text = found[0] + self.text
        return "".join(parts)

    def skip_space(self) -> Parsing[None]:
        yield from self.before(r"\S")
