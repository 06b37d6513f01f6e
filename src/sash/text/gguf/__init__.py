"""The tokenizer and the chat templates in a GGUF file's metadata."""

from sash.text.gguf.templates import find_templates
from sash.text.gguf.vocabulary import find_vocabulary

__all__ = ["find_templates", "find_vocabulary"]
