"""How a model writes tool calls, learnt from its chat template: their grammar, and their parsing.

The template is given two calls with telltale names and arguments, and what it puts around them is
the syntax. So there is no parser for each family.
"""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sash.engine.channels import Dialect, Marker
from sash.engine.tokenizer import Tokenizer
from sash.errors import SashError

_NAME, _ID, _ARGUMENTS, _CONTENT = "sash_name", "sashid123", {"sash_key": 1}, "Sash content"
_CALL = re.escape(_NAME) + r'(.*?)\{\s*"sash_key":\s*1\s*\}'
_ID_PATTERN = "[A-Za-z0-9]{9}"  # Mistral's templates take no other
NAME_PATTERN = r"[A-Za-z0-9_.-]+"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless the token limit cut it short


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `marker before NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* after`."""

    marker: Marker
    before: str
    middle: str
    between: str | None  # None if a reply has at most one call
    after: str
    plain: bool = False  # whether the marker has no added token

    def grammar(self, tokenizer: Tokenizer, schemas: Mapping[str, str], several: bool) -> str:
        """In Lark, for all that follows the marker."""

        def literal(text: str) -> str:
            pieces = (_lark_text(tokenizer, piece) for piece in text.split(_ID))
            return f" /{_ID_PATTERN}/ ".join(pieces)

        more = f"({literal(self.between)} call)*" if several and self.between else ""
        calls = (f"{literal(name + self.middle)} %json {s}" for name, s in schemas.items())
        return (
            f"start: {literal(self.before)} call {more} {literal(self.after)}\n"
            f"call: {' | '.join(calls)}\n"
        )

    def parse(self, text: str) -> list[ToolCall]:
        """Of text that follows the grammar, or is the start of such a text."""
        calls, at = [], 0
        lead: str | None = self.before
        while lead is not None:
            head = re.compile(f"{_pattern(lead)}({NAME_PATTERN}){_pattern(self.middle)}")
            if not (found := head.match(text, at)):
                break
            try:
                at = json.JSONDecoder(parse_int=str).raw_decode(text, found.end())[1]
            except (ValueError, RecursionError):
                at = len(text)
            calls.append(ToolCall(secrets.token_hex(5)[:9], found[1], text[found.end() : at]))
            lead = self.between
        return calls


def learn_syntax(tokenizer: Tokenizer, dialect: Dialect, ends: frozenset[int]) -> CallSyntax:
    tools = [
        {
            "type": "function",
            "function": {
                "name": _NAME,
                "description": "A tool.",
                "parameters": {"type": "object", "properties": {"sash_key": {"type": "integer"}}},
            },
        }
    ]
    question = {"role": "user", "content": "A question."}
    if _NAME not in (prompt := tokenizer.render([question], tools=tools)):
        raise SashError("this model's chat template has no tools")
    if dialect.content:
        # Harmony's templates write past calls in another order than the model writes new ones.
        marker = tuple(tokenizer.encode_piece("<|channel|>commentary to"))
        return CallSyntax(marker, "=functions.", " <|constrain|>json<|message|>", None, "")

    def written(**reply: Any) -> str:
        messages = [question, {"role": "assistant", "content": "", **reply}]
        text = tokenizer.render(messages, tools=tools, add_generation_prompt=False)
        return text[text.rindex("A question.") :]

    call = {"type": "function", "id": _ID, "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    # What comes before a plain answer comes before a call too, and is no part of it.
    lead = written(content=_CONTENT).partition(_CONTENT)[0].rstrip() or prompt
    one = re.fullmatch(f"{re.escape(lead)}\\s*(.+?){_CALL}(.*)", written(tool_calls=[call]), re.S)
    if not one:
        raise SashError("this model's chat template does not write tool calls as a name and JSON")
    try:
        two = re.search(f"{_CALL}(.+?){_CALL}", written(tool_calls=[call, call]), re.S)
    except SashError:
        two = None
    opening, middle, after = one.groups()
    for end in ends & tokenizer.added.keys():
        after = after.partition(tokenizer.added[end])[0]

    # The marker ends with the last added token; or, with none, before one that a name could change.
    tokens = tokenizer.encode_piece(opening)
    added = [index + 1 for index, token in enumerate(tokens) if token in tokenizer.added]
    marker = tuple(tokens[: max(added, default=max(1, len(tokens) - 1))])
    before = opening[len(tokenizer.spell(marker)) :]
    return CallSyntax(marker, before, middle, two[2] if two else None, after.rstrip(), not added)


def _lark_text(tokenizer: Tokenizer, text: str) -> str:
    """Added tokens by number, since no text in a grammar matches a special one."""
    pieces = tokenizer.split_at_added(text)
    return " ".join(f"<[{p}]>" if isinstance(p, int) else json.dumps(p) for p in pieces)


def _pattern(text: str) -> str:
    return _ID_PATTERN.join(map(re.escape, text.split(_ID)))
