"""Finds a checkpoint's chat templates, or the one that the user chose."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sash.checkpoint.source import Source
from sash.errors import SashError
from sash.text.prompt.template import ChatTemplate

_NAMED_TEMPLATE = "additional_chat_templates/{}.jinja"
# A multimodal checkpoint may store its template only in the processor's config.
_PROCESSOR_CONFIGS = ("processor_config.json", "chat_template.json")


def find_templates(source: Source, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """By name, from the first place that has any: Jinja files, or else one of the configs."""
    default = source.find("chat_template.jinja")
    source.find(_NAMED_TEMPLATE.format("tool_use"))  # the hub's folders are not listed
    files = {"default": default} if default else {}
    files |= {path.stem: path for path in sorted(source.folder.glob(_NAMED_TEMPLATE.format("*")))}
    templates = {
        name: text for name, path in files.items() if (text := _read(path, f"cannot read {path}"))
    } or _by_name(tokenizer_config.get("chat_template"), "tokenizer_config.json")
    for file in _PROCESSOR_CONFIGS:
        templates = templates or _by_name((source.read_json(file) or {}).get("chat_template"), file)
    return templates


def chosen_template(choice: object, stored: Mapping[str, str], source: Source) -> str:
    """It is compiled now, so that a syntax error is reported before the weights load."""
    if not isinstance(choice, str | os.PathLike):
        raise SashError(f"chat_template must be text or a path, not {type(choice).__name__}")
    if isinstance(choice, str) and ("{{" in choice or "{%" in choice):
        text = choice
    elif choice in stored:
        text = stored[str(choice)]
    else:
        path = Path(choice).expanduser()
        if str(choice).isidentifier() and not path.exists():
            path = source.find(_NAMED_TEMPLATE.format(choice)) or path
        text = _read(
            path,
            "chat_template is neither Jinja, nor a readable file, nor one of the model's "
            f"templates ({', '.join(stored) or 'it has none'})",
        )
    return ChatTemplate(text, {}).source


def _read(path: Path, refusal: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SashError(f"{refusal}: {error}") from error


def _by_name(stored: Any, file: str) -> dict[str, str]:
    match stored:
        case None | "":
            return {}
        case str(text):
            return {"default": text}
        case {**named} if all(isinstance(text, str) for text in named.values()):
            return {str(name): str(text) for name, text in named.items()}
        case [*entries] if all(
            isinstance(entry, dict) and isinstance(entry.get("name"), str) for entry in entries
        ):
            return _by_name({entry["name"]: entry.get("template") for entry in entries}, file)
    raise SashError(f"in {file}, chat_template must be text, or texts by name")
