"""A GGUF file's chat templates."""

from sash.checkpoint.gguf.metadata import Metadata

_KEY = "tokenizer.chat_template"


def find_templates(metadata: Metadata) -> dict[str, str]:
    """By name. The keys show the names, so their list, `tokenizer.chat_templates`, is not read."""
    keys = {key.removeprefix(f"{_KEY}."): key for key in metadata if key.startswith(f"{_KEY}.")}
    texts = {name: metadata.get(key, str, "") for name, key in {"default": _KEY, **keys}.items()}
    return {name: text for name, text in texts.items() if text}
