"""Assembles an encoder's engine from its config."""

from collections.abc import Callable

from sash.checkpoint.interface import Checkpoint
from sash.engine.config import ENCODER_OPTIONS, EngineConfig
from sash.engine.encoder.core import EncoderEngine
from sash.engine.encoder.inputs import EncoderInputs
from sash.engine.options import options_of
from sash.errors import SashError
from sash.kernels.interface import AnyKernels
from sash.model.config import spec_of
from sash.model.encoder.modules import read_modules
from sash.model.encoder.open import OpenEncoder
from sash.model.encoder.spec import HeadSpec
from sash.model.spec import ModelSpec
from sash.text.framing import fit_to_encoder
from sash.text.load import find_tokenizer

_STEP_SIZES = {"cpu": 512, "cuda": 16384}


def open_encoder(
    config: EngineConfig, checkpoint: Checkpoint, kernels: AnyKernels
) -> EncoderEngine:
    """Whatever can be refused without the weights is refused before they are read."""
    device = kernels.arrays.device
    spec, head, load_inputs = read_encoder(config, checkpoint)
    inputs, step_size = load_inputs(), config.chunk_size or _STEP_SIZES[device.partition(":")[0]]
    model = OpenEncoder(checkpoint, spec, head, kernels, config.dtype, step_size)
    return EncoderEngine(model, inputs)


def read_encoder(
    config: EngineConfig, checkpoint: Checkpoint
) -> tuple[ModelSpec, HeadSpec, Callable[[], EncoderInputs]]:
    """Reads all but the weights. The function parses the vocabulary, which is slow."""
    for option in options_of(config):
        if option.name not in ENCODER_OPTIONS and getattr(config, option.name) != option.default:
            flag = option.name.replace("_", "-")
            raise SashError(f"--{flag} is for decoders, and {checkpoint.name} is an encoder")
    spec = spec_of(checkpoint, encoder=True).quantized(config.quantize, None)
    head, rules = read_modules(checkpoint, spec)
    files, size = find_tokenizer(checkpoint), head.size(spec.output_size)

    def load_inputs() -> EncoderInputs:
        tokenizer = files.load() if files else None
        if tokenizer:
            fit_to_encoder(tokenizer, rules.lowercase, rules.templated)
        return EncoderInputs(tokenizer, head, rules, spec.vocabulary, spec.text_positions, size)

    return spec, head, load_inputs
