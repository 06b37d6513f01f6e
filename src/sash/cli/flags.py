"""Makes a command's flags from the fields of `EngineConfig` and `SamplingParams`."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from typing import Annotated, Any, get_args, get_origin

import typer

from sash.cli.sizes import parse_bytes, parse_count
from sash.engine.config import EngineConfig
from sash.engine.options import Option, options_of
from sash.engine.params import SamplingParams
from sash.window import Window

Command = Callable[..., None]
Given = dict[str, Any]  # the flags that are on the command line, by their options' names

_PANELS = {EngineConfig: "Engine", SamplingParams: "Sampling (defaults come from the model)"}


def _streaming_window(text: str) -> Window:
    if not (found := re.fullmatch(r"([0-9]+)\+([0-9]+)", text)) or not int(found[2]):
        raise typer.BadParameter(
            f"give the first tokens and the window to keep, as in 4+1020, not {text}"
        )
    return Window(int(found[2]), first=int(found[1]))


_BYTES = {
    "parser": lambda text: int(text) if text.isdecimal() else parse_bytes(text),
    "metavar": "BYTES",
}
_NAMES = {"temperature": ("--temperature", "--temp")}  # the second is llama.cpp's
_NOTATIONS: dict[str, dict[str, Any]] = {
    "kv_budget": _BYTES,
    "cache_dir_budget": _BYTES,
    "streaming": {"parser": _streaming_window, "metavar": "FIRST+WINDOW"},
    "window": {"parser": parse_count, "metavar": "TOKENS"},
}


def with_flags(
    parameter: str, record: type, only: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Replaces the command's `parameter` by a flag for each of the record's options."""
    options = [
        option
        for option in options_of(record)
        if option.name in (only or [option.name])
        and option.name not in without
        and "no flag" not in option.traits
    ]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**arguments: Any) -> None:
            values = {option.name: arguments.pop(option.name) for option in options}
            given = {name: value for name, value in values.items() if value is not None}
            command(**arguments, **{parameter: given})

        signature = inspect.signature(command)
        others = [p for p in signature.parameters.values() if p.name != parameter]
        flags = [_flag(option, _PANELS[record]) for option in options]
        run.__signature__ = signature.replace(parameters=others + flags)  # type: ignore[attr-defined]
        return run

    return decorate


def _flag(option: Option, panel: str) -> inspect.Parameter:
    repeats = get_origin(option.type) is Sequence
    kind: Any = list.__class_getitem__(get_args(option.type)) if repeats else option.type
    panel = "Options that change the results" if "lossy" in option.traits else panel
    # An annotation's Option takes the flag's names first.
    flag = typer.Option(
        *_NAMES.get(option.name, ()),
        help=option.help,
        rich_help_panel=panel,
        show_default=False,
        **_NOTATIONS.get(option.name, {}),
    )
    annotation = Annotated[kind | None, flag]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
