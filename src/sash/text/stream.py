"""One reply on its way from tokens to text: detokenizer, parser and stop strings, in that order."""

from collections.abc import Sequence

from sash.text.detokenizer import Detokenizer
from sash.text.output_format import OutputFormat
from sash.text.reply.output import ReplyDelta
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
    ) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, context)
        self._parser = output_format.parser(tokenizer)
        self._scanner = StopScanner(stops, tokenizer)
        self.content_length = 0  # with what the stop strings hold back

    def add(self, token: int, is_end: bool, at_limit: bool, may_stop: bool = True) -> ReplyDelta:
        """An end token adds no text, though a stop string may end with its spelling."""
        last = is_end or at_limit
        text = "" if is_end else self._detokenizer.add(token)
        delta = self._parser.add(text + (self._detokenizer.flush() if last else ""), last)
        self.content_length += len(self._tokenizer.visible_text(delta.content))
        if is_end and token in self._tokenizer.special:
            delta.content += self._tokenizer.symbols.get(token, "")
        delta.content = self._scanner.add(delta.content, last, may_stop)
        return delta

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the reply."""
        return self._scanner.found

    @property
    def made_calls(self) -> bool:
        return self._parser.made_calls
