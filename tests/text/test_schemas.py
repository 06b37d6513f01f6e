"""The grammar of a schema admits the values that fit it, in any order of keys, and no others."""

import json
import pickle
import random
from dataclasses import replace
from itertools import permutations

import pytest

import sash
from chatting import WEATHER, Banned, called, reply_to, tool, user
from styles import STYLES

# Skipped on a GPU machine that has only torch's own packages.
jsonschema = pytest.importorskip("jsonschema")
pytest.importorskip("llguidance")

USER = [user("a")]
NOTATIONS = ["qwen", "gemma4", "olmo", "xml"]
INTEGER = {"type": "integer"}
RANGE = {"type": "object", "properties": {"last": INTEGER, "start": INTEGER}}


def comes_back(llm, text, schema, **options):
    try:
        return reply_to(llm, USER, text + "</s>", json_schema=schema, **options).text == text
    except Banned:
        return False


def passes_as_argument(llm, style, value, schema, strict=True):
    parameters = {"properties": {"v": {"$ref": "#/$defs/v"}}, "required": ["v"]}
    definition = json.loads(json.dumps(schema).replace('"#', '"#/$defs/v'))
    tools = [tool("f", parameters | {"$defs": {"v": definition}}, strict=strict)]
    reply = STYLES[style].write("so" * (style == "olmo"), "", [("f", {"v": value})])
    try:
        return called(reply_to(llm, USER, reply + "</s>", tools=tools)) == [("f", {"v": value})]
    except Banned:
        return False


def test_any_draw_obeys_the_schema(path, load):
    outputs = load("phi").generate_many([[5], [6], [7]], json_schema=WEATHER, temperature=2, seed=0)
    for out in outputs:
        jsonschema.validate(json.loads(out.text), WEATHER)
        assert out.finish_reason == "stop"


