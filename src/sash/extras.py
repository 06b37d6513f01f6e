"""The optional packages. What needs one that is missing names the command that installs it."""

from importlib.util import find_spec

from sash.errors import SashError

_MODULES = {"torch": ["torch"], "hf": ["torch", "transformers"], "ray": ["ray"]}


class MissingExtra(SashError, ImportError):
    pass


def why_missing(extra: str) -> str | None:
    """Imports nothing."""
    if absent := [module for module in _MODULES[extra] if not find_spec(module)]:
        return f"{absent[0]} is not installed; in Sash's folder, run pip install '.[{extra}]'"
    return None


def require(extra: str, purpose: str) -> None:
    if cause := why_missing(extra):
        raise MissingExtra(f"{purpose} needs the extra {extra}: {cause}")
