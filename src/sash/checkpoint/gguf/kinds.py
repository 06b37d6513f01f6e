"""Reads the header of a file on this machine, and tells a model from the files beside it."""

from pathlib import Path

from sash.checkpoint.gguf.architectures import ASSISTANT
from sash.checkpoint.gguf.header import Header, parse_header
from sash.files.mapped_file import MappedFile

_OTHER_KINDS = {
    "adapter": "a LoRA adapter; merge it into its model with llama-export-lora",
    "mmproj": "a projector for images or audio; give the language model's file",
    "imatrix": "an importance matrix; give the language model's file",
    "drafter": "a drafter for another model; give that model's file",
}
_KIND_OF_ARCHITECTURE = {"clip": "mmproj"} | dict.fromkeys(
    ["dflash", "eagle3", ASSISTANT], "drafter"
)


def read_header(path: Path) -> Header:
    with MappedFile(path) as file:
        return parse_header(file.mapping, len(file.mapping))


def other_kind(header: Header) -> str | None:
    """What the file holds, if that is not a model."""
    kind = header.metadata.get("general.type", str, "model")
    architecture = header.metadata.get("general.architecture", str, "")
    return _OTHER_KINDS.get(_KIND_OF_ARCHITECTURE.get(architecture, kind))
