"""llama.cpp's /infill, which editors' plugins use to complete code."""

import json
from collections import Counter
from dataclasses import replace

from sash.engine.inputs import InputProcessor
from sash.engine.request import Update
from sash.server.body import GenerationBody, Items, Json, Strict, one_of
from sash.server.errors import Refusal, openai_error
from sash.server.job import Job
from sash.server.reply import Reply, data_events
from sash.text.infill import SourceFile
from sash.text.reply.output import text_of
from sash.text.tokenizer import Tokenizer


class _Extra(Strict):
    text: str
    filename: str = "tmp"


class InfillBody(GenerationBody):
    input_prefix: str
    input_suffix: str
    input_extra: Items[_Extra] | None = None
    prompt: str | None = None  # the rest of the prefix, which plugins send apart
    n_predict: int | None = None
    samplers: Items[str] | None = None  # plugins send one order, and Sash keeps its own

    def prepare(self, inputs: InputProcessor, owner: str | None) -> Job:
        options = self._options()
        most = one_of(
            "max_tokens", options["max_tokens"], None if self.n_predict == -1 else self.n_predict
        )
        files = [SourceFile(extra.filename, extra.text) for extra in self.input_extra or ()]
        prefix, options["max_tokens"] = self.input_prefix + (self.prompt or ""), most or None
        request = inputs.infill(prefix, self.input_suffix, options, files)
        # With 0, a plugin has the context read ahead of time.
        request = replace(request, max_tokens=0) if most == 0 else request
        return self._job([request], owner, files[:1])


class InfillReply(Reply):
    def __init__(self, job: Job, model: str, tokenizer: Tokenizer, counts: Counter[str]) -> None:
        super().__init__(job, model, tokenizer, counts)
        self._pieces: list[str] = []
        self._last = Update("")

    def _add(self, index: int, update: Update) -> str:
        text, self._last = text_of(update.deltas, "content"), update
        if not self._job.stream:
            self._pieces.append(text)
        return data_events([{"content": text, "stop": False}]) if text and self._job.stream else ""

    def whole(self) -> str:
        return json.dumps(self._result())

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def closing(self) -> str:
        return data_events([self._result()])

    def failure(self, error: Refusal) -> str:
        return data_events([openai_error(error)])

    def _result(self) -> Json:
        word, is_cut = self._last.stop_string, self._last.finish_reason == "length"
        return {
            "content": "".join(self._pieces),
            "stop": True,
            "stop_type": "limit" if is_cut else "word" if word else "eos",
            "stopping_word": word or "",
            "model": self._model,
            "tokens_predicted": self._counts["completion"],
            "tokens_evaluated": self._counts["prompt"],
            "tokens_cached": self._counts["cached"],
            "truncated": False,
            **self._not_exact,
        }
