"""Renders a chat template in Jinja's sandbox, with the globals and filters of transformers."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, Undefined, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from sash.errors import SashError


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, Any]) -> None:
        self.source = source
        try:
            tree = (sandbox := _Sandbox()).parse(source)
            names = [(node.name, node.ctx) for node in tree.find_all(nodes.Name)]
            self._compiled = sandbox.from_string(tree, globals=dict(named_tokens))
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise SashError(f"the chat template is not valid Jinja{line}: {error}") from error
        # The variables that the template reads and never sets.
        self._variables = {name for name, _ in names} - {n for n, use in names if use != "load"}

    def render(self, messages: list[Any], tools: list[Any] | None, /, **variables: Any) -> str:
        variables = {"add_generation_prompt": True, "documents": None, **variables}
        if {"functions", "datetime"} <= self._variables:  # FireFunction's template
            variables["functions"] = _to_json([tool["function"] for tool in tools or ()], indent=4)
            variables["datetime"] = _format_now("%b %d %Y")
        try:
            return self._compiled.render(variables | {"messages": messages, "tools": tools})
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise SashError(f"the chat template refused the messages: {error}") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset("+")

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        self.filters["tojson"] = _to_json
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": _format_now,
            "namespace": _Namespace,
            # Not the class, whose unbound methods would get around the sandbox.
            "dict": lambda *pairs, **items: dict(*pairs, **items),
        }

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Lets `+` join a string and a non-string, as some templates do with an enum's default."""
        if isinstance(left, str) or isinstance(right, str):
            left, right = _as_text(left), _as_text(right)
        return left + right


class _Namespace(Namespace):
    """Refuses names that start with an underscore, since Python treats some as special methods."""

    def __init__(self, /, *pairs: Any, **items: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name}")
        super().__setitem__(name, value)


class _GenerationBlock(Extension):
    """`{% generation %}` marks the text to train on, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _as_text(value: Any) -> Any:
    return value if isinstance(value, str | Undefined) else _to_json(value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, it escapes no HTML and keeps the order of keys."""
    if isinstance(value, Iterator):  # the result of Jinja's `map` or `select`
        value = list(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(layout: str) -> str:
    return datetime.now().strftime(layout)
