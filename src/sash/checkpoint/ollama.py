"""The models in Ollama's store, which is only read.

A manifest lists a model's layers, each a file in `blobs/` that is named after its digest.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from sash.checkpoint.gguf.checkpoint import GgufCheckpoint
from sash.checkpoint.gguf.projector import decoder_of, tower_if_suited
from sash.checkpoint.interface import Checkpoint, Preset
from sash.checkpoint.source import Source
from sash.errors import SashError, prefixed_errors, shown

SCHEME = "ollama:"
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, and the service's
_IMPLIED = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?")
_LAYER = "application/vnd.ollama.image."
_MAX_BYTES = 8 << 20  # of a manifest, or of a layer of text

_RENAMED = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_NEUTRAL = {"mirostat": 0, "tfs_z": 1, "typical_p": 1}  # the samplers that Sash lacks


def manifests() -> dict[str, Path]:
    """By name, as `gemma3:4b`. A store that may not be read has none."""
    found: dict[str, Path] = {}
    for store in _stores():
        for folder in (store / "manifests-v2", store / "manifests"):
            for path in filter(os.path.isfile, sorted(folder.glob("*/*/*/[!.]*"))):
                name = _IMPLIED.sub("", str(path.parent.relative_to(folder)))
                found.setdefault(f"{name}:{path.name}", path)
    return found


def find_manifest(name: str) -> Path | None:
    name = _IMPLIED.sub("", name.lower())
    name = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
    return next((path for known, path in manifests().items() if known.lower() == name), None)


def open_ollama(name: str) -> Checkpoint:
    """`name` has no scheme."""
    if (manifest := find_manifest(name)) is None:
        raise SashError(
            f"Ollama's store has no {name}; `ollama pull {name}` fetches it, and `sash models` "
            f"lists the others. Sash looked in {' and '.join(map(str, _stores()))}"
        )
    blobs = manifest.parents[4] / "blobs"
    with prefixed_errors(f"cannot open {SCHEME}{name}: "):
        layers: dict[str, list[Path]] = {}
        for kind, digest in _layers(_json(manifest, dict), blobs):
            if kind in ("adapter", "messages", "model", "params", "projector", "system"):
                layers.setdefault(kind, []).append(_blob(blobs, digest))
        if "adapter" in layers:
            raise SashError("it has a LoRA adapter, which Sash does not apply")
        if len(files := layers.get("model", [])) != 1:
            raise SashError(f"it has {len(files)} GGUF files, and Sash takes one")
        preset = Preset(
            _options(_json(layers["params"][-1], dict)) if "params" in layers else {},
            _read(layers["system"][-1]).decode(errors="replace") if "system" in layers else "",
            _json(layers["messages"][-1], list) if "messages" in layers else [],
        )
        checkpoint = GgufCheckpoint(SCHEME + name, Source(blobs), files[0].name)
    if "projector" in layers:
        place = checkpoint.source, layers["projector"][-1].name
        checkpoint.find_tower = partial(tower_if_suited, *place, decoder_of(checkpoint.config))
    checkpoint.preset = preset
    return checkpoint


def _stores() -> list[Path]:
    stated = os.environ.get("OLLAMA_MODELS")
    return [Path(store).expanduser() for store in ([stated] if stated else _STORES)]


def _layers(manifest: dict[str, Any], blobs: Path) -> Iterator[tuple[str, object]]:
    """Of a manifest that lists one for each runner, the first that is here and is in GGUF."""
    variants = manifest.get("manifests")
    for variant in variants if isinstance(variants, list) else ():
        if isinstance(variant, dict) and variant.get("runner") != "mlx":
            with suppress(SashError):  # only the variants that were pulled are here
                is_inline = variant.get("layers")
                manifest = (
                    variant if is_inline else _json(_blob(blobs, variant.get("digest")), dict)
                )
                break
    match manifest.get("layers"):
        case [*layers] if all(isinstance(layer, dict) for layer in layers):
            for layer in layers:
                yield str(layer.get("mediaType")).removeprefix(_LAYER), layer.get("digest")
        case _:
            raise SashError("its manifest lists no layers")


def _blob(blobs: Path, digest: object) -> Path:
    if not re.fullmatch("sha256[:-][0-9a-fA-F]{64}", str(digest)):
        raise SashError(
            f"its manifest has the digest {shown(digest)}, which names no file of the store"
        )
    path = blobs / str(digest).replace(":", "-")
    if path.resolve().parent != blobs.resolve():
        raise SashError(f"{path} is a link that leads out of the store")
    if not os.path.isfile(path):  # noqa: PTH113 (which takes a refusal as no)
        raise SashError(f"{path} is missing or may not be read")
    return path


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise SashError(f"{path} has more than {_MAX_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise SashError(f"cannot read {path}: {error.strerror}") from error


def _json(path: Path, kind: type) -> Any:
    data = _read(path)
    with suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(data), kind):
            return content
    raise SashError(f"{path} is damaged: it is not the JSON that Ollama writes")


def _options(parameters: dict[str, Any]) -> dict[str, Any]:
    for name, neutral in _NEUTRAL.items():
        if parameters.get(name, neutral) != neutral:
            raise SashError(f"its parameter {name}={shown(parameters[name])} is not supported")
    if "repeat_penalty" in parameters:
        parameters = {"repeat_last_n": 64} | parameters
    # Ollama writes a negative number for no seed and no limit.
    return {
        _RENAMED.get(name, name): value
        for name, value in parameters.items()
        if name.endswith("penalty") or value not in (-1, -2, None)
    }
