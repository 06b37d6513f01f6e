"""Reads all of a model that is not its weights."""

import hashlib
import json
from collections.abc import Callable

from sash.checkpoint.interface import Checkpoint
from sash.checkpoint.open import open_checkpoint
from sash.engine.config import EngineConfig
from sash.engine.inputs import InputProcessor, Limits
from sash.model.config import spec_of
from sash.model.generation_config import read_generation_config
from sash.model.spec import ModelSpec
from sash.text.load import find_tokenizer


def read_model(
    config: EngineConfig,
) -> tuple[Checkpoint, ModelSpec, Callable[[], InputProcessor], str]:
    """The function parses the vocabulary, which is slow. The string is the config's digest."""
    checkpoint = open_checkpoint(config.model, config.revision)
    spec = spec_of(checkpoint).quantized(config.quantize, config.kv_dtype)
    if config.window is not None or config.pattern is not None:
        spec = spec.with_layout(config.window, config.pattern)
    if config.streaming is not None:
        spec = spec.streaming(config.streaming)
    defaults = read_generation_config(checkpoint, spec.vocabulary)
    files = find_tokenizer(checkpoint, config.chat_template)
    limits = Limits(spec.vocabulary, spec.positions, spec.max_length)
    # Lossy options make it another model, whose keys no cache file may pass to this one.
    lossy = {"sash lossy": spec.lossy} if spec.lossy else {}
    digest = hashlib.sha256(
        json.dumps(checkpoint.config | lossy, sort_keys=True).encode()
    ).hexdigest()

    def load_inputs() -> InputProcessor:
        return InputProcessor(files.load() if files else None, defaults, limits)

    return checkpoint, spec, load_inputs, digest
