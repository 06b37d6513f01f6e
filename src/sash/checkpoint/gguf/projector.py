"""Finds a GGUF model's vision tower: in an `mmproj` file, or in its own as Ollama has it."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from sash.checkpoint.gguf.files import files_in, find_gguf, open_header, split_names
from sash.checkpoint.gguf.header import Header
from sash.checkpoint.interface import TensorIndex
from sash.checkpoint.source import Source
from sash.checkpoint.tower import StoredTower, tower_tensors
from sash.errors import SashError, prefixed_errors, shown

_MODEL_TYPES = {"gemma3": "gemma3", "gemma4v": "gemma4", "gemma4uv": "gemma4_unified"}
_PRECISIONS = ("bf16", "f16", "f32", "q8_0")  # from the best: Gemma was trained in the first
_NOT_OF_NAME = re.compile(
    r"mmproj|model|\.gguf$|\(\d+\)|-\d{5}-of-\d{5}"
    r"|(bf|fp?)(16|32)|(ud-)?i?q\d(_([01ksml]|xx?[sl]|nl))*|[\W_]"
)
_USUAL_NAMES = ("mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-model-f16.gguf")
_DEFAULT_WIDTH = 2304  # of Gemma 3 and 4
_PIXEL_KEYS = ("image_mean", "image_std")


class Decoder(NamedTuple):
    """What a tower must suit."""

    model_type: str
    hidden_size: int


def decoder_of(config: Mapping[str, Any]) -> Decoder:
    text = config.get("text_config") or config
    return Decoder(str(config.get("model_type")), text.get("hidden_size", _DEFAULT_WIDTH))


def tower_beside(source: Source, filename: str, decoder: Decoder) -> StoredTower | None:
    if not decoder.model_type.startswith(tuple(_MODEL_TYPES.values())):
        return None
    header, download = open_header(source, filename)
    if split_names(filename) == [filename] and any(name[:3] == "mm." for name in header.tensors):
        architecture = header.metadata.require("general.architecture", str)
        with prefixed_errors(f"in {filename}, "):
            return _stored(header, download, architecture, architecture)
    failures = []
    for candidate in _candidates(source, filename):
        try:
            if tower := tower_if_suited(source, candidate, decoder):
                return tower
        except SashError as error:  # such as an unfinished download, beside a whole one
            failures.append(error)
    if failures:
        raise failures[0]
    return None


def tower_if_suited(source: Source, filename: str, decoder: Decoder) -> StoredTower | None:
    header, download = open_header(source, filename)
    return None if _misfit(header, decoder) else _projector(header, download, filename, decoder)


def tower_in(source: Source, filename: str, decoder: Decoder) -> StoredTower:
    header, download = open_header(source, filename)
    return _projector(header, download, filename, decoder)


def _projector(
    header: Header, download: Callable[[], Path], filename: str, decoder: Decoder
) -> StoredTower:
    with prefixed_errors(f"cannot use {filename} for images: "):
        if cause := _misfit(header, decoder):
            raise SashError(cause)
        return _stored(header, download, _MODEL_TYPES[_projector_type(header)], "clip")


def find_projector(name: str) -> tuple[Source, str]:
    if not (name.lower().endswith(".gguf") or Path(name).expanduser().is_file()) or not (
        found := find_gguf(name, None)
    ):
        raise SashError(f"mmproj must be a GGUF file, here or as org/repo/file.gguf, not {name}")
    return found


def _candidates(source: Source, filename: str) -> list[str]:
    """The projectors that may be this model's, the likeliest first.

    Fine-tunes have projectors of one shape. So one that names a model is only for that model.
    """
    own = _model_name(filename)

    def suited(files: Iterable[str]) -> list[str]:
        return [
            file
            for file in files
            if re.search(r"(^|/)(?!\._)[^/]*mmproj[^/]*\.gguf$", file.lower())
            and PurePosixPath(file).parent in PurePosixPath(filename).parents
            and (_model_name(file) in own or _model_name(file).endswith(own))  # after its maker's
        ]

    def rank(file: str) -> tuple[int, int]:
        spelt = file.lower().replace("fp", "f")
        found = (index for index, name in enumerate(_PRECISIONS) if name in spelt)
        return -min(len(_model_name(file)), len(own)), next(found, len(_PRECISIONS))

    files = suited(files_in(source.folder))
    if source.is_remote and not files:
        # Some mirrors cannot list a repository. If the hub is down, `size_of` says so.
        files = suited(source.listing() or filter(source.size_of, _USUAL_NAMES))
    return sorted(files, key=rank)


def _model_name(file: str) -> str:
    return _NOT_OF_NAME.sub("", PurePosixPath(file).name.lower())


def _projector_type(header: Header) -> str:
    shared = header.metadata.get("clip.projector_type", str, "")
    return header.metadata.get("clip.vision.projector_type", str, shared)


def _misfit(header: Header, decoder: Decoder) -> str:
    """Says why the file is no tower for that decoder. It is empty if it is one."""
    if not (kind := _projector_type(header)):
        return "it is no projector for images"
    if kind not in _MODEL_TYPES:
        return f"its projector is {shown(kind)}, and Sash runs {', '.join(_MODEL_TYPES)}"
    width = header.metadata.get("clip.vision.projection_dim", int, decoder.hidden_size)
    if not decoder.model_type.startswith(kind[: len("gemma3")]) or width != decoder.hidden_size:
        return (
            f"it is for a {kind} model of width {width:,}, and this is a {decoder.model_type} "
            f"of width {decoder.hidden_size:,}"
        )
    return ""


def _stored(
    header: Header, download: Callable[[], Path], model_type: str, prefix: str
) -> StoredTower:
    metadata, tensors = header.metadata, _unswapped(tower_tensors(header.tensors))

    def count(key: str, default: int | None = None) -> int:
        key = f"{prefix}.vision.{key}"
        return metadata.get(key, int, 0) or default or metadata.require(key, int)

    def rows(name: str) -> int:
        if name not in tensors:
            raise SashError(f"the tensor {name} is missing")
        return tensors[name].shape[0]

    hidden, patch = count("embedding_length"), count("patch_size")
    epsilon = metadata.get(f"{prefix}.vision.attention.layer_norm_epsilon", float, 1e-6)
    pooling = count("projector.scale_factor", 4 if model_type == "gemma3" else 3)
    positions = rows("v.position_embd.weight") // 2
    config: dict[str, Any] = {"model_type": model_type}
    vision: dict[str, Any] = {"patch_size": patch, "pooling_kernel_size": pooling}
    vision |= {"rms_norm_eps": epsilon, "layer_norm_eps": epsilon}
    if model_type == "gemma4_unified":
        vision |= {"mm_embed_dim": hidden, "mm_posemb_size": positions}
    else:
        heads = count("attention.head_count")
        vision |= {
            "hidden_size": hidden,
            "intermediate_size": count("feed_forward_length"),
            "num_hidden_layers": count("block_count"),
            "num_attention_heads": heads,
        }
    if model_type == "gemma3":
        vision["image_size"] = size = count("image_size", 896)
        stated = metadata.get("gemma3.mm.tokens_per_image", int, 0)
        if not stated and size // patch % pooling:
            raise SashError(f"{size // patch} patches cannot be pooled by {pooling}")
        config["mm_tokens_per_image"] = stated or (size // patch // pooling) ** 2
    elif model_type == "gemma4":
        size = rows("v.blk.0.attn_q_norm.weight")
        vision |= {
            "head_dim": size,
            "num_key_value_heads": rows("v.blk.0.attn_k.weight") // max(1, size),
            "position_embedding_size": positions,
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
            "standardize": "v.std_bias" in tensors,
        }
    stated_pixels = {key: metadata.items(f"clip.vision.{key}", float) for key in _PIXEL_KEYS}
    processor = stated_pixels | {"do_normalize": True}  # null is the family's own
    config["vision_config"] = vision
    return StoredTower(config, processor, lambda: {download(): tensors}, True, prefix != "clip")


def _unswapped(tensors: TensorIndex) -> TensorIndex:
    """The first converters gave an MLP's two matrices each other's names."""
    up = tensors.get("v.blk.0.ffn_up.weight")
    if up is None or up.shape[0] >= up.shape[-1]:
        return tensors
    other = {"up": "down", "down": "up"}
    return {re.sub(r"(?<=ffn_)(up|down)", lambda m: other[m[0]], n): t for n, t in tensors.items()}
