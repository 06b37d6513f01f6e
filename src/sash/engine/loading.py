"""Reads all of a model that is not its weights."""

import hashlib
import json
from collections.abc import Callable

from sash.engine.config import EngineConfig
from sash.engine.inputs import InputProcessor, Limits
from sash.model.config import read_spec
from sash.model.generation_config import read_generation_config
from sash.model.source import Source
from sash.model.spec import ModelSpec
from sash.text.load import find_tokenizer


def read_model(config: EngineConfig) -> tuple[Source, ModelSpec, Callable[[], InputProcessor], str]:
    """The function parses the vocabulary, which is slow. The string is the config's digest.

    This must come before the weights, which `Source` takes as the sign of a finished download.
    """
    source = Source(config.model, config.revision)
    stored = source.read_json("config.json") or {}
    spec = read_spec(stored).quantized(config.quantize, config.kv_dtype)
    if config.window is not None or config.pattern is not None:
        spec = spec.with_layout(config.window, config.pattern)
    if config.streaming is not None:
        spec = spec.streaming(config.streaming)
    defaults = read_generation_config(source, stored, spec.vocabulary)
    files = find_tokenizer(source, config.chat_template)
    limits = Limits(spec.vocabulary, spec.positions, spec.max_length)
    # Lossy options make it another model, whose keys no cache file may pass to this one.
    lossy = {"sash lossy": spec.lossy} if spec.lossy else {}
    digest = hashlib.sha256(json.dumps(stored | lossy, sort_keys=True).encode()).hexdigest()

    def load_inputs() -> InputProcessor:
        return InputProcessor(files.load() if files else None, defaults, limits)

    return source, spec, load_inputs, digest
