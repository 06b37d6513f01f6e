"""Collects the definitions of a grammar, in llguidance's dialect of Lark."""

from collections.abc import Iterable

from sash.text.reply.syntax import is_symbol, translate
from sash.text.tokenizer import Tokenizer

ANY = "/(?s:.*)/"
OPTIONAL_SPACE = "SPACE?"
# Bounded, or a model that has lost its way could write white space for ever.
_SPACE = r"[ \t]{0,4}(?:\r?\n){1,2}[ \t]{0,80}|[ \t]{1,4}"


class Lark:
    """Equal definitions get one name."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # Where the grammar leaves one way to go on, llguidance would choose the tokens too.
        self._lines = ['%llguidance {"no_forcing": true}', f"SPACE: /{_SPACE}/"]
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def new_name(self) -> str:
        """For a rule that refers to itself, and is defined later."""
        self._count += 1
        return f"r{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str, attributes: str = "") -> str:
        if (attributes, body) not in self._names:
            name = self._names[attributes, body] = self.new_name()
            self.define(f"{name}[{attributes}]" if attributes else name, body)
        return self._names[attributes, body]

    def terminal(self, body: str) -> str:
        """One lexeme, which may use `&` and `~` and cannot hold a control token."""
        if ("terminal", body) not in self._names:
            name = self._names["terminal", body] = self.new_name().upper()
            self.define(name, body)
        return self._names["terminal", body]

    def literal(self, text: str) -> str:
        """A literal of the reply syntax."""
        return " ".join(translate(text, self._atom, OPTIONAL_SPACE))

    def tokens(self, tokens: Iterable[int]) -> str:
        return f"<[{','.join(map(str, sorted(tokens)))}]>"

    def _atom(self, atom: str) -> str:
        if is_symbol(atom):
            return self.tokens([self.tokenizer.token_of_symbol[atom]])
        return f"/{atom}/"


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"
