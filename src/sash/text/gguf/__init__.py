"""The tokenizer, chat templates and generation defaults in a GGUF file's metadata."""

from sash.text.gguf.generation import generation_config
from sash.text.gguf.templates import find_templates
from sash.text.gguf.vocabulary import find_vocabulary

__all__ = ["find_templates", "find_vocabulary", "generation_config"]
