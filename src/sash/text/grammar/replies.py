"""The grammar of a whole reply. It allows everything that the request does not forbid."""

import re
from collections.abc import Callable
from functools import partial

from sash.text.grammar.demands import ReplyConstraints
from sash.text.grammar.harmony import harmony_reply
from sash.text.grammar.lark import ANY, ANY_SPACE, OPTIONAL_SPACE, Lark, either
from sash.text.reply.syntax import SYMBOL, CallSyntax, ReplySyntax, Tags, is_symbol

CALLED = "called"  # the name of an llguidance capture that is set once a call has begun


class ReplyGrammar:
    """Each public method returns the body of a start rule."""

    def __init__(self, lark: Lark, syntax: ReplySyntax, demands: ReplyConstraints) -> None:
        self._lark, self._syntax, self._demands = lark, syntax, demands

    @property
    def has_preamble(self) -> bool:
        """Whether text may precede a required call.

        The grammar from `reply` then lets that text end without the call, and `Constraint` switches
        to `calls_after_preamble`.
        """
        calls, demands = self._syntax.calls, self._demands
        return bool(demands.call_required and calls and calls.after_text and not demands.content)

    @property
    def _has_free_text(self) -> bool:
        return self.has_preamble or not (self._demands.call_required or self._demands.content)

    def reply(self) -> str:
        if self._syntax.harmony:
            return harmony_reply(self._lark, self._demands)
        demands, tags, calls = self._demands, self._syntax.reasoning, self._syntax.calls
        bodies = []
        if calls and demands.arguments:
            bodies.append(self._calls(calls, calls.before, beside_text=self._has_free_text))
        if self._has_free_text:
            bodies.append(self._text_and_calls())
        elif not demands.call_required:
            bodies.append(self.json_content())
        body = self._lark.rule(" | ".join(bodies))
        if not tags:
            return body
        opener = "" if demands.in_reasoning else self._reasoning_opener(tags)
        unclosed, closed = self._reasoning_text(tags)
        replies = [f"{opener} {closed} {body}"]
        if calls and calls.after_text and demands.arguments:  # a call ends the reasoning too
            call_list = self._call_list(calls, calls.after_text, self._first_match)
            replies.append(f"{opener} {unclosed} {call_list} {self._after_calls(calls)}")
        if not demands.in_reasoning:
            replies.append(body)
        if not (demands.call_required or demands.content):
            replies.append(f"{opener} {unclosed}")
        return " | ".join(replies)

    def calls_after_preamble(self, calls: CallSyntax) -> str:
        return self._calls(calls, calls.after_text or "", beside_text=False)

    def _calls(self, calls: CallSyntax, lead: str, beside_text: bool) -> str:
        """Calls that begin with `lead`, and all that may follow them."""
        head = partial(self._first_match, before=ANY_SPACE) if beside_text else self._lark.literal
        first = f"{OPTIONAL_SPACE} {self._call_list(calls, lead, head)}"
        if not calls.after_text and (control := self._lark.free_control_tokens([])):
            first = f"{control}? {first}"  # such as Llama's <|python_tag|>
        return f"{first} {self._after_calls(calls)}"

    def _after_calls(self, calls: CallSyntax) -> str:
        if self._goes_on(calls) and calls.after_text and not self._demands.content:
            return self._text_and_calls()
        return OPTIONAL_SPACE

    def _goes_on(self, calls: CallSyntax) -> bool:
        return self._demands.several_calls and not calls.ends_reply

    def _call_list(self, calls: CallSyntax, lead: str, head: Callable[[str], str]) -> str:
        lark = self._lark

        def call(lead: str, head: Callable[[str], str]) -> str:
            alternatives = []
            for name, arguments in self._demands.arguments.items():
                opening = lark.rule(head(lead + name + calls.middle), f'capture="{CALLED}"')
                alternatives.append(f"{opening} {OPTIONAL_SPACE} {arguments}")
            return lark.rule(" | ".join(alternatives))

        body = call(lead, head)
        if self._demands.several_calls and calls.between is not None:
            body += f" ({OPTIONAL_SPACE} {call(calls.between, lark.literal)})*"
        return lark.rule(
            f"{body} {OPTIONAL_SPACE} {lark.literal(calls.after)}" if calls.after else body
        )

    def json_content(self) -> str:
        opener, closer = (self._optional(tag) for tag in self._syntax.content or ("", ""))
        value = f"{OPTIONAL_SPACE} {self._demands.content} {OPTIONAL_SPACE}"
        return f"{OPTIONAL_SPACE if opener else ''} {opener} {value} {closer}"

    def _text_and_calls(self) -> str:
        lark, tags, calls = self._lark, self._syntax.reasoning, self._syntax.calls
        markers, pieces, open_thought = [calls.after_text or ""] if calls else [], [], ""
        # A special token may open reasoning anywhere.
        if tags and lark.tokenizer.is_special(tags.opener[0]):
            markers.append(tags.opener)
            unclosed, closed = self._reasoning_text(tags)
            pieces.append(f"{lark.literal(tags.opener)} {closed}")
            open_thought = f"({lark.literal(tags.opener)} {unclosed})?"
        pieces.append(lark.text_piece(markers))
        text = lark.rule(f"{either(pieces)}*")
        if not (calls and calls.after_text and self._demands.arguments):
            return text
        call_list = f"{open_thought} {self._call_list(calls, calls.after_text, self._first_match)}"
        if self._goes_on(calls):
            return lark.rule(f"{text} ({call_list} {text})*")
        return lark.rule(f"{text} ({call_list} {OPTIONAL_SPACE})?")

    def _reasoning_opener(self, tags: Tags) -> str:
        if self._has_free_text and not is_symbol(tags.opener[0]):
            return self._first_match(tags.opener, ANY_SPACE)
        return f"{OPTIONAL_SPACE} {self._lark.literal(tags.opener)}"

    def _reasoning_text(self, tags: Tags) -> tuple[str, str]:
        """Rules for the reasoning text without its closing tag, and with it."""
        calls = self._syntax.calls if self._demands.arguments else None
        markers = [tags.closer, (calls and calls.after_text) or ""]
        text = self._lark.rule(f"{self._lark.text_piece(markers)}*")
        return text, f"{text} {self._first_match(tags.closer)}"

    def _first_match(self, literal: str, before: str = ANY) -> str:
        """A literal that ends free text.

        If it is written in ordinary tokens, the greedy text lexeme would consume it. It then
        becomes a lazy lexeme, which includes the text before it and ends at the first match.
        """
        plain = re.split(SYMBOL, literal)[0]
        if not plain:
            return self._lark.literal(literal)
        lexeme = self._lark.terminal(f"{before} {self._lark.literal(plain, ANY_SPACE)}")
        if plain == literal:
            return self._lark.rule(lexeme, "lazy")
        return f"{lexeme} {self._lark.literal(literal[len(plain) :])}"

    def _optional(self, literal: str) -> str:
        return f"({self._lark.literal(literal)})?" if literal else ""
