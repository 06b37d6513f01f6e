"""/v1/completions."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate
from typing import Any

from sash.engine.inputs import InputProcessor
from sash.engine.request import Update
from sash.errors import SashError
from sash.model.logprobs import TokenLogprob
from sash.server.body import Json, List
from sash.server.job import Echo, Job
from sash.server.protocols.choices import MAX_CHOICES, ChoicesBody, ChoicesReply, TopLogprobs
from sash.text.detokenizer import Detokenizer
from sash.text.reply.output import text_of
from sash.text.tokenizer import Tokenizer

MAX_ECHO = 8 << 20  # characters, over all choices
_OPENING_TOKENS = 64  # of the first prompt, which choose the replica


class CompletionBody(ChoicesBody):
    prompt: str | List[int] | List[str] | List[List[int]]
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    suffix: str | None = None

    def prepare(self, inputs: InputProcessor, owner: str | None) -> Job:
        options, logprobs = self._choice_options(self.logprobs), self.logprobs is not None
        if "max_tokens" not in self.model_fields_set and (
            self.max_completion_tokens,
            self.max_output_tokens,
        ) == (None, None):
            options["max_tokens"] = max(16, self.min_tokens or 0)
        if only_echo := options["max_tokens"] == 0:
            if not self.echo:
                raise SashError("max_tokens must be at least 1, unless echo is true")
            options["max_tokens"] = None
        several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        prompts: Any = self.prompt if several else [self.prompt]
        if (choices := (self.n or 1) * len(prompts)) > MAX_CHOICES:
            raise SashError(f"n times the prompts is {choices}; the limit is {MAX_CHOICES}")
        if self.suffix and self.echo:
            raise SashError("echo cannot go with a suffix")
        options["suffix"] = self.suffix or None
        requests = inputs.text(prompts, options, numbered=len(prompts) > 1)
        echoes = [Echo()] * len(prompts)
        if self.echo:
            echoes = [_echo(inputs.require_tokenizer("echo"), p, only_echo) for p in prompts]
            if (self.n or 1) * sum(len(echo.text) for echo in echoes) > MAX_ECHO:
                raise SashError(f"the choices would echo more than {MAX_ECHO:,} characters")
            max_tokens = 0 if only_echo else requests[0].max_tokens
            requests = [replace(r, scores_prompt=logprobs, max_tokens=max_tokens) for r in requests]
        job = self._job(requests, owner, list(requests[0].prompt[:_OPENING_TOKENS]))
        return self._with_choices(replace(job, echoes=echoes), options, logprobs)


def _echo(tokenizer: Tokenizer, prompt: str | list[int], only_echo: bool) -> Echo:
    if isinstance(prompt, str):
        return Echo(prompt, tokenizer.offsets(prompt))
    detokenizer = Detokenizer(tokenizer, spells_special=True)
    pieces = [tokenizer.expand_symbols(detokenizer.add(token)) for token in prompt]
    # A reply begins with the whole of a character that the prompt ends inside.
    text = "".join(pieces) + (detokenizer.flush() if only_echo else "")
    return Echo(text, [0, *accumulate(map(len, pieces[:-1]))])


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._echoed: set[int] = set()  # choices
        self._scored = Counter[int]()  # by choice, the prompt tokens that have been listed

    def _content(self, index: int, update: Update) -> Json:
        echo = "" if index in self._echoed else self._job.echoes[index // self._job.n].text
        self._echoed.add(index)
        return {"text": echo + text_of(update.deltas, "content")}

    def _logprobs(self, index: int, update: Update) -> dict[str, list[Any]]:
        request, echo = self._job.requests[index], self._job.echoes[index // self._job.n]
        listed = self._scored[index]
        # The prompt's first token has no log-probability.
        first = list(request.prompt[:1]) if request.scores_prompt and not listed else []
        self._scored[index] += len(first) + len(update.prompt_logprobs)
        scored, nulls = [*update.prompt_logprobs, *update.tokens], [None] * len(first)
        return {
            "tokens": [*map(self._token_name, first + [entry.token for entry in scored])],
            "token_logprobs": [*nulls, *(entry.logprob for entry in scored)],
            "top_logprobs": [*nulls, *map(self._top, scored)],
            "text_offset": [
                *echo.offsets[listed : self._scored[index]],
                *(len(echo.text) + offset for offset in update.text_offsets),
            ],
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        """With the token itself. Of two that are spelt alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            top.setdefault(self._token_name(token), logprob)
        return top