@pytest.mark.parametrize("closed", [{}, {"additionalProperties": False}, {"required": ["last"]}])
def test_optional_keys_come_in_any_order_at_every_depth(load, closed):
    inner, value = RANGE | closed, {"start": 2, "last": 9}
    nested = {
        "properties": {"a": {"items": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/r"}]}}},
        "$defs": {"r": {"allOf": [inner]}},
    }
    for style in NOTATIONS:
        llm = load(style)
        assert passes_as_argument(llm, style, value, inner)
        assert passes_as_argument(llm, style, {"a": [value]}, nested)
        reply = STYLES[style].write("so" * (style == "olmo"), "", [("f", value)])
        assert called(reply_to(llm, USER, reply + "</s>", tools=[tool("f", inner)])) == [
            ("f", value)
        ]
    assert comes_back(load("phi"), json.dumps(value), inner)
    assert not comes_back(load("phi"), '{"last": 2, "last": 9}', inner)


def test_keys_that_are_all_required_keep_the_schema_s_order(load):
    llm, schema = load("phi"), RANGE | {"required": ["start", "last"]}
    assert comes_back(llm, '{"last": 9, "start": 2, "more": 1}', schema)
    assert not comes_back(llm, '{"start": 2, "last": 9}', schema)


@pytest.mark.parametrize("required", [0, 3, 70])
def test_an_object_may_have_more_keys_than_a_rule_has_bits(load, required):
    llm, keys = load("phi"), [f"k{number}" for number in range(300)]
    schema = {"properties": dict.fromkeys(keys, INTEGER), "required": keys[:required]}
    value = dict.fromkeys([keys[-1], *keys[:required], keys[100], keys[80]], 1)
    assert comes_back(llm, json.dumps(value), schema | {"additionalProperties": False})
    assert comes_back(llm, "{}", schema) == (not required)


def test_a_model_keeps_its_own_spelling_of_json(load):
    llm, value = load("phi"), {"a": [1.5e-7, {"b": "é/<b>😀"}], "c": {}}
    for layout in (
        {"separators": (",", ":")},
        {"indent": 4},
        {"indent": "\t", "ensure_ascii": False},
    ):
        assert comes_back(llm, json.dumps(value, **layout), {"type": "object"})
    assert comes_back(llm, '"a\\/b"', {"type": "string"})
    assert not comes_back(llm, "{" + " " * 100 + "}", {})


@pytest.mark.parametrize(
    ("style", "value", "schema"),
    [
        ("qwen", 1e-05, {"type": "number", "exclusiveMinimum": 0}),
        ("qwen", 1, {"enum": [0.5, 1.0]}),
        ("qwen", None, {"type": "string", "nullable": True}),
        ("qwen", {"C:\\a": 1}, RANGE),
        ("gemma4", {"#text": 1, "a b": 2}, {"properties": {"#text": INTEGER}}),
        ("xml", ["a</parameter>b"], {"type": "array"}),
    ],
)
def test_unusual_arguments_pass(load, style, value, schema):
    assert passes_as_argument(load(style), style, value, schema, strict=False)


def test_a_bare_key_has_no_twin_with_a_space(load):
    reply = '<|tool_call>call:f{last :<|"|>a<|"|>}<tool_call|></s>'
    with pytest.raises(Banned):
        reply_to(load("gemma4"), USER, reply, tools=[tool("f", RANGE)])


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
CLOSED = {"type": "object", "additionalProperties": False}
# For each schema, some of these values are valid and some are not.
VALUES = [
    *(None, True, 0, 3, -2, 2.5, "", "a", "abc", "b1", "é\n", [], [1], [1, 2, 3], ["a", 1], [[]]),
    *({}, {"a": 1}, {"a": "x"}, {"b": 1}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "x1": 3}),
    *({"x1": 1}, {"kids": [{"kids": []}]}, {"kids": [1]}, {"k": "p", "a": 1}, {"k": "q", "a": 1}),
]
AB = {"properties": {"a": INTEGER, "b": INTEGER}}
SCHEMAS = [
    {"type": ["integer", "null"], "minimum": 1},
    {"type": "number", "exclusiveMaximum": 3, "multipleOf": 0.5},
    {"type": "string", "minLength": 1, "maxLength": 2},
    {"type": "string", "pattern": "^a$|[0-9]"},
    {"enum": ["a", "", 3, None, [1], {"a": 1}]},
    {"enum": ["a", "abc", 0, 3], "minLength": 2, "maximum": 1},
    {"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2},
    {"type": "array", "prefixItems": [{"type": "string"}, INTEGER], "items": False},
    {"type": "array", "prefixItems": [INTEGER], "items": INTEGER, "minItems": 3},
    TREE,
    CLOSED | AB | {"minProperties": 1, "maxProperties": 1},
    {"type": "object", "required": ["b"], "minProperties": 2, "maxProperties": 2} | AB,
    CLOSED | AB | {"patternProperties": {"^x": INTEGER}},
    {"type": "object", "additionalProperties": INTEGER, "maxProperties": 1},
    {"type": "object", "properties": {"a": False}},
    {"type": "object", "properties": {"a": INTEGER}, "minProperties": 3},
    CLOSED | AB | {"maxProperties": 0},
    {"type": "object", "allOf": [AB, {"required": ["a"]}, {"properties": {"a": {"minimum": 1}}}]},
    {"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]} | AB,
    {
        "type": "object",
        "required": ["k"],
        "properties": {"k": {"enum": ["p", "q"]}},
        "oneOf": [
            {"properties": {"k": {"const": "p"}, "a": INTEGER}},
            {"properties": {"k": {"const": "q"}, "a": {"type": "string"}}},
        ],
    },
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_the_grammar_agrees_with_a_validator(load, schema):
    llms, validator = (
        {style: load(style) for style in NOTATIONS},
        jsonschema.Draft202012Validator(schema),
    )
    assert 0 < sum(map(validator.is_valid, VALUES)) < len(VALUES)
    for value in VALUES:
        orders = map(dict, permutations(value.items())) if isinstance(value, dict) else [value]
        for ordered in orders:
            text = json.dumps(ordered, ensure_ascii=False)
            assert comes_back(llms["qwen"], text, schema) == validator.is_valid(value), ordered
        style = random.Random(repr((schema, value))).choice(NOTATIONS[1:])
        assert passes_as_argument(llms[style], style, value, schema) == validator.is_valid(value), (
            style,
            value,
        )


def chain(length, link):
    definitions = {f"d{n}": link(f"#/$defs/d{n + 1}") for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": INTEGER}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "nonsense"}, "schema cannot be enforced: type cannot be"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "file:///etc/passwd"}, "is not inside the schema"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "pattern": "(?=a)"}, "schema cannot be enforced"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"properties": 3}, "properties cannot be 3"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(load, schema, message):
    llm = load("phi")
    with pytest.raises(sash.SashError, match=message):
        llm.chat(USER, json_schema=schema)
    nested = {"properties": {"a": schema, "b": INTEGER}}
    assert comes_back(llm, '{"b": 1}', nested, strict_schema=False)
    assert not comes_back(llm, '{"b": "a"}', nested, strict_schema=False)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ([1], "must be a JSON object"),
        ({"const": float("nan")}, "must be a JSON object"),
        ({"enum": ["a" * 300_000]}, "the limit is 262,144"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value fits it"),
        (chain(3000, lambda target: {"$ref": target}), "more than 256"),
        (chain(3000, lambda target: {"items": {"$ref": target}}), "nest too deeply"),
        (
            {
                "allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(30)],
                "type": "null",
            },
            "expands",
        ),
    ],
    ids=range(7),
)
def test_impossible_schemas_are_refused(load, schema, message):
    with pytest.raises(sash.SashError, match=message):
        load("phi").chat(USER, json_schema=schema, strict_schema=False)


@pytest.mark.parametrize("divisor", [10**9, 1234.567, 1e30])
def test_a_divisor_with_too_many_remainders_is_not_compiled(load, divisor):
    llm, schema = load("qwen"), {"type": "number", "minimum": 5, "multipleOf": divisor}
    with pytest.raises(sash.SashError, match="without its point, is over 100,000"):
        llm.generate("a", json_schema=schema)
    out = llm.generate("a", json_schema=schema, strict_schema=False, max_tokens=3)
    assert out.text.strip()[0].isdigit()


@pytest.mark.parametrize("keyword", ["multipleOf", "minimum", "maxLength", "maxItems"])
def test_a_boolean_is_not_a_number(load, keyword):
    with pytest.raises(sash.SashError, match=f"{keyword} cannot be false"):
        load("qwen").generate("a", json_schema={keyword: False})


def test_draft_4_s_exclusive_bounds_are_booleans(load):
    schema = {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 2}
    assert json.loads(load("qwen").generate("a", json_schema=schema).text) == 2


def test_a_grammar_that_a_worker_sends_again_is_not_compiled_again(load, monkeypatch):
    import llguidance

    llm, compiled, real = load("qwen"), [], llguidance.LLMatcher
    (request,) = llm.inputs.text(["a"], {"json_schema": RANGE})
    monkeypatch.setattr(
        llguidance, "LLMatcher", lambda *a, **k: compiled.append(a) or real(*a, **k)
    )
    for salt, count in (("ours", 1), ("ours", 1), ("theirs", 2), ("ours", 2)):
        llm.engine.validated(replace(pickle.loads(pickle.dumps(request)), salt=salt))
        assert len(compiled) == count
