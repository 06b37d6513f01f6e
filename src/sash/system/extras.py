"""The optional packages. What needs one that is missing names the command that installs it."""

from collections.abc import Sequence
from importlib.util import find_spec

from sash.errors import SashError

_MODULES = {
    "torch": ["torch"],
    "hf": ["torch", "transformers"],
    "plot": ["matplotlib"],
    "ray": ["ray"],
}


class MissingExtra(SashError, ImportError):
    pass


def why_missing(extra: str, modules: Sequence[str] = ()) -> str | None:
    """Imports nothing. `modules` replaces those that most uses of the extra need."""
    for module in modules or _MODULES[extra]:
        if not find_spec(module):
            return f"{module} is not installed; in Sash's folder, run pip install '.[{extra}]'"
    return None


def require(extra: str, purpose: str, modules: Sequence[str] = ()) -> None:
    if cause := why_missing(extra, modules):
        raise MissingExtra(f"{purpose} needs the extra {extra}: {cause}")
