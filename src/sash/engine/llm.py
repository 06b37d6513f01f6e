"""`sash.LLM`: loads a model, and runs it for callers that wait."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

import torch

from sash.cache import file
from sash.cache.paged import PagedCache
from sash.cache.trail import text_of
from sash.engine.fit import check_fit
from sash.engine.generation import Stream, generate, submitted
from sash.engine.intake import Intake, Prompt
from sash.engine.options import ChatOptions, Options, Progress, Settings, check_defaults
from sash.engine.reader import Output
from sash.engine.request import Request
from sash.engine.runner import Runner
from sash.engine.scheduler import Scheduler
from sash.engine.selfcheck import check_kernels
from sash.errors import SashError, whole_number
from sash.kernels.interface import DTYPES
from sash.kernels.memory import free_bytes
from sash.kernels.paths import choose_device, choose_kernels
from sash.model.checkpoint import Checkpoint
from sash.model.config import read_spec
from sash.model.generation_config import read_generation_config
from sash.model.load import load_decoder
from sash.model.source import Source
from sash.paging import dtype_name
from sash.text.load import load_tokenizer
from sash.text.output_format import OutputFormat
from sash.text.prompt.messages import Message
from sash.window import Window

DEFAULT_CHUNK_SIZES = {"cpu": 512, "cuda": 2048}


class LLM:
    """A language model, from a folder or a hub name.

    Args:
        revision: a branch, tag or commit on the hub. Without it, a cached model is used as it is.
        chat_template: Jinja, a file of it, or the name of one of the model's own templates.
        dtype: of the weights and the cache; "auto" is the checkpoint's own.
        device: "cpu", "cuda" or "cuda:N"; "auto" is a GPU if there is one that Sash can use.
        chunk_size: how many prompt tokens go through the model at once.
        kv_budget: the most bytes of cache; by default half the memory left free by the weights.
        reuse: retain keys, within the budget, for later prompts that start alike.
        quantize: "int8" or "int4" weights, which changes the results.
        kv_dtype: "int8" keys and values, which changes them too.
        streaming: the window, with its `first` keys, that global layers are cut down to. The model
            then runs without end in fixed memory, and its results change.
        window, pattern: another layout for the same weights, to study what that loses.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        dtype: str = "auto",
        device: str = "auto",
        chunk_size: int | None = None,
        kv_budget: int | None = None,
        reuse: bool = True,
        quantize: str | None = None,
        kv_dtype: str | None = None,
        streaming: Window | None = None,
        window: int | None = None,
        pattern: str | None = None,
    ) -> None:
        dtype = dtype_name(dtype)
        if dtype != "auto" and dtype not in DTYPES:
            raise SashError(f"dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
        self.device = choose_device(device)
        if chunk_size is None:
            chunk_size = DEFAULT_CHUNK_SIZES[self.device.type]
        chunk_size = whole_number("chunk_size", chunk_size, 1)
        if kv_budget is not None:
            kv_budget = whole_number("kv_budget", kv_budget, 1)
        kernels = choose_kernels(self.device)

        source = Source(model, revision)
        config = source.read_json("config.json") or {}
        self.spec = read_spec(config).quantized(quantize, kv_dtype)
        if self.spec.lossy and not kernels.quantizes:
            raise SashError("quantize and kv_dtype run only on the CPU; choose the device cpu")
        if window is not None or pattern is not None:
            self.spec = self.spec.with_layout(window, pattern)
        if streaming is not None:
            self.spec = self.spec.streaming(streaming)
        # Before the weights: `Source` takes cached weights as the sign of a finished download.
        defaults = read_generation_config(source, config, self.spec.vocabulary)
        check_defaults(defaults, self.spec.vocabulary)
        self.tokenizer = load_tokenizer(source, chat_template)
        # Once before the weights are downloaded, with the least that they can take.
        check_fit(
            self.spec,
            DTYPES.get(dtype, torch.bfloat16),
            kv_budget,
            kernels,
            free_bytes(self.device),
        )
        checkpoint = Checkpoint(source, self.spec.names.ignored)
        source.note_whole()
        self.dtype = DTYPES.get(dtype, checkpoint.dtype)
        check_fit(self.spec, self.dtype, kv_budget, kernels, free_bytes(self.device))
        if not kernels.proven:
            check_kernels(kernels, self.spec, self.dtype)
        decoder = load_decoder(self.spec, checkpoint, kernels, self.dtype)
        checkpoint.check_all_read()
        budget = kv_budget or free_bytes(self.device) // 2
        self.cache = PagedCache(
            kernels, self.spec.topology, torch.int8 if self.spec.int8_cache else self.dtype, budget
        )
        self.runner = Runner(decoder, self.cache, chunk_size)
        self.scheduler = Scheduler(self.runner, bool(reuse))
        self.intake = Intake(self.runner, self.tokenizer, defaults)
        self._checkpoint = checkpoint
        # Lossy options make it another model, whose keys no cache file may pass to this one.
        lossy = {"sash lossy": self.spec.lossy} if self.spec.lossy else {}
        described = json.dumps(config | lossy, sort_keys=True)
        self._config_digest = hashlib.sha256(described.encode()).hexdigest()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Output:
        """Continues a text or a list of token ids."""
        return self._stream(
            self.intake.tokens(prompt), *self.intake.for_text(options), continues=True
        ).finish()

    def generate_many(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Output]:
        """Continues the prompts together. Each output is what `generate` would give, in order."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise SashError("generate_many takes a list of prompts; for one, use generate")
        (settings, output_format), readers = self.intake.for_text(options), []
        for index, prompt in enumerate(prompts):
            try:
                tokens = self.intake.tokens(prompt)
                readers.append(self.intake.reader(tokens, settings, output_format, continues=True))
            except SashError as error:
                raise SashError(f"prompt {index}: {error}") from error
        for _ in generate(self.scheduler, readers, settings.progress):
            pass
        return [reader.output(self.runner) for reader in readers]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """As `generate`, but yields the text as it comes."""
        self.intake.tokenizer("streaming text")
        return self._stream(
            self.intake.tokens(prompt), *self.intake.for_text(options), continues=True
        )

    def chat(self, messages: Sequence[Message], **options: Unpack[ChatOptions]) -> Output:
        """Answers a conversation, through the model's chat template."""
        return self.stream_chat(messages, **options).finish()

    def stream_chat(self, messages: Sequence[Message], **options: Unpack[ChatOptions]) -> Stream:
        """As `chat`, but yields the text as it comes."""
        return self._stream(*self.intake.for_chat(messages, options), continues=False)

    def score(self, prompt: Prompt, *, progress: Progress | None = None) -> list[float]:
        """The log-probability of each token after the first."""
        request = Request(self.intake.tokens(prompt), score=True)
        self.runner.check_prompt(request.prompt_length, all_rows=True)
        with submitted(self.scheduler, [request], progress) as advance:
            while not request.finished:
                advance()
        if request.error:
            raise request.error
        return [odds.logprob for odds in request.scores]

    def save_cache(
        self, path: str | os.PathLike[str], note: str = "", *, only: Prompt | None = None
    ) -> None:
        """Writes what is retained, or `only` for one prompt, with its tokens and a note."""
        text = None if only is None else text_of(self.intake.tokens(only, fitting=False))
        fingerprint = self._fingerprint()
        with self.scheduler.paused():
            file.save(self.cache, Path(path).expanduser(), fingerprint, note, text)

    def load_cache(self, path: str | os.PathLike[str]) -> str:
        """Adds a saved cache to what is retained, and returns its note."""
        with file.opened(Path(path).expanduser(), self._fingerprint()) as saved:
            with self.scheduler.bookkeeping():
                saved.add_to(self.cache, self.scheduler.unpromised_bytes)
            return saved.note

    def clear_cache(self) -> None:
        """Forgets what reuse has retained."""
        with self.scheduler.bookkeeping():
            self.cache.trails.evict_until(lambda: False)
            if not self.scheduler.running:
                self.cache.reset()

    def _fingerprint(self) -> dict[str, str]:
        """All that the keys depend on."""
        if not self.scheduler.reuse:
            raise SashError("this engine has reuse=False, so it has no cache to save or load")
        return {
            "weights digest": self._checkpoint.digest,
            "config digest": self._config_digest,
            "dtype": dtype_name(self.dtype),
            "kernel path": self.runner.decoder.kernels.name,
        }

    def _stream(
        self,
        tokens: Sequence[int],
        settings: Settings,
        output_format: OutputFormat,
        continues: bool,
    ) -> Stream:
        reader = self.intake.reader(tokens, settings, output_format, continues=continues)
        pieces = generate(self.scheduler, [reader], settings.progress)
        return Stream(pieces, lambda: reader.output(self.runner) if reader.done else None)
