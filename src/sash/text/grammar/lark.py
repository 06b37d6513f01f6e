"""Collects the definitions of a grammar, in llguidance's dialect of Lark."""

from collections.abc import Collection, Iterable

from sash.text.reply.syntax import WHITESPACE, is_symbol, translate
from sash.text.tokenizer import Tokenizer

ANY = "/(?s:.*)/"
# Named rules, not inline expressions, because llguidance allows only 65,000 expressions.
OPTIONAL_SPACE, COMMA = "space", "comma"
ANY_SPACE = f"/{WHITESPACE}*/"  # unbounded, for lexemes where any text is allowed anyway

_PRELUDE = [
    # Otherwise, where only one continuation is valid, llguidance would force its tokenization.
    '%llguidance {"no_forcing": true}',
    # Bounded, or a confused model could write whitespace forever.
    r"SPACE: /[ \t]{0,4}(\r?\n){1,2}[ \t]{0,80}|[ \t]{1,4}/",
    "space: SPACE?",
    'comma: space "," space',
]


class Lark:
    """Builds a grammar. Identical definitions are deduplicated and share one name."""

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        self.tokenizer, self._ends = tokenizer, ends
        self._lines = list(_PRELUDE)
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def new_name(self) -> str:
        """Reserves a rule name to `define` later, as a recursive rule needs."""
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
        """Defines one lexeme. It may use `&` and `~`, but cannot contain a control token."""
        if ("terminal", body) not in self._names:
            name = self._names["terminal", body] = self.new_name().upper()
            self.define(name, body)
        return self._names["terminal", body]

    def literal(self, text: str, space: str = OPTIONAL_SPACE) -> str:
        """Translates a literal of the reply syntax (see `reply/syntax.py`) to Lark."""
        return " ".join(translate(text, self._atom, space))

    def text_piece(self, markers: Iterable[str]) -> str:
        """A rule for any run of text, or one of `free_control_tokens`."""
        return self.rule(" | ".join(filter(None, ["/(?s:.+)/", self.free_control_tokens(markers)])))

    def free_control_tokens(self, markers: Iterable[str]) -> str:
        """Any control token that neither ends the reply nor starts one of `markers`."""
        banned = {
            *self._ends,
            *(self.tokenizer.token_of_symbol.get(marker[:1]) for marker in markers),
        }
        allowed = [str(token) for token in self.tokenizer.control if token not in banned]
        return f"<[{','.join(allowed)}]>" if allowed else ""

    def _atom(self, atom: str) -> str:
        if is_symbol(atom):
            return f"<[{self.tokenizer.token_of_symbol[atom]}]>"
        return f"/{atom}/"


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"
