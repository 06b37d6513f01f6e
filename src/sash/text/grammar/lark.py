"""Collects the definitions of a grammar, in llguidance's dialect of Lark."""

from collections.abc import Collection, Iterable

from sash.text.reply.syntax import WHITESPACE, is_symbol, translate
from sash.text.tokenizer import Tokenizer

ANY = "/(?s:.*)/"
# Rules and not expressions, since llguidance has room for only 65,000 of those.
OPTIONAL_SPACE, COMMA = "space", "comma"
ANY_SPACE = f"/{WHITESPACE}*/"  # for a lexeme, where the text is free in any case

_PRELUDE = [
    # Where the grammar leaves one way to go on, llguidance would choose the tokens too.
    '%llguidance {"no_forcing": true}',
    # Bounded, or a model that has lost its way could write white space for ever.
    r"SPACE: /[ \t]{0,4}(\r?\n){1,2}[ \t]{0,80}|[ \t]{1,4}/",
    "space: SPACE?",
    'comma: space "," space',
]


class Lark:
    """Equal definitions get one name."""

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        self.tokenizer, self._ends = tokenizer, ends
        self._lines = list(_PRELUDE)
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

    def literal(self, text: str, space: str = OPTIONAL_SPACE) -> str:
        """A literal of the reply syntax."""
        return " ".join(translate(text, self._atom, space))

    def text_piece(self, markers: Iterable[str]) -> str:
        """Any text, or a stray token."""
        return self.rule(" | ".join(filter(None, ["/(?s:.+)/", self.stray_tokens(markers)])))

    def stray_tokens(self, markers: Iterable[str]) -> str:
        """Any control token that neither ends the reply nor starts one of `markers`."""
        banned = {*self._ends, *(self.tokenizer.token_of_symbol.get(own[:1]) for own in markers)}
        strays = [str(token) for token in self.tokenizer.control if token not in banned]
        return f"<[{','.join(strays)}]>" if strays else ""

    def _atom(self, atom: str) -> str:
        if is_symbol(atom):
            return f"<[{self.tokenizer.token_of_symbol[atom]}]>"
        return f"/{atom}/"


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"
