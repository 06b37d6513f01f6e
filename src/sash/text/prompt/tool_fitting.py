"""Rewrites tool definitions so that the template renders them with all of their parameters."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sash.text.prompt.capabilities import Capabilities
from sash.text.reply.syntax import MAYBE, CallSyntax

Tool = Mapping[str, Any]

# How a model is asked to write a call where its template has no way that Sash can parse. Many
# models have met these tags in training. Small ones often leave them out of a reply's first call.
_OPENER, _CLOSER = '<tool_call>{"name": "', f"}}{MAYBE}</tool_call>{MAYBE}"
DESCRIBED_CALLS = CallSyntax(
    before='{"name": "',
    middle='", "arguments": ',
    between=f"{_CLOSER}\n{_OPENER}",
    after=_CLOSER,
    after_text=_OPENER,
    ends_reply=True,
)

_LABEL = "sashlabel{}x"
_NO_PARAMETERS = {"type": "object", "properties": {}}


def described_call(name: str, arguments: str) -> str:
    return _OPENER + name + DESCRIBED_CALLS.middle + arguments + _CLOSER.replace(MAYBE, "")


def fit_tools(tools: Sequence[Tool], can: Capabilities) -> list[Tool]:
    fitted = [_with_function(tool, _without_nulls(tool["function"])) for tool in tools]
    if not fitted or not can.lists_tools:
        return fitted
    if not can.renders(fitted):
        fitted = [
            next((form for form in _simpler_forms(tool) if can.renders([form])), tool)
            for tool in fitted
        ]
    return list(_with_lost_parameters(fitted, can))


def _without_nulls(function: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in function.items() if value is not None}


def _simpler_forms(tool: Tool) -> Iterator[Tool]:
    """Yields the tool, then ever simpler forms of it for templates that fail on the original."""
    yield tool
    function = {"name": "", "description": "", "parameters": _NO_PARAMETERS, **tool["function"]}
    yield _with_function(tool, function)
    yield _with_function(tool, _with_schema_described(function) | {"parameters": _NO_PARAMETERS})


def _with_lost_parameters(tools: list[Tool], can: Capabilities) -> Iterator[Tool]:
    """Appends a tool's JSON schema to its description if the template drops part of it.

    Templates that print schemas in a custom notation do not follow `$ref` or `anyOf`. The grammar
    would then require keys that the model has never seen.
    """
    owners: list[int] = []  # for each label (a key or an enum value), the index of its tool

    def label(index: int) -> str:
        owners.append(index)
        return _LABEL.format(len(owners) - 1)

    def labelled(value: Any, index: int) -> Any:
        if isinstance(value, list):
            return [labelled(item, index) for item in value]
        if not isinstance(value, dict):
            return value
        schema = dict(value)
        if isinstance(choices := schema.get("enum"), list):
            schema["enum"] = [
                label(index) if isinstance(choice, str) else choice for choice in choices
            ]
        named = schema.pop("properties") if isinstance(schema.get("properties"), dict) else None
        schema = {key: labelled(item, index) for key, item in schema.items()}
        if named is not None:
            # A name that the template omits is dropped here, so that its label is missed too.
            labels = {key: label(index) for key in named}
            shown = (key for key in named if key not in can.hidden_parameters)
            schema["properties"] = {labels[key]: labelled(named[key], index) for key in shown}
        return schema

    text = can.renders([labelled(tool, index) for index, tool in enumerate(tools)])
    found = set(map(int, re.findall(_LABEL.format("([0-9]+)"), text)))
    lossy = {index for number, index in enumerate(owners) if text and number not in found}
    for index, tool in enumerate(tools):
        if index in lossy and "parameters" in tool["function"]:
            tool = _with_function(tool, _with_schema_described(tool["function"]))
        yield tool


def _with_schema_described(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = json.dumps(function["parameters"], ensure_ascii=False)
    description = f"{function.get('description', '')} Its parameters have this schema: {schema}"
    return {**function, "description": description.lstrip()}


def _with_function(tool: Tool, function: Mapping[str, Any]) -> Tool:
    return {**tool, "function": function}
