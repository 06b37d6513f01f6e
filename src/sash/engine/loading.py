"""Assembles an engine from its config."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from sash.cache.disk import DiskCache
from sash.cache.folder import DEFAULT_BUDGET, CacheFolder
from sash.checkpoint.gguf.projector import decoder_of, find_projector, tower_in
from sash.checkpoint.interface import Checkpoint, Preset
from sash.checkpoint.open import open_checkpoint
from sash.engine.config import EngineConfig
from sash.engine.core import Engine
from sash.engine.encoder.core import EncoderEngine
from sash.engine.encoder.inputs import EncoderInputs
from sash.engine.encoder.loading import open_encoder, read_encoder
from sash.engine.fingerprint import Provenance
from sash.engine.inputs import InputProcessor, Limits
from sash.engine.options import options_of
from sash.engine.params import SamplingParams, sampling_params
from sash.engine.speculation.loading import DraftLoader, assistant_beside
from sash.engine.speculation.speculator import Speculator
from sash.engine.transaction import Transaction
from sash.engine.vision import Vision
from sash.errors import prefixed_errors
from sash.kernels.devices import choose_device, engine_kernels
from sash.kernels.interface import AnyKernels
from sash.model.config import is_encoder, spec_of
from sash.model.fit import check_pair_fits
from sash.model.generation_config import read_generation_config
from sash.model.open import open_model
from sash.model.spec import ModelSpec
from sash.model.vision.spec import image_format
from sash.text.load import find_tokenizer

DEFAULT_CHUNK_SIZES = {"cpu": 512, "cuda": 2048}
_WIDE = 4096  # the hidden size that a GPU's chunk is given for

AnyEngine = Engine | EncoderEngine
AnyInputs = InputProcessor | EncoderInputs


def default_chunk_size(spec: ModelSpec, device: str, chunk_sizes: Mapping[str, int]) -> int:
    """On a GPU a narrow model takes more rows, or its steps would wait for the host's launches."""
    if device == "cpu":
        return chunk_sizes["cpu"]
    return chunk_sizes["cuda"] * max(1, min(4, round(_WIDE / spec.hidden_size)))


def open_any(
    config: EngineConfig,
    chunk_sizes: Mapping[str, int] = DEFAULT_CHUNK_SIZES,
    kernels: AnyKernels | None = None,
) -> AnyEngine:
    """The engine of a decoder or of an encoder, whichever the model is."""
    kernels = kernels or engine_kernels(choose_device(config.device), config.threads)
    checkpoint = open_checkpoint(config.model, config.revision)
    if is_encoder(checkpoint.config):
        return open_encoder(config, checkpoint, kernels)
    return open_engine(config, chunk_sizes, checkpoint, kernels)


def read_any(
    config: EngineConfig, checkpoint: Checkpoint
) -> tuple[ModelSpec, Callable[[], AnyInputs]]:
    """Reads all but the weights. The function makes the `inputs` that `open_any` would have."""
    if is_encoder(checkpoint.config):
        spec, _, load_inputs = read_encoder(config, checkpoint)
        return spec, load_inputs
    return read_model(config, checkpoint)[1:3]


def open_engine(
    config: EngineConfig,
    chunk_sizes: Mapping[str, int] = DEFAULT_CHUNK_SIZES,
    checkpoint: Checkpoint | None = None,
    kernels: AnyKernels | None = None,
) -> Engine:
    """Whatever can be refused without the weights is refused before they are read."""
    kernels = kernels or engine_kernels(choose_device(config.device), config.threads)
    budget = config.cache_dir_budget or DEFAULT_BUDGET
    folder = CacheFolder(Path(config.cache_dir), budget) if config.cache_dir else None
    checkpoint, spec, load_inputs, config_digest = read_model(config, checkpoint)
    draft = None if config.draft is None else DraftLoader(config.draft, spec, kernels, config.reuse)
    if draft:
        check_pair_fits(spec, draft.spec, checkpoint.dtype, config.dtype, kernels)
    model, inputs = open_model(
        checkpoint,
        spec,
        kernels,
        config.dtype,
        config.kv_budget,
        config.chunk_size or default_chunk_size(spec, kernels.arrays.device, chunk_sizes),
        load_inputs,
        budget_share=1 - draft.budget_share if draft else 1,
    )
    runners, drafters, transaction = [model.runner], [], Transaction()
    if draft:
        drafter, draft_runners = draft.load(model, inputs.tokenizer, transaction)
        runners, drafters = runners + draft_runners, [drafter]
    by_default = kernels.repeatable or draft is not None
    speculates = by_default if config.speculate is None else config.speculate
    if speculates and not draft:
        drafters = assistant_beside(checkpoint, model, transaction)
    speculator = Speculator(model.runner, transaction, *drafters) if speculates else None
    gguf_options = spec.lossy if checkpoint.header else None
    provenance = Provenance(model, config_digest, gguf_options, folder, config.reuse)
    if folder:
        model.runner.cache.disk = DiskCache(model.runner.cache, folder, provenance.fingerprint())
    if model.byte_inputs or spec.is_stored_quantized:
        spec = replace(spec, lossy=(*spec.lossy, f"{model.input_precision} inputs"))
    vision = Vision(checkpoint.find_tower, model, config.reuse)
    engine = Engine(config, spec, inputs, runners, speculator, vision, provenance, transaction)
    inputs.max_prompt = engine.capacity.context_length
    return engine


def read_model(
    config: EngineConfig, checkpoint: Checkpoint | None = None
) -> tuple[Checkpoint, ModelSpec, Callable[[], InputProcessor], str]:
    """Reads all of a model but its weights.

    Also returns a function that parses the vocabulary, which is slow, and the config's digest.
    """
    checkpoint = checkpoint or open_checkpoint(config.model, config.revision)
    spec = spec_of(checkpoint).quantized(config.quantize, config.kv_dtype)
    if config.window is not None or config.pattern is not None:
        spec = spec.with_layout(config.window, config.pattern)
    if config.streaming is not None:
        spec = spec.streaming(config.streaming)
    if config.mmproj:
        place, decoder = find_projector(config.mmproj), decoder_of(checkpoint.config)
        checkpoint.find_tower = partial(tower_in, *place, decoder)
        image_format(checkpoint.find_tower)  # so that a wrong file is refused now
    find_format = partial(image_format, checkpoint.find_tower)
    defaults = read_generation_config(checkpoint, spec.vocabulary)
    preset = _checked_preset(checkpoint, spec.vocabulary)
    files = find_tokenizer(checkpoint, config.chat_template)
    limits = Limits(spec.vocabulary, spec.positions, spec.max_length)
    # Lossy options make it another model, whose keys no cache file may pass to this one.
    lossy = {"sash lossy": spec.lossy} if spec.lossy else {}
    digest = hashlib.sha256(
        json.dumps(checkpoint.config | lossy, sort_keys=True).encode()
    ).hexdigest()

    def load_inputs() -> InputProcessor:
        return InputProcessor(
            files.load() if files else None, defaults, limits, preset, find_format
        )

    return checkpoint, spec, load_inputs, digest


def _checked_preset(checkpoint: Checkpoint, vocabulary: int) -> Preset:
    """With only the options of sampling. The others, as `num_ctx`, concern Ollama's runner."""
    names = {option.name for option in options_of(SamplingParams)}
    options = {name: value for name, value in checkpoint.preset.options.items() if name in names}
    with prefixed_errors(f"in the parameters of {checkpoint.name}, "):
        sampling_params(options, {}, vocabulary)
    return checkpoint.preset._replace(options=options)
