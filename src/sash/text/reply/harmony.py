"""Replies in Harmony, the format of gpt-oss.

A reply is one or more messages, each `HEADER <|message|> BODY`, with `<|end|><|start|>assistant`
between them. A header has `<|channel|>` and its name, and perhaps a recipient (`to=`) before or
after that, and a content type. `analysis` is reasoning; `final` is content, and so is `commentary`
without a recipient, which is a preamble to calls.
"""

import re

from sash.text.reply.parser import ReplyParser
from sash.text.reply.scanner import Parsing
from sash.text.reply.syntax import escape

CHANNEL, MESSAGE, CONSTRAIN = "<|channel|>", "<|message|>", "<|constrain|>"
START, END = "<|start|>", "<|end|>"


class HarmonyParser(ReplyParser):
    def _reply(self) -> Parsing[None]:
        scanner = self._scanner
        channel, message, start, end = (
            escape(self._tokenizer.with_symbols(token)) for token in (CHANNEL, MESSAGE, START, END)
        )
        header_start = rf"\s*(?:{start}|{channel}|{message}|to=)"
        while scanner.text or not scanner.ended:
            header = ""
            if (found := (yield from scanner.peek(header_start))) and not found.partial:
                parts: list[str] = []
                has_body = yield from scanner.until(f"{message}|(?={end})", parts.append)
                header = self._tokenizer.expand_symbols("".join(parts))
                if not (has_body and has_body[0]):
                    scanner.text = _stray_body(header) + scanner.text

            self._writer.marker()
            recipient = re.search(r"\bto=functions\.([^\s<]+)", header)
            if recipient and recipient[1] in self._tools:
                if not (yield from self._call(recipient[1])):
                    self._writer.marker()
                yield from scanner.skip_space()
            channels = re.findall(rf"{re.escape(CHANNEL)}\s*(\w+)", header)
            # A model that skips <|end|> goes straight on to the next header.
            body_end = f"{end}|(?={start}|{channel})"
            if channels[-1:] == ["analysis"]:
                yield from self._reasoning_until(body_end)
            else:
                yield from scanner.until(body_end, self._write_content)


def _stray_body(header: str) -> str:
    """Text that the model wrote into a header, having left out <|message|>."""
    fields = r"<\|start\|>\s*\w*|<\|channel\|>\s*\w*|to(?:=\S*|\Z)|<\|constrain\|>\s*\w*"
    return re.sub(rf"\A(?:\s*(?:{fields}))*\s*", "", header)
