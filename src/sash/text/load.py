"""Finds a checkpoint's tokenizer and chat templates, with the help of transformers."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sash.errors import SashError
from sash.model.source import Source
from sash.text.prompt.template import ChatTemplate
from sash.text.tokenizer import Tokenizer

_LEGACY_VOCABULARIES = (
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
)
_TOKENIZER_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_NAMED_TEMPLATE = "additional_chat_templates/{}.jinja"
_PROCESSOR_CONFIGS = ("processor_config.json", "chat_template.json")


def load_tokenizer(
    source: Source, chat_template: str | os.PathLike[str] | None = None
) -> Tokenizer | None:
    """Returns None if the model has no tokenizer.

    `chat_template` is Jinja source, the path of a Jinja file, or the name of one of the
    checkpoint's templates.
    """
    if not source.find("tokenizer.json"):
        # A list, so that `any` cannot stop before every file has been downloaded.
        if not any([*map(source.find, _LEGACY_VOCABULARIES)]):
            if chat_template is not None:
                raise SashError(f"chat_template needs a tokenizer, and {source.name} has none")
            return None
        _check_sentencepiece(source)
    for name in (*_TOKENIZER_CONFIGS, _NAMED_TEMPLATE.format("tool_use")):
        source.find(name)
    from transformers import AutoTokenizer  # imported late because it takes a second

    try:
        # mistral-common's tokenizer, which transformers prefers if it can, has no Jinja template.
        loaded = AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=False, mistral_format=False
        )
        backend = loaded.backend_tokenizer
    except Exception as error:  # the tokenizers library raises plain Exception
        raise SashError(f"cannot load the tokenizer of {source.name}: {error}") from error

    templates = _by_name(loaded.chat_template) or _processor_templates(source)
    if chat_template is not None:
        templates = {"default": _chosen_template(chat_template, templates, source)}
        # Compile it now, so that a syntax error is reported before the weights load.
        ChatTemplate(templates["default"], {})
    return Tokenizer(backend, loaded.special_tokens_map, templates)


def _check_sentencepiece(source: Source) -> None:
    if source.find("tokenizer.model") and not source.find("vocab.json"):
        needed = ("sentencepiece", "google", "google.protobuf")
        if not all(map(find_spec, needed)):
            raise SashError(
                f"{source.name} has its vocabulary only as tokenizer.model, which needs the extra "
                "hf (sentencepiece and protobuf); in Sash's folder, run pip install '.[hf]'"
            )


def _processor_templates(source: Source) -> dict[str, str]:
    """A multimodal checkpoint may store its template only in the processor's config."""
    for filename in _PROCESSOR_CONFIGS:
        if templates := _by_name((source.read_json(filename) or {}).get("chat_template")):
            return templates
    return {}


def _by_name(stored: Any) -> dict[str, str]:
    match stored:
        case None | "":
            return {}
        case str(text):
            return {"default": text}
        case {**named} if all(isinstance(text, str) for text in named.values()):
            return {str(name): str(text) for name, text in named.items()}
        case [*entries] if all(isinstance(entry, dict) for entry in entries):
            return _by_name({entry.get("name"): entry.get("template") for entry in entries})
    raise SashError("the checkpoint's chat_template must be text, or texts by name")


def _chosen_template(choice: object, stored: dict[str, str], source: Source) -> str:
    if not isinstance(choice, str | os.PathLike):
        raise SashError(f"chat_template must be text or a path, not {type(choice).__name__}")
    if isinstance(choice, str) and ("{{" in choice or "{%" in choice):
        return choice
    if choice in stored:
        return stored[str(choice)]
    path = Path(choice).expanduser()
    if str(choice).isidentifier() and not path.exists():
        path = source.find(_NAMED_TEMPLATE.format(choice)) or path
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SashError(
            "chat_template is neither Jinja, nor a readable file, nor one of the model's "
            f"templates ({', '.join(stored) or 'it has none'}): {error}"
        ) from error
