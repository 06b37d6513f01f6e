"""A streaming parser that splits a reply into reasoning, content and tool calls."""

from collections.abc import Callable, Mapping
from functools import partial

from sash.text.reply.arguments import ArgumentReader, ArgumentTypes
from sash.text.reply.output import Delta, ReplyWriter
from sash.text.reply.scanner import Match, Parsing, Scanner
from sash.text.reply.syntax import (
    JSON,
    NAME,
    NAME_CHARACTERS,
    SYMBOL,
    WHITESPACE,
    CallSyntax,
    ReplySyntax,
    escape,
    is_symbol,
    pattern,
)
from sash.text.tokenizer import Tokenizer

_LEADING = f"{WHITESPACE}*"
_LINE_BREAKS = r"\n{0,4}"  # before a marker, they are part of it


class ReplyParser:
    """Parses text in which control tokens are symbols (see `tokenizer.py`).

    Content keeps the symbols, for stop-string matching; reasoning and arguments do not.

    Only calls of `tools` are recognised. Any other call stays text, as does one that is malformed
    before its arguments. One that is malformed later is reported as an unfinished call.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: ReplySyntax,
        tools: Mapping[str, ArgumentTypes],
        in_reasoning: bool,
        calls_follow_text: bool,
    ) -> None:
        self._tokenizer, self._syntax, self._tools = tokenizer, syntax, tools
        self._in_reasoning, self._calls_follow_text = in_reasoning, calls_follow_text
        self._calls = syntax.calls if tools else None
        self._scanner, self._writer = Scanner(), ReplyWriter()
        self._late_closers: list[str] = []  # a model may yet close the reasoning that a call ended
        self._parsing = self._reply()

    def add(self, text: str, last: bool) -> list[Delta]:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._parsing, None)
        return self._writer.take()

    @property
    def made_calls(self) -> bool:
        """Whether the reply has tool calls, and all of them are complete."""
        return 0 < self._writer.calls == self._writer.finished_calls

    @property
    def is_amid_reasoning(self) -> bool:
        """Whether it is in the reasoning, with no text pending that may begin a marker."""
        return self._in_reasoning and not self._scanner.text.strip("\n")

    def _reply(self) -> Parsing[None]:
        scanner, calls, head = self._scanner, self._calls, None
        reasoning, content = self._syntax.reasoning, self._syntax.content
        if reasoning and (
            self._in_reasoning or (yield from scanner.accept(_LEADING + pattern(reasoning.opener)))
        ):
            head = yield from self._reasoning()
        elif reasoning and (yield from scanner.accept(_LEADING + pattern(reasoning.closer))):
            self._writer.marker()  # the model has declined to reason
        # Llama may put <|python_tag|> before its bare JSON, though its template never does.
        lead = _LEADING if calls and calls.after_text else f"{_LEADING}(?:{SYMBOL}{_LEADING})?"
        if calls and (head := head or (yield from scanner.accept(lead + self._head(calls.before)))):
            yield from self._call_list(calls, head)
        elif content:
            yield from scanner.accept(_LEADING + pattern(content.opener))

        markers = []
        if calls and calls.after_text and self._calls_follow_text:
            markers.append(self._head(calls.after_text))
        # A tag that is not a special token counts only at the start, since content may mention it.
        if reasoning and self._tokenizer.is_special(reasoning.opener[0]):
            markers.append(f"(?P<reasoning>{pattern(reasoning.opener)})")
        markers += filter(is_symbol, map(str.strip, content or ()))
        while found := (yield from scanner.until(self._any_of(markers), self._write_content)):
            self._writer.marker()
            if found.groupdict().get("reasoning"):
                found = yield from self._reasoning()
            if calls and found and found.groupdict().get("name"):
                yield from self._call_list(calls, found)

    def _reasoning(self) -> Parsing[Match | None]:
        """It ends at its closing tag or at a call, whose head is then given."""
        assert self._syntax.reasoning
        self._writer.marker()
        ends = [pattern(self._syntax.reasoning.closer)]
        if self._calls and self._calls.after_text:
            ends.append(self._head(self._calls.after_text))
        found = yield from self._reasoning_until(f"{_LINE_BREAKS}(?:{'|'.join(ends)})")
        if not (found and found.groupdict().get("name")):
            return None
        self._late_closers = ends[:1]
        return found

    def _any_of(self, markers: list[str]) -> str:
        markers = markers + self._late_closers
        return f"{_LINE_BREAKS}(?:{'|'.join(markers)})" if markers else "(?!)"

    def _reasoning_until(self, end: str) -> Parsing[Match | None]:
        self._in_reasoning = True
        found = yield from self._scanner.until(end, self._write_reasoning)
        self._in_reasoning = False
        return found

    def _head(self, lead: str) -> str:
        """A regex for the part of a call before its arguments."""
        assert self._calls
        # Look past the end of the name, since one tool's name may be a prefix of another's.
        names = f"(?P<name>{'|'.join(map(escape, self._tools))})(?=[^{NAME_CHARACTERS}])"
        return pattern(lead + NAME + self._calls.middle).replace(escape(NAME), names)

    def _call_list(self, calls: CallSyntax, head: Match | None) -> Parsing[None]:
        scanner, after = self._scanner, r"\s*" + pattern(calls.after) if calls.after else ""
        next_head = "(?!)" if calls.between is None else r"\s*" + self._head(calls.between)
        while head:
            if not (yield from self._call(head["name"], f"{after}|{next_head}")):
                return
            head = yield from scanner.accept(next_head)
        if found := (yield from scanner.peek(after)):  # a truncated closer is not content either
            scanner.text = scanner.text[found.end() :]
        yield from scanner.skip_space()
        self._writer.marker()

    def _call(self, name: str, follower: str = "") -> Parsing[bool]:
        notation = self._calls.notation if self._calls else JSON
        self._writer.start_call(name)
        reader = ArgumentReader(
            self._scanner, self._tokenizer, notation, self._writer.write_arguments
        )
        if complete := (yield from reader.read(self._tools[name], follower)):
            self._writer.finish_call()
        return complete

    @property
    def _write_content(self) -> Callable[[str], None]:
        return partial(self._writer.write, "content")

    def _write_reasoning(self, text: str) -> None:
        self._writer.write("reasoning", self._tokenizer.visible_text(text))
