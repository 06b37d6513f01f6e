"""Learns a model's reply syntax from how its template writes past replies.

The template renders turns that hold sentinel strings, and the text around those is the syntax. So
no family needs a dedicated parser, except Harmony, whose templates show little of its grammar.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sash.text.prompt.messages import Call, Turn
from sash.text.prompt.probe import (
    KEY,
    TOOL_NAME,
    Probe,
    call_id,
    common_prefix,
    conversation,
    sentinel,
)
from sash.text.reply.syntax import (
    ID,
    SYMBOL,
    TYPE_FIELD,
    CallSyntax,
    KeyValueSyntax,
    Notation,
    ReplySyntax,
    Tags,
    is_symbol,
)
from sash.text.tokenizer import Tokenizer

_TAG = rf"{SYMBOL}|<[^<>\s]+>|\[[^][\s]+\]"
_NAMED_REASONING_TAG = r"<(?:/?)(think|thinking|thought|reasoning)>|\[/?(THINK)\]"
_QUESTION, _ANSWER, _REASONING = (
    sentinel("content", 0),
    sentinel("content", 1),
    sentinel("reasoning", 1),
)
_OTHER_KEY, _NUMBER, _TEXT = "sash_other_key", 7357, "Sash text"


def learn_syntax(probe: Probe, tokenizer: Tokenizer) -> ReplySyntax:
    return _Learner(probe, tokenizer).syntax()


class _Learner:
    def __init__(self, probe: Probe, tokenizer: Tokenizer) -> None:
        self._probe, self._tokenizer = probe, tokenizer
        self._prompt = self._after_question("user", add_generation_prompt=True)
        self._reasoning: Tags | None = None
        self._ends: set[str] = set()

    def syntax(self) -> ReplySyntax:
        symbols = self._tokenizer.with_symbols
        lead, _, last_tail = self._after_question("user answer").partition(_ANSWER)
        if is_symbol(symbols("<|channel|>")) and symbols("<|channel|>final") in lead:
            self._ends = {symbols("<|return|>"), symbols("<|call|>")}
            return ReplySyntax(harmony=True, end_tokens=self._end_tokens())

        self._reasoning = self._reasoning_tags()
        opener, closer = self._without_header(lead), ""
        if is_symbol(opener.strip()) and (
            found := re.match(rf"\s*({SYMBOL})\s*{SYMBOL}", last_tail)
        ):
            closer = found[1]
        # The last turn may end with a different token than earlier turns do.
        middle_tail = self._after_question("user answer user").partition(_ANSWER)[2]
        for tail in (last_tail, middle_tail):
            if found := re.match(rf"\s*{closer}\s*({SYMBOL})", tail):
                self._ends.add(found[1])
        calls = self._call_syntax() if self._probe.tools else None
        content = Tags(opener, closer) if opener else None
        return ReplySyntax(self._reasoning, content, calls, end_tokens=self._end_tokens())

    def _end_tokens(self) -> frozenset[int]:
        tokens = self._tokenizer.token_of_symbol
        return frozenset(tokens[symbol] for symbol in self._ends if symbol in tokens)

    def _after_question(self, turns: str | list[Turn], add_generation_prompt: bool = False) -> str:
        text = self._probe.text(turns, add_generation_prompt=add_generation_prompt)
        return self._tokenizer.with_symbols(text.partition(_QUESTION)[2])

    def _without_header(self, text: str) -> str:
        """Strips the generation prompt and reasoning tags, leaving what the model generates."""
        prompt = self._prompt
        if self._reasoning:
            tags = re.compile(rf"(?:{'|'.join(map(re.escape, self._reasoning))})\s*")
            prompt, text = tags.sub("", prompt), tags.sub("", text)
        return text[len(common_prefix(prompt, text)) :].lstrip()

    def _reasoning_tags(self) -> Tags | None:
        for shape in ("user reasoning+answer", "user reasoning+call tool"):
            before, shown, after = self._after_question(shape).partition(_REASONING)
            opener = re.search(rf"((?:{_TAG})\w*)\s*\Z", before)
            if shown and opener and (closer := re.match(rf"\s*({_TAG})", after)):
                return Tags(opener[1], closer[1])
        # Other templates only open the reasoning, or only cut it out of past turns.
        if found := re.search(_NAMED_REASONING_TAG, self._probe.template.source):
            opener_text = found[0].replace("/", "")
            tags = opener_text, f"{opener_text[0]}/{opener_text[1:]}"
            return Tags(*map(self._tokenizer.with_symbols, tags))
        return None

    def _calls(self, *arguments: Mapping[str, Any], content: str = "") -> str:
        """The rendering of a turn with a call for each of `arguments`."""
        calls = tuple(Call(call_id(n), TOOL_NAME, values) for n, values in enumerate(arguments))
        text = self._after_question(
            [*conversation("user"), Turn("assistant", content, calls=calls)]
        )
        # Some templates number the calls themselves.
        return re.sub(r'sashid[0-9]{3}|(?<=id": ")[0-9]+(?=")', ID, self._without_header(text))

    def _call_syntax(self) -> CallSyntax | None:
        one = {KEY: _NUMBER}
        before, named, rest = self._calls(one).partition(TOOL_NAME)
        if not named or TOOL_NAME in rest or not (learnt := self._notation(rest)):
            return None
        notation, middle, after = learnt
        arguments = rest[len(middle) : len(rest) - len(after)]
        between = None
        if len(parts := self._calls(one, one).split(TOOL_NAME + middle + arguments)) == 3:
            between, after = parts[1:]
        after = self._before_turn_end(after, opened_with=before)

        after_text: str | None = before
        if found := re.search(SYMBOL, before):
            before = after_text = before[found.start() :]
        elif not before:
            text = self._calls(one, content=_ANSWER).partition(_ANSWER)[2]
            after_text = text.partition(TOOL_NAME)[0].lstrip() if TOOL_NAME in text else None
        elif re.match(r"\[?\s*(\{|\Z)", before):
            # Calls that are bare JSON count only at the start, since content may quote some.
            before = before.replace("{", f"{{{TYPE_FIELD} ", 1)
            after_text, between = None, between or f"{after}; {before}"
        return CallSyntax(before, middle, between, after, after_text or None, notation)

    def _before_turn_end(self, tail: str, opened_with: str) -> str:
        """Cuts `tail` at the end-of-turn token.

        A turn with calls may use a special end token. It is recognized when `tail` has more control
        tokens than `opened_with`, and is added to the end tokens.
        """
        ends = [at for at, symbol in enumerate(tail) if symbol in self._ends]
        symbols = [found.start() for found in re.finditer(SYMBOL, tail)]
        if not ends and len(symbols) > len(re.findall(SYMBOL, opened_with)):
            self._ends.add(tail[symbols[-1]])
            ends = symbols[-1:]
        return tail[: min(ends, default=len(tail))].rstrip()

    def _notation(self, one: str) -> tuple[Notation, str, str] | None:
        """Infers the notation from `one`: the text after the name, in a call with one number.

        Also returns the text before the arguments and the text after them. For example:

        `", "arguments": {"KEY": 7357}}` is JSON, between `", "arguments": ` and `}`.
        `{KEY:7357}<end>` has bare keys, between nothing and `<end>`.
        `(KEY=7357)` and `><param=KEY>7357</param></call>` have entries.
        A second call, with a string, shows the quote; a third, with two keys, the separator.
        """
        if not (found := re.fullmatch(f"(.*?){KEY}(.*?){_NUMBER}(.*)", one, re.S)):
            return None
        lead, key_closer, tail = found.groups()
        quoted = re.search(f"{KEY}{re.escape(key_closer)}(.*?){_TEXT}", self._calls({KEY: _TEXT}))
        if not quoted:
            return None
        quote = quoted[1]
        opening, closing = re.search(r'\{\s*("?)\Z', lead), re.match(r"\s*\}", tail)
        if opening and closing and quote:
            notation = Notation(quote, bare_keys=not opening[1])
            return notation, lead[: opening.start()], tail[closing.end() :]

        two = self._calls({KEY: _NUMBER, _OTHER_KEY: _NUMBER})
        gap = two.partition(str(_NUMBER))[2].partition(_OTHER_KEY)[0]
        key_opener = value_closer = ""
        if not quote:
            opener = re.search(rf"(?:{SYMBOL}|<)(?:(?!{SYMBOL})[^<])*\Z", lead)
            if not (opener and (closer := re.match(rf"\s*(?:{_TAG})", tail))):
                return None
            key_opener, value_closer = opener[0], closer[0]
        separator = gap.removeprefix(value_closer).removesuffix(key_opener)
        entries = KeyValueSyntax(key_opener, key_closer, value_closer, separator)
        if "<![CDATA[" in self._tokenizer.expand_symbols(self._calls({KEY: "<&\n"})):
            entries = replace(entries, cdata=True)
        middle = lead.removesuffix(key_opener)
        return Notation(quote, entries=entries), middle, tail.removeprefix(value_closer)
