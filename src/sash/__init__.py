"""Exact, fast inference for sliding-window and hybrid local/global language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from sash.errors import SashError
from sash.patterns import Chunked, Fixed, Longformer, Strided
from sash.window import Window

if TYPE_CHECKING:
    from sash import hf
    from sash.cache.rolling import RollingCache
    from sash.kernels.attention import attention
    from sash.llm import LLM

__all__ = [
    "LLM",
    "Chunked",
    "Fixed",
    "Longformer",
    "RollingCache",
    "SashError",
    "Strided",
    "Window",
    "attention",
    "hf",
]

# These load torch, so they are imported on first use.
_HOMES = {
    "LLM": "sash.llm",
    "RollingCache": "sash.cache.rolling",
    "attention": "sash.kernels.attention",
}


def __getattr__(name: str) -> object:
    if name == "hf":
        return import_module("sash.hf")
    if name not in _HOMES:
        raise AttributeError(f"module 'sash' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value
