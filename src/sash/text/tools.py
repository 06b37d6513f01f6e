"""Validates a request's `tools` and `tool_choice`, given in OpenAI's format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sash.errors import SashError
from sash.text.grammar.custom import KEYWORD
from sash.text.prompt.messages import plain_data
from sash.text.reply.syntax import NAME_CHARACTERS


@dataclass(frozen=True)
class Tools:
    listed: list[Mapping[str, Any]] = field(default_factory=list)  # every tool, for the prompt
    # The functions that `tool_choice` allows, by name.
    callable: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    required: bool = False
    several: bool = True  # whether a reply may have more than one call


def read_tools(given: object, choice: object, parallel: object) -> Tools:
    if not isinstance(given, list | tuple | None):
        raise SashError("tools must be a list")
    listed = [plain_data(tool, f"tool {index}") for index, tool in enumerate(given or ())]
    functions = {}
    for index, tool in enumerate(listed):
        if (name := _name_of(tool, f"tool {index}")) in functions:
            raise SashError(f"two tools are named {name}")
        functions[name] = tool["function"]

    several = parallel is not False
    match choice or "auto":
        case "none":
            names, mode = [], "auto"
        case "auto" | "required" as mode:
            names = list(functions)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]},
        }:
            names = [_name_of(tool, "an allowed tool") for tool in allowed]
        case {"type": "function"}:
            names, mode, several = [_name_of(choice, "tool_choice")], "required", False
        case _:
            raise SashError("tool_choice must be none, auto, required, a function or allowed_tools")
    if unknown := set(names) - set(functions):
        raise SashError(f"tool_choice names {min(unknown)}, which is not among the tools")
    if mode == "required" and not names:
        raise SashError("tool_choice requires a call, and there are no tools")
    return Tools(
        _without_grammars(listed),
        {name: functions[name] for name in names},
        mode == "required",
        several,
    )


def parameters_of(function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise SashError("its parameters must be the schema of an object")
    return {**parameters, "type": "object"}


def _without_grammars(value: Any) -> Any:
    """A custom tool's grammar is for the sampler. The model reads it in the description."""
    if isinstance(value, dict):
        return {key: _without_grammars(item) for key, item in value.items() if key != KEYWORD}
    return list(map(_without_grammars, value)) if isinstance(value, list) else value


def _name_of(tool: object, what: str) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if re.fullmatch(
            f"[{NAME_CHARACTERS}]+", name
        ):
            return name
    raise SashError(
        f'{what} must be {{"type": "function", "function": {{"name": ...}}}}, '
        "with a name of letters, digits, dots, dashes and underscores"
    )
