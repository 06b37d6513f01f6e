"""How a model lays out its replies. The parser and the grammar are both made from this.

Each string here is a "literal": a piece of the template's output, with control tokens as symbols
(see `tokenizer.py`). Matching is loose. Any whitespace is allowed where the literal has some,
around JSON punctuation and after a symbol. A call id in it may have any value, or be absent.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sash.text.tokenizer import SYMBOL_RANGE

ID, NAME = "\x00", "\x01"  # placeholders in a literal
MAYBE = "\x02"  # on both sides of a part of a literal that may be left out
NAME_CHARACTERS = "A-Za-z0-9_.-"  # allowed in a tool's name
SYMBOL = f"[{SYMBOL_RANGE}]"
WHITESPACE = r"[ \t\r\n]"
# Llama often starts a call with this, though its template never does.
TYPE_FIELD = '"type": "function",'

_OPTIONAL = re.compile(
    rf'(,\s*"\w+":\s*"{ID}"|"\w+":\s*"{ID}",|{SYMBOL}{ID}|{TYPE_FIELD}|;|{MAYBE}.*?{MAYBE})'
)
_ATOM = re.compile(rf"{SYMBOL}|\s+|[][{{}},:]|[^][{{}},:\s{SYMBOL_RANGE}]+")
_PUNCTUATION = frozenset("[]{},:")


class Tags(NamedTuple):
    opener: str
    closer: str


@dataclass(frozen=True)
class KeyValueSyntax:
    """Non-JSON arguments: a list of `key_opener KEY key_closer VALUE value_closer`."""

    key_opener: str
    key_closer: str
    value_closer: str
    separator: str
    cdata: bool = False  # whether a string may be wrapped in XML's CDATA

    @property
    def not_in_key(self) -> str:
        return '\n<>"' if self.key_opener else '\n=(),"'


@dataclass(frozen=True)
class Notation:
    """How values are written. The defaults are JSON.

    Only JSON's own quote has escapes. With no quote, a string runs up to its `value_closer`.
    """

    quote: str = '"'
    bare_keys: bool = False
    entries: KeyValueSyntax | None = None  # for the top level; nested values are then JSON


JSON = Notation()


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `before NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* after`."""

    before: str
    middle: str
    between: str | None
    after: str
    after_text: str | None  # replaces `before` after content; None if calls must come first
    notation: Notation = JSON
    ends_reply: bool = False  # no text may follow, since the model would make up the results

    @property
    def is_bare(self) -> bool:
        """Whether a reply may start a call with no marker."""
        return not self.after_text or self.before.startswith("{")


@dataclass(frozen=True)
class ReplySyntax:
    reasoning: Tags | None = None
    content: Tags | None = None  # some models wrap their content in tags too
    calls: CallSyntax | None = None
    harmony: bool = False  # gpt-oss's format, which has its own grammar in place of the above
    end_tokens: frozenset[int] = frozenset()


def is_symbol(text: str) -> bool:
    return bool(re.fullmatch(SYMBOL, text))


def escape(text: str) -> str:
    """Escapes `text` into a regular expression that Python and llguidance read alike."""
    return re.sub(r"[\x00-/:-@\[-^`{-\x7f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def translate(literal: str, atom: Callable[[str], str], space: str) -> list[str]:
    """Translates a literal into the parts of a regex or a Lark rule, with no `space` at either end.

    `atom` formats one part. It is given a symbol, or a regex for a run of text without whitespace.
    """
    parts: list[str] = []

    def add_space() -> None:
        if parts and parts[-1] != space:
            parts.append(space)

    for index, stretch in enumerate(_OPTIONAL.split(literal)):
        optional = index % 2 == 1
        if optional:
            parts.append("(")
        for text in _ATOM.findall(stretch.strip(MAYBE)):
            if text.isspace() or text in _PUNCTUATION:
                add_space()
            if not text.isspace():
                parts.append(atom(escape(text).replace(escape(ID), "[A-Za-z0-9_-]{1,64}")))
            if text in _PUNCTUATION or is_symbol(text):
                add_space()
        if optional:
            parts.append(")?")
    if parts[-1:] == [space]:
        parts.pop()
    if re.search(rf"[\w{NAME}]\s+\Z", literal):  # trailing whitespace is required to end a word
        parts.append(atom(r"[ \n]"))
    return parts


def pattern(literal: str) -> str:
    """Translates a literal into a Python regular expression."""
    return "".join(translate(literal, str, f"{WHITESPACE}*"))
