"""A job's choices as engine requests, and their progress as deltas."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from sash.engine.intake import Intake
from sash.engine.reader import Reader
from sash.engine.request import Odds
from sash.errors import SashError
from sash.server.backend import Delta, Ending, Job, Scored
from sash.text.detokenizer import Detokenizer


class Choice:
    """`echo` is the prompt's text, and `offsets` are those of its tokens if they are scored."""

    def __init__(
        self, intake: Intake, job: Job, index: int, reader: Reader, echo: str, offsets: list[int]
    ) -> None:
        self.reader = reader
        self._index, self._echo, self._offsets = index, echo, offsets
        self._tokenizer, self._logprobs = intake.tokenizer("serving"), job.logprobs
        self._lossy = intake.spec.lossy
        self._scores_the_end = bool(job.prompts)
        self._tokens_told = 0

    def news(self) -> Delta | None:
        reader, request, told = self.reader, self.reader.request, self._tokens_told
        reply = reader.read()
        delta = Delta(self._index, reply.content, reply.reasoning, calls=reply.calls)
        delta.tokens = len(reader.offsets) - told
        if not delta.tokens and not reader.done:
            return None
        self._tokens_told = len(reader.offsets)
        if not told:
            delta.text = self._echo + delta.text
            delta.scored += map(
                self._scored, request.tokens, [None, *request.scores], self._offsets
            )
        if self._logprobs:
            for index in range(told, len(reader.offsets)):
                token = request.tokens[request.prompt_length + index]
                offset = len(self._echo) + reader.offsets[index]
                # Harnesses count on one entry for each token drawn, and chat clients on the text's.
                if self._scores_the_end or token not in request.end_tokens:
                    delta.scored.append(self._scored(token, request.drawn[index], offset))
        if reader.done:
            delta.ending = Ending(
                reader.finish_reason, request.prompt_length, request.reused_tokens, self._lossy
            )
        return delta

    def _scored(self, token: int, odds: Odds | None, offset: int) -> Scored:
        spell = self._tokenizer.token_bytes
        top = [(spell(other), logprob) for other, logprob in odds.top] if odds else []
        return Scored(spell(token), odds.logprob if odds else None, top, offset)


def prepare(intake: Intake, job: Job) -> list[Choice]:
    """All the tokenising and compiling, which must hold up neither the engine nor the sockets."""
    options = job.options.copy()
    only_scores = options.get("max_tokens") == 0
    if only_scores:
        del options["max_tokens"]
    if job.prompts:
        settings, output_format = intake.for_text(options)
        prompts = list(_prompts(intake, job))
    else:
        tokens, settings, output_format = intake.for_chat(job.messages, options)
        prompts = [(tokens, "", [])]
    if only_scores:
        settings = replace(settings, max_tokens=0)

    choices: list[Choice] = []
    for tokens, echo, offsets in prompts:
        for draw in range(job.n):
            # Seeds have 64 bits, so no choice repeats that of another seed.
            seed = None if settings.seed is None else settings.seed + (draw << 64)
            reader = intake.reader(
                tokens,
                replace(settings, seed=seed),
                output_format,
                continues=bool(job.prompts),
                score=bool(offsets),
                salt=job.salt,
            )
            choices.append(Choice(intake, job, len(choices), reader, echo, offsets))
    return choices


def _prompts(intake: Intake, job: Job) -> Iterator[tuple[Sequence[int], str, list[int]]]:
    replies = job.options.get("max_tokens") != 0
    for index, prompt in enumerate(job.prompts):
        try:
            tokens = intake.tokens(prompt)
        except SashError as error:
            raise (SashError(f"prompt {index}: {error}") if job.prompts[1:] else error) from None
        echo, offsets = "", []
        if job.echo:
            tokenizer = intake.tokenizer("echo")
            if isinstance(prompt, str):
                echo, offsets = prompt, tokenizer.offsets(prompt)
            else:
                detokenizer = Detokenizer(tokenizer)
                pieces = [tokenizer.spelt(detokenizer.add(token)) for token in prompt]
                # The reply begins with the whole of a character that the prompt ends inside.
                echo = "".join(pieces) + ("" if replies else detokenizer.flush())
                offsets = [0, *accumulate(map(len, pieces[:-1]))]
        yield tokens, echo, offsets if job.logprobs else []
