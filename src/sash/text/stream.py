"""One reply on its way from tokens to text: detokenizer, parser and stop strings, in that order."""

from collections.abc import Sequence
from functools import cached_property

from sash.text.detokenizer import Detokenizer
from sash.text.output_format import OutputFormat
from sash.text.reply.output import Delta, TextDelta
from sash.text.stops import StopScanner
from sash.text.tokenizer import Tokenizer


class ReplyStream:
    """`context` is the prompt, if the reply continues its text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        output_format: OutputFormat,
        stops: Sequence[str],
        context: Sequence[int],
        spells_special: bool = False,
    ) -> None:
        self._tokenizer, self._spells_special = tokenizer, spells_special
        self._shown = tokenizer.expand_symbols if spells_special else tokenizer.visible_text
        self._detokenizer = Detokenizer(tokenizer, context, spells_special)
        self._parser = output_format.parser(tokenizer)
        self._scanner = StopScanner(stops, tokenizer, self._shown)
        self._format = output_format
        self.content_length = 0  # with what the stop strings hold back
        self.reasoning_tokens = 0

    def add(self, token: int, is_end: bool, at_limit: bool, may_stop: bool = True) -> list[Delta]:
        """An end token adds no text, though a stop string may end with its spelling."""
        last, scanner, deltas = is_end or at_limit, self._scanner, list[Delta]()

        def release(text: str, all_held: bool) -> None:
            if not scanner.found and (text := scanner.add(text, all_held, may_stop)):
                deltas.append(TextDelta("content", text))

        text = "" if is_end else self._detokenizer.add(token)
        was_reasoning = self._parser.is_amid_reasoning
        parsed = self._parser.add(text + (self._detokenizer.flush() if last else ""), last)
        # A token of the reasoning may have no text, or text that is held back.
        is_inside = was_reasoning and self._parser.is_amid_reasoning
        self.reasoning_tokens += is_inside or any(delta[0] == "reasoning" for delta in parsed)
        for delta in parsed:
            if isinstance(delta, TextDelta) and delta.channel == "content":
                self.content_length += len(self._shown(delta.text))
                release(delta.text, all_held=False)
            elif not scanner.found:
                release("", all_held=True)  # it was written first
                deltas.append(delta)
        if last:
            spelt = is_end and token in self._tokenizer.special and not self._spells_special
            release(self._tokenizer.symbols.get(token, "") if spelt else "", all_held=True)
        return deltas

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the reply."""
        return self._scanner.found

    @property
    def made_calls(self) -> bool:
        return self._parser.made_calls

    @cached_property
    def reasoning_end(self) -> tuple[list[int], set[int]]:
        return self._format.reasoning_end(self._tokenizer)

    @property
    def can_end_reasoning(self) -> bool:
        """Whether it is in its reasoning, and not inside a character or what may be a marker."""
        return self._parser.is_amid_reasoning and not self._detokenizer.is_amid_character
