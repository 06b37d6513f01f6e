"""Normalizes a JSON schema: resolves `$ref`, merges `allOf` and checks the keywords."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any
from urllib.parse import unquote

import regex

from sash.errors import SashError
from sash.text.grammar.custom import KEYWORD

Schema = Mapping[str, Any] | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")

_COUNT_KEYWORDS = (
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
)
# The keywords that are enforced, and the Python types that their values must have.
_KEYWORD_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(_COUNT_KEYWORDS, (int, float)),
    **dict.fromkeys(NUMBER_KEYWORDS, (int, float)),
    **dict.fromkeys(("pattern", "format"), str),
    **dict.fromkeys(("enum", "required", "prefixItems"), list),
    **dict.fromkeys(("properties", "patternProperties", KEYWORD), dict),
    **dict.fromkeys(("additionalProperties", "additionalItems"), (dict, bool)),
    "items": (dict, bool, list),
    "type": (str, list),
    "const": object,
}
_UNENFORCEABLE = """$dynamicRef $recursiveRef contains dependencies dependentRequired
    dependentSchemas if not propertyNames unevaluatedItems unevaluatedProperties
    uniqueItems""".split()
_MAX_REFERENCES = 256  # followed for one value
_MAX_ONE_OF_OPTIONS = 256  # bounded because the options are compared pairwise
_MATCH_SECONDS = 0.1


@dataclass(frozen=True)
class Conjunction:
    """A value is valid if it satisfies all `parts`, and one option from each of `choices`."""

    parts: tuple[Mapping[str, Any], ...] = ()
    choices: tuple[list[Schema], ...] = ()

    @property
    def identity(self) -> tuple[int, ...]:
        """Equal for the same schema objects, so that recursion through a reference ends."""
        return tuple(map(id, (*self.parts, *self.choices)))

    def all_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def bounds(self, what: str) -> tuple[int, int | None]:
        """The tightest `min<what>` and `max<what>`, for "Length", "Items" or "Properties"."""
        least, most = (list(map(int, self.all_of(end + what))) for end in ("min", "max"))
        return max([0, *least]), min(most, default=None)

    def types(self) -> list[str]:
        types = set(TYPES)
        for given in self.all_of("type"):
            names = {given} if isinstance(given, str) else set(given)
            types &= names | ({"integer"} if "number" in names else set())
        return [name for name in TYPES if name in types]

    def constants(self) -> list[Any] | None:
        """The values that `enum` and `const` allow, or None if neither keyword is present."""
        lists = [*self.all_of("enum"), *([value] for value in self.all_of("const"))]
        if not lists:
            return None
        types, others = self.types(), [set(map(_canonical, values)) for values in lists[1:]]
        return [
            value
            for value in lists[0]
            if type_of(value) in types and all(_canonical(value) in other for other in others)
        ]

    def keys(self) -> dict[str, bool]:
        """The named properties, in order, and whether each is required."""
        named = [key for properties in self.all_of("properties") for key in properties]
        required = [key for names in self.all_of("required") for key in names]
        return dict.fromkeys(named, False) | dict.fromkeys(required, True)

    def key_patterns(self) -> list[str]:
        return list(
            dict.fromkeys(key for patterns in self.all_of("patternProperties") for key in patterns)
        )

    def of_key(self, key: str) -> Iterator[Schema]:
        for part in self.parts:
            patterns = part.get("patternProperties", {})
            schemas = [schema for pattern, schema in patterns.items() if _matches(pattern, key)]
            if key in part.get("properties", ()):
                schemas.append(part["properties"][key])
            yield from schemas or [part.get("additionalProperties", True)]

    def of_other_keys(self, pattern: str | None = None) -> Iterator[Schema]:
        """The schemas for unnamed keys that match `pattern` or, given None, match no pattern."""
        for part in self.parts:
            additional = part.get("additionalProperties", True)
            yield part.get("patternProperties", {}).get(pattern, additional)

    def prefix_length(self) -> int:
        return max((len(_items(part)[0]) for part in self.parts), default=0)

    def of_item(self, index: int) -> Iterator[Schema]:
        for prefix, rest in map(_items, self.parts):
            yield prefix[index] if index < len(prefix) else rest


@dataclass(frozen=True)
class _Outline:
    """Enough of a schema to tell it from another by a type, a constant or a discriminating key."""

    types: set[str]
    constants: set[str] | None
    required: Mapping[str, "_Outline"]

    def may_overlap(self, other: "_Outline") -> bool:
        if self.constants is not None and other.constants is not None:
            return not self.constants.isdisjoint(other.constants)
        if (types := self.types & other.types) != {"object"}:
            return bool(types)
        shared = self.required.keys() & other.required.keys()
        return all(self.required[key].may_overlap(other.required[key]) for key in shared)


class SchemaDocument:
    """The root schema being compiled. One instance is reused for a request's schemas in turn."""

    def __init__(self) -> None:
        self.strict = True
        self._anchors: dict[str, Any] = {}
        self._one_ofs: set[int] = set()  # the id() of each oneOf's list of options
        # Keyed by id(schema). The schema is kept alive too, so that its id is not reused.
        self._parts: dict[int, tuple[Schema, Mapping[str, Any]]] = {}

    def open(self, root: Mapping[str, Any], strict: bool) -> None:
        """Starts on a new root. Unless `strict`, keywords that cannot be enforced are ignored."""
        self.strict, self._anchors = strict, {"": root}
        self._find_anchors(root)

    def cannot_enforce(self, cause: str) -> None:
        if self.strict:
            raise SashError(cause)

    def conjoin(self, schemas: Iterable[Schema], base: Conjunction) -> Conjunction | None:
        """The conjunction of `base` and `schemas`, or None if one of them is `false`."""
        parts, choices = list(base.parts), list(base.choices)
        pending, seen, references = list(schemas)[::-1], set(), 0
        while pending:
            if (schema := pending.pop()) is False:
                return None
            if schema is True or id(schema) in seen:
                continue
            if not isinstance(schema, Mapping):
                self.cannot_enforce(f"{json.dumps(schema)[:40]} is not a schema")
                continue
            seen.add(id(schema))
            if (part := self._enforced_part(schema)) and not any(
                part is existing for existing in parts
            ):
                parts.append(part)
            pending += self._options(schema, "allOf")[::-1]
            choices += filter(None, (self._options(schema, key) for key in ("anyOf", "oneOf")))
            self._one_ofs.add(id(schema.get("oneOf")))
            if "$ref" in schema:
                if (references := references + 1) > _MAX_REFERENCES:
                    raise SashError(f"a value has a chain of more than {_MAX_REFERENCES} $refs")
                pending.append(self._resolve(schema["$ref"]))
        return Conjunction(tuple(parts), tuple({id(choice): choice for choice in choices}.values()))

    def check_exclusive(self, options: list[Schema], base: Conjunction) -> None:
        """`oneOf` is compiled as `anyOf`, which is the same only if no value fits two options."""
        if not self.strict or id(options) not in self._one_ofs:
            return
        if len(options) > _MAX_ONE_OF_OPTIONS:
            raise SashError(f"a strict oneOf may have {_MAX_ONE_OF_OPTIONS} options; use anyOf")
        outlines = [self._outline([option], base, depth=2) for option in options]
        if any(first.may_overlap(second) for first, second in combinations(outlines, 2)):
            raise SashError("the options of a oneOf may overlap; use anyOf")

    def _outline(self, schemas: Iterable[Schema], base: Conjunction, depth: int) -> _Outline:
        if (schema := self.conjoin(schemas, base)) is None:
            return _Outline(set(), None, {})
        constants = schema.constants()
        required = [key for key, is_required in schema.keys().items() if is_required and depth]
        return _Outline(
            set(schema.types()),
            None if constants is None else set(map(_canonical, constants)),
            {key: self._outline(schema.of_key(key), Conjunction(), depth - 1) for key in required},
        )

    def _options(self, schema: Mapping[str, Any], keyword: str) -> list[Schema]:
        if isinstance(options := schema.get(keyword, []), list):
            return options
        self.cannot_enforce(f"{keyword} must be a list")
        return []

    def _enforced_part(self, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        if id(schema) not in self._parts:
            for keyword in _UNENFORCEABLE:
                trivial = {"uniqueItems": False, "propertyNames": {"type": "string"}}
                if keyword in schema and schema[keyword] != trivial.get(keyword, ...):
                    self.cannot_enforce(f"no grammar can express {keyword}")
            part = {}
            for keyword in _KEYWORD_TYPES.keys() & schema.keys():
                if _is_valid(keyword, schema[keyword]):
                    part[keyword] = schema[keyword]
                else:
                    self.cannot_enforce(f"{keyword} cannot be {json.dumps(schema[keyword])[:40]}")
            if schema.get("nullable") is True and not self.strict:  # OpenAPI's spelling
                part["type"] = [*Conjunction((part,)).types(), "null"]
            self._parts[id(schema)] = schema, part
        return self._parts[id(schema)][1]

    def _resolve(self, reference: object) -> Any:
        base, _, fragment = unquote(str(reference)).partition("#")
        try:
            if fragment and not fragment.startswith("/"):
                return self._anchors[f"#{fragment}"]
            target = self._anchors[base]
            for step in fragment.split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            self.cannot_enforce(f"the $ref {str(reference)[:80]} is not inside the schema")
            return True
        return target

    def _find_anchors(self, value: object) -> None:
        if isinstance(value, dict):
            for keyword, prefix in (("$id", ""), ("$anchor", "#")):
                if isinstance(name := value.get(keyword), str):
                    self._anchors.setdefault(prefix + name.removesuffix("#"), value)
            value = list(value.values())
        for inner in value if isinstance(value, list) else ():
            self._find_anchors(inner)


def type_of(value: object) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int() | float():
            return "integer" if value % 1 == 0 else "number"
        case str():
            return "string"
    return "array" if isinstance(value, list) else "object"


def _is_valid(keyword: str, value: Any) -> bool:
    if isinstance(value, bool) and keyword in (*NUMBER_KEYWORDS, *_COUNT_KEYWORDS):
        return keyword.startswith("exclusive")  # as in draft 4; otherwise it is no number
    has_type = isinstance(value, _KEYWORD_TYPES[keyword])
    if not has_type:
        return False
    if keyword == "type":
        return all(name in TYPES for name in ([value] if isinstance(value, str) else value))
    if keyword == "required":
        return all(isinstance(key, str) for key in value)
    return keyword not in _COUNT_KEYWORDS or value >= 0


def _items(part: Mapping[str, Any]) -> tuple[list[Schema], Schema]:
    """The schemas of the prefix items and of the rest, in new or old JSON Schema drafts."""
    if isinstance(items := part.get("items", True), list):
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items


def _matches(pattern: str, key: str) -> bool:
    try:
        return bool(regex.search(pattern, key, timeout=_MATCH_SECONDS))
    except regex.error:
        return False  # an invalid pattern is refused or ignored when its lexeme is built
    except TimeoutError as error:
        raise SashError(f"the pattern {pattern[:80]} takes too long to match") from error


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)
