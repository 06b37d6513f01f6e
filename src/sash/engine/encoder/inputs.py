"""From texts to an encoder's tokens. It needs no weights, so any process may do it."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from sash.engine.inputs import Prompt, required, token_ids
from sash.engine.request import new_request_id
from sash.errors import PromptTooLong, SashError, prefixed_errors, shown, whole_number
from sash.model.encoder.spec import Encoded, HeadSpec, TextRules
from sash.text.framing import Frame, shares
from sash.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class EncoderRequest:
    texts: Sequence[Encoded]
    dimensions: int | None = None
    id: str = field(default_factory=new_request_id)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(text.tokens) for text in self.texts)


class EncoderInputs:
    """Any thread may call it. `size` is that of a vector, and `positions` the most tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        head: HeadSpec,
        rules: TextRules,
        vocabulary: int,
        positions: int,
        size: int,
    ) -> None:
        self.tokenizer, self.rules, self.size, self._head = tokenizer, rules, size, head
        self._vocabulary, self._positions = vocabulary, positions
        self.max_tokens = min(rules.limit or positions, positions)
        self._single, self._pair = (
            Frame.of(tokenizer, pair) if tokenizer else Frame([], [], [], False)
            for pair in (False, head.reranks)
        )
        if self._pair.length >= self.max_tokens:
            raise SashError(f"the limit of {self.max_tokens} tokens leaves no room for a text")

    def for_server(self) -> "EncoderInputs":
        return self

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        return required(self.tokenizer, purpose)

    def dimensions(self, value: object) -> int | None:
        return None if value is None else whole_number("dimensions", value, 1, self.size)

    def to_embed(
        self, texts: Iterable[tuple[str, Prompt]], prompt_name: str | None, truncate: bool
    ) -> Iterator[Encoded]:
        """Each text comes after the name that an error gives it."""
        if self._head.reranks:
            raise SashError("this model is a reranker: it scores documents, and has no vectors")
        prompt, skipped = self._prompt(prompt_name), 0
        if prompt and not self._head.pools_prompt:
            skipped = len(self._single.start) + len(self._plain(prompt, False))
        for name, text in texts:
            with prefixed_errors(f"{name}: "):
                if isinstance(text, str):
                    tokens = self._framed(prompt + text, self.max_tokens, truncate)
                    yield Encoded(tokens, pooled_from=min(skipped, len(tokens) - 1))
                elif prompt_name is not None and prompt:
                    raise SashError("token ids are taken as they are, and so take no prompt_name")
                else:
                    yield Encoded(self._framed(text, self.max_tokens, truncate))

    def to_rerank(
        self, query: Prompt, documents: Iterable[tuple[str, Prompt]], truncate: bool
    ) -> Iterator[Encoded]:
        if not self._head.reranks:
            raise SashError("this model is no reranker: it has no classifier with a single label")
        self.require_tokenizer("joining a query and a document")
        frame, room = self._pair, self.max_tokens - self._pair.length
        with prefixed_errors("the query: "):
            prompted = self._prompt(None) + query if isinstance(query, str) else query
            first = self._plain(prompted, truncate)
        for name, document in documents:
            with prefixed_errors(f"{name}: "):
                second = self._plain(document, truncate)
                length = len(first) + len(second) + frame.length
                if length > self.max_tokens and not truncate:
                    raise _too_long("with the query it", length, self.max_tokens)
            m, n = shares(len(first), len(second), room)
            tokens = array("i", [*frame.start, *first[:m], *frame.between, *second[:n], *frame.end])
            yield Encoded(tokens, (n + len(frame.end)) * frame.types_second)

    def whole(self, text: Prompt) -> Sequence[int]:
        """With no prompt, and up to the model's positions, which may be more than its limit."""
        return self._framed(text, self._positions, None)

    def _prompt(self, name: str | None) -> str:
        prompts = self.rules.prompts
        if name is not None and (not isinstance(name, str) or name not in prompts):
            known = f"it has {', '.join(prompts)}" if prompts else "a GGUF file records none"
            raise SashError(f"this model has no prompt named {shown(name)}; {known}")
        return self.rules.default_prompt if name is None else prompts[name]

    def _framed(self, text: Prompt, limit: int, truncate: bool | None) -> Sequence[int]:
        """Token ids get no frame. `truncate` is None where the caller has no such choice."""
        frame = self._single
        tokens: Sequence[int]
        if isinstance(text, str):
            tokens = array("i", [*frame.start, *self._plain(text, truncate, limit), *frame.end])
        else:
            tokens = token_ids(text, self._vocabulary, "text")
        if not tokens:
            raise SashError("the text has no tokens")
        if len(tokens) <= limit:
            return tokens
        if not truncate:
            raise _too_long("it", len(tokens), limit, truncate is not None)
        end = frame.end if list(tokens[len(tokens) - len(frame.end) :]) == frame.end else []
        return array("i", [*tokens[: limit - len(end)], *end])

    def _plain(self, text: Prompt, truncate: bool | None, limit: int = 0) -> Sequence[int]:
        """Without a frame. Of a text far past the limit, no more is read than needed."""
        if not isinstance(text, str):
            return self._single.inside(token_ids(text, self._vocabulary, "text"))
        tokenizer, limit = self.require_tokenizer("a text"), limit or self.max_tokens
        try:
            if truncate:
                return tokenizer.encode_at_least(text, limit)
            return tokenizer.encode(text, limit, with_start=False)
        except PromptTooLong as error:
            raise _too_long("it", error.length, limit, truncate is not None, "about ") from None


def _too_long(
    what: str, length: int, limit: int, may_truncate: bool = True, about: str = ""
) -> PromptTooLong:
    advice = "; split it, or cut it with truncate" if may_truncate else ""
    message = f"{what} has {about}{length:,} tokens, and the model takes {limit:,}{advice}"
    return PromptTooLong(message, length, limit)
