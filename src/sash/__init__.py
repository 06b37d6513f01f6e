"""Exact, fast inference for sliding-window and hybrid local/global language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from sash.errors import SashError
from sash.patterns import Chunked, Fixed, Longformer, Strided
from sash.system.extras import require
from sash.window import Window

if TYPE_CHECKING:
    from sash import hf
    from sash.cache.rolling import RollingCache
    from sash.encoder import Encoder
    from sash.kernels.attention import attention
    from sash.llm import LLM

__all__ = [
    "LLM",
    "Chunked",
    "Encoder",
    "Fixed",
    "Longformer",
    "RollingCache",
    "SashError",
    "Strided",
    "Window",
    "attention",
    "hf",
]

# Imported on first use. Each has its module, and the extra that it needs.
_HOMES = {
    "Encoder": ("sash.encoder", None),
    "LLM": ("sash.llm", None),
    "RollingCache": ("sash.cache.rolling", "torch"),
    "attention": ("sash.kernels.attention", "torch"),
}


def __getattr__(name: str) -> object:
    if name == "hf":
        return import_module("sash.hf")
    if name not in _HOMES:
        raise AttributeError(f"module 'sash' has no attribute {name!r}")
    module, extra = _HOMES[name]
    if extra:
        require(extra, f"sash.{name}")
    value = globals()[name] = getattr(import_module(module), name)
    return value
