"""From the command's arguments to the models that a server may load, and their shares of memory."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath

from sash.cache.manager import CacheManager
from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.ollama import SCHEME
from sash.checkpoint.open import open_checkpoint
from sash.engine.capacity import Capacity
from sash.engine.config import ENCODER_OPTIONS, EngineConfig
from sash.engine.inputs import InputProcessor
from sash.engine.loading import default_chunk_size, open_any, read_any
from sash.engine.options import options_of
from sash.engine.speculation.loading import DraftLoader
from sash.errors import SashError, prefixed_errors
from sash.kernels.devices import choose_device, engine_kernels
from sash.kernels.interface import AnyKernels
from sash.model.config import is_encoder
from sash.model.fit import expected_dtype
from sash.server.driver import CHUNK_SIZES, AsyncDriver
from sash.server.models import Listed, Loaded
from sash.server.replicas import replicated
from sash.server.workers import MAX_WORKERS
from sash.text.load import find_tokenizer

# These describe one model, and so are the first's.
_OF_THE_FIRST = ("revision", "chat_template", "mmproj", "draft", "streaming", "window", "pattern")
_WORKERS = 2  # of each model, where there is a budget
# What the budget sets aside: for a process, for a step's buffers, and for a token in each process.
_PROCESS_BYTES, _STEP_BYTES, _TOKEN_BYTES = 80 << 20, 80 << 20, 1200


def names_of(argument: str, name: str | None = None) -> tuple[list[str], str]:
    """Takes `MODEL` or `NAME=MODEL`. Returns what clients may call it, and the model."""
    given, equals, model = argument.partition("=")
    if not equals or os.path.exists(argument) or "?" in given:  # noqa: PTH110 (any text)
        given, model = "", argument
    elif not (given and model):
        raise SashError(f"{argument} must be MODEL or NAME=MODEL")
    names, file = [name or given or model], PurePath(model)
    if file.suffix.lower() == ".gguf":
        names += [file.name, file.stem]
    if model.startswith(SCHEME):
        names += [short := model.removeprefix(SCHEME), short.removesuffix(":latest")]
    return list(dict.fromkeys(names)), model


def list_models(
    named: Sequence[tuple[list[str], str]], config: EngineConfig, memory: int | None
) -> tuple[list[Listed], int | None]:
    """Also returns the budget that they share. Whatever a config can show is refused here."""
    firsts = [names[0] for names, _ in named]
    if twice := {name for name in firsts if firsts.count(name) > 1}:
        raise SashError(f"two models are named {min(twice)}; give each its own, as NAME=MODEL")
    kernels = engine_kernels(choose_device(config.device), config.threads)
    if len(named) == 1 and memory is None:
        return [Listed(named[0][0], partial(_load, config, kernels))], None
    memory = memory or int(0.9 * kernels.arrays.free_bytes())
    if kernels.arrays.device == "cpu":  # this process, and the one that reads models' names
        memory = max(0, memory - 2 * _PROCESS_BYTES)
    read = [_Read(config, model, not index, kernels) for index, (_, model) in enumerate(named)]
    # No cache may depend on what else is loaded. All fit at once where that leaves each enough.
    decoders = sum(not model.spec.encoder for model in read) or 1
    share = max((memory - sum(model.size for model in read)) // (2 * decoders), memory // 8)
    pairs = zip(read, named, strict=True)
    return [model.listed(names, share, memory) for model, (names, _) in pairs], memory


def on_replicas(names: list[str], config: EngineConfig, count: int, max_queue: int) -> Listed:
    paths = config.chat_template, config.draft, config.mmproj
    template, draft, mmproj = (path and _absolute(path) for path in paths)
    model = _absolute(os.fspath(config.model))
    config = replace(config, model=model, chat_template=template, draft=draft, mmproj=mmproj)

    def load() -> Loaded:
        inputs = read_any(config, open_checkpoint(model, config.revision))[1]()
        with ExitStack() as stack:
            caches = isinstance(inputs, InputProcessor)
            ray = stack.enter_context(replicated(config, count, max_queue, caches))
            if isinstance(inputs, InputProcessor):
                lengths = (stats.context_length for stats in ray.at_start)
                inputs.max_prompt = min(filter(None, lengths), default=None)
            return Loaded(ray, inputs, ray.at_start[0].lossy, stack)

    return Listed(names, load)


class _Read:
    """A model whose config has been read. `size` is what it takes without a cache."""

    def __init__(
        self, shared: EngineConfig, model: str, is_first: bool, kernels: AnyKernels
    ) -> None:
        self._name, self._kernels = model, kernels
        checkpoint = open_checkpoint(model, shared.revision if is_first else None)
        config = self._config = _own_config(shared, checkpoint, model, is_first)
        with prefixed_errors(f"cannot serve {model}: "):
            self.spec = read_any(config, checkpoint)[0]
            if find_tokenizer(checkpoint) is None:
                raise SashError("it has no tokenizer")
        self._dtype, specs = expected_dtype(checkpoint, config.dtype), [self.spec]
        specs += [DraftLoader(config.draft, self.spec, kernels, False).spec] if config.draft else []
        self._weights = sum(spec.weight_bytes(self._dtype, kernels.quantizes) for spec in specs)
        self._on_cpu = kernels.arrays.device == "cpu"
        others = _STEP_BYTES + _WORKERS * _PROCESS_BYTES
        others += (1 + _WORKERS) * _TOKEN_BYTES * self.spec.vocabulary
        self.size = self._weights + others * self._on_cpu

    def listed(self, names: list[str], share: int, memory: int) -> Listed:
        config, spec, length = self._config, self.spec, None
        cache = 0 if spec.encoder else config.kv_budget or max(1, min(share, memory - self.size))
        if self.size + cache > memory:
            raise SashError(
                f"{self._name} needs {self.size + cache:,} bytes, and the server leaves its "
                f"models {memory:,}; "
                "try --quantize, or another --memory or --kv-budget"
            )
        if not spec.encoder:
            config = replace(config, kv_budget=cache)
            chunk = config.chunk_size or default_chunk_size(
                spec, self._kernels.arrays.device, CHUNK_SIZES
            )
            manager = CacheManager(spec.topology, config.kv_dtype or self._dtype, cache, chunk)
            length = Capacity(manager, spec.max_length).context_length
        load = partial(_load, config, self._kernels, _WORKERS)
        return Listed(names, load, self.size + cache, self._weights * self._on_cpu, length)


def _own_config(
    shared: EngineConfig, checkpoint: Checkpoint, model: str, is_first: bool
) -> EngineConfig:
    others = {
        option.name: option.default
        for option in options_of(shared)
        if (option.name in _OF_THE_FIRST and not is_first)
        or (option.name not in (*ENCODER_OPTIONS, *_OF_THE_FIRST) and is_encoder(checkpoint.config))
    }
    return replace(shared, model=model, **others)


def _load(config: EngineConfig, kernels: AnyKernels, workers: int = MAX_WORKERS) -> Loaded:
    """A copy of the kernels has the same pool of threads."""
    with ExitStack() as stack:
        engine = stack.enter_context(closing(open_any(config, CHUNK_SIZES, copy(kernels))))
        driver = stack.enter_context(closing(AsyncDriver(engine)))
        return Loaded(driver, engine.inputs, engine.spec.lossy, stack, workers)


def _absolute(name: str) -> str:
    """If it is a path, since a replica has another working folder."""
    path = Path(name).expanduser()
    folder = str(path).rpartition(":")[0]  # of folder:Q4_K_M
    is_path = any(map(os.path.exists, (str(path), folder)))
    # Not resolved: the hub's cache links to files whose names do not lead to their splits.
    return str(path.absolute()) if is_path else name
