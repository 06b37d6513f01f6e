"""A reply comes back as the model wrote it, and its grammar forbids only what the request does."""

import json
import random
import re

import pytest

import sash
from chatting import (
    NOTE_TOOLS,
    TOOLS,
    WEATHER,
    Banned,
    assert_round_trip,
    called,
    reply_to,
    script,
    tool,
    user,
)
from sash.text.grammar.custom import KEYWORD
from styles import STYLES, WITH_TOOLS, XML

# Skipped on a GPU machine that has only torch's own packages.
jsonschema = pytest.importorskip("jsonschema")
pytest.importorskip("llguidance")

USER = [user("a b")]
OSLO = ("weather", {"city": "Oslo"})
NEXT = "<|end|><|start|>assistant"


def written(style, text="", calls=(), reasoning=""):
    spec = STYLES[style]
    # Their prompts open a reasoning block.
    reasoning = reasoning or "so" * (style in ("olmo", "distill"))
    return spec.write(reasoning, text, list(calls)) + ((calls and spec.call_end) or spec.end)


@pytest.mark.parametrize("style", STYLES)
def test_replies_are_parsed_whole_and_reach_the_next_prompt(load, style):
    llm = load(style)
    for seed in range(4):
        assert_round_trip(llm, STYLES[style], random.Random(seed), style != "distill")


@pytest.mark.parametrize("style", WITH_TOOLS)
def test_any_draw_obeys_tool_choice(load, style):
    llm, names = load(style), set()
    # A random model would reason for ever.
    options = {"tools": TOOLS, "temperature": 3, "enable_thinking": False, "max_tokens": 4000}
    options["logit_bias"] = dict.fromkeys(llm.tokenizer.control, 8)
    for seed in range(8):
        out = llm.chat(USER, tool_choice="required", seed=seed, **options)
        assert out.finish_reason == "tool_calls"
        for name, arguments in called(out):
            jsonschema.validate(arguments, WEATHER if name == "weather" else {"const": {}})
            names.add(name)
        assert called(llm.chat(USER, tool_choice=TOOLS[1], seed=seed, **options)) == [("clock", {})]
    assert names == {"weather", "clock"}


@pytest.mark.parametrize("style", WITH_TOOLS)
def test_a_model_may_answer_or_call_but_not_miscall(load, style):
    llm, text = load(style), '{"name": "Ann"} <tool <function= [TOOL'
    for choice in ("auto", "none"):
        out = reply_to(llm, USER, written(style, text), tools=TOOLS, tool_choice=choice)
        assert (out.text, out.tool_calls, out.finish_reason) == (text, [], "stop")
    for calls, options in [
        ([("weather", {"city": "Rome"})], {}),
        ([("weather", {"days": 1})], {}),
        ([OSLO, OSLO], {"parallel_tool_calls": False}),
    ]:
        with pytest.raises(Banned):
            reply_to(llm, USER, written(style, calls=calls), tools=TOOLS, **options)


@pytest.mark.parametrize("style", WITH_TOOLS)
@pytest.mark.parametrize("options", [{"tools": TOOLS[1:]}, {"tools": TOOLS, "tool_choice": "none"}])
def test_a_call_that_is_not_allowed_is_banned_or_stays_text(load, style, options):
    llm, reply = load(style), written(style, calls=[OSLO])
    if style in ("plain tags", "llama"):  # no token marks their calls
        out = reply_to(llm, USER, reply, **options)
        assert (out.text, out.tool_calls) == (reply.rpartition("<")[0], [])
    else:
        with pytest.raises(Banned):
            reply_to(llm, USER, reply, **options)


@pytest.mark.parametrize("style", [name for name in WITH_TOOLS if STYLES[name].text_before_calls])
@pytest.mark.parametrize(
    "choice", ["auto", "required", TOOLS[0]], ids=["auto", "required", "named"]
)
def test_a_preamble_is_content(load, style, choice):
    reply = written(style, "One moment.", [OSLO])
    out = reply_to(load(style), USER, reply, tools=TOOLS, tool_choice=choice)
    assert (out.text, called(out)) == ("One moment.", [OSLO])


@pytest.mark.parametrize("style", ["qwen", "plain tags", "gemma4"])
@pytest.mark.parametrize("preamble", ["No need.<eot>", "x" * 5000], ids=["ends", "rambles"])
def test_a_required_call_follows_a_preamble_that_would_have_none(
    load, monkeypatch, style, preamble
):
    script(monkeypatch, llm := load(style), preamble, insist=False)
    out = llm.chat(USER, tools=TOOLS, tool_choice=TOOLS[1], max_tokens=900)
    assert (out.text, called(out)) == (preamble.removesuffix("<eot>")[:450], [("clock", {})])


@pytest.mark.parametrize("style", WITH_TOOLS)
def test_a_reply_cut_anywhere_gives_text_or_the_start_of_the_same_calls(load, style):
    llm, calls = load(style), [("note_all", {"title": 'é"', "count": 12, "tags": ["a"]}), OSLO]
    reply = written(style, calls=calls)
    whole = reply_to(llm, USER, reply, tools=NOTE_TOOLS)
    for count in range(1, len(whole.tokens), 3):
        out = reply_to(llm, USER, reply, tools=NOTE_TOOLS, max_tokens=count)
        assert out.finish_reason == "length"
        for cut, call in zip(out.tool_calls, whole.tool_calls, strict=False):
            assert cut.name == call.name
            # Cut inside a character or a closing tag.
            if not call.arguments.startswith(cut.arguments):
                with pytest.raises(json.JSONDecodeError):
                    json.loads(cut.arguments)


@pytest.mark.parametrize("style", WITH_TOOLS)
def test_calls_stream_as_they_are_written(load, monkeypatch, style):
    calls = [("note", {"title": "abcdefgh"}), OSLO]
    script(monkeypatch, llm := load(style), written(style, calls=calls))
    stream, deltas = llm.stream_chat(USER, tools=NOTE_TOOLS), []
    stream.on_tool_call = deltas.append
    out = stream.finish()
    assert [(delta.id, delta.name) for delta in deltas if delta.id] == [
        (c.id, c.name) for c in out.tool_calls
    ]
    assert set("abcdefgh") <= {delta.arguments for delta in deltas if delta.index == 0}
    assert len({call.id for call in out.tool_calls}) == 2


@pytest.mark.parametrize(
    ("style", "reply", "text"),
    [
        ("qwen", '<tool_call>{"name":"weather","arguments":{"city":"Oslo"}}</tool_call>', ""),
        (
            "qwen",
            'a\n<tool_call>\n{\n  "name": "weather",\n'
            '  "arguments": {"city": "Oslo"}\n}\n</tool_call>\nb',
            "a\nb",
        ),
        ("llama", '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}', ""),
        ("llama", '<s>{"name":"weather","parameters":{"city":"Oslo"}}', ""),
        (
            "mistral list",
            '[TOOL_CALLS] [{"name":"weather","arguments":{"city":"Oslo"},"id":"a1"}]',
            "",
        ),
        ("mistral tokens", '[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"city":"Oslo"}', ""),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>', ""),
        (
            "harmony",
            ' to=functions.weather<|channel|>commentary json<|message|>{"city":"Oslo"}',
            "",
        ),
        ("harmony", '<|channel|>analysis to=functions.weather<|message|>{"city":"Oslo"}', ""),
        (
            "harmony",
            '<|channel|>commentary to=functions.weather<|constrain|>json<|message|>{"city":"Oslo"}',
            "",
        ),
    ],
)
def test_a_model_keeps_its_own_spelling_of_a_call(load, style, reply, text):
    out = reply_to(load(style), USER, reply + "</s>", tools=TOOLS)
    assert (out.text, called(out), out.finish_reason) == (text, [OSLO], "tool_calls")


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"json_schema": {}}], ids=str)
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>final",
        "<|channel|>final json",
        "<|channel|>final <|constrain|>JSON",
        "<|channel|>commentary to=assistant<|channel|>final",
    ],
)
def test_harmony_s_headers_are_no_content(load, header, options):
    thoughts = (f"<|channel|>analysis<|message|>{text}{NEXT}" for text in "ab")
    out = reply_to(
        load("harmony"), USER, f"{''.join(thoughts)}{header}<|message|>{{}}</s>", **options
    )
    assert (out.reasoning, out.text) == ("a\nb", "{}")


@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [
        ("no header", "", "no header"),
        ("<|channel|>final no marker", "", "no marker"),
        ("<|channel|>analysis<|message|>a<|channel|>final<|message|>b", "a", "b"),
        ("<|channel|>analysis to=python code<|message|>print(1)", "print(1)", ""),
        ("<|channel|>commentary to=functions.other<|message|>{}", "", "{}"),
        (f"<|channel|>commentary<|message|>a{NEXT}<|channel|>final<|message|>b", "", "a\nb"),
        (f"<|channel|>analysis<|message|>a{NEXT}", "a", ""),
    ],
)
def test_malformed_harmony_loses_no_text(load, reply, reasoning, text):
    out = reply_to(load("harmony"), USER, reply + "<|return|>")
    assert (out.reasoning, out.text, out.tool_calls) == (reasoning, text, [])


def test_harmony_does_not_reason_when_asked_not_to(load):
    with pytest.raises(Banned):
        reply_to(
            load("harmony"), USER, written("harmony", "a", reasoning="b"), enable_thinking=False
        )


@pytest.mark.parametrize("schema", [None, WEATHER])
@pytest.mark.parametrize("style", [name for name, style in STYLES.items() if style.reasons])
def test_reasoning_is_set_apart(load, style, schema):
    reply = written(style, text := '{"city": "Oslo"}', reasoning="X é")
    out = reply_to(load(style), USER, reply, json_schema=schema, stop="X")
    assert (out.reasoning, out.text, out.finish_reason) == ("X é", text, "stop")


@pytest.mark.parametrize("style", WITH_TOOLS)
def test_a_schema_and_tools_go_together(load, style):
    llm, options = (
        load(style),
        {"tools": TOOLS, "json_schema": {"required": ["name"], "maxProperties": 1}},
    )
    assert called(reply_to(llm, USER, written(style, calls=[OSLO]), **options)) == [OSLO]
    assert reply_to(llm, USER, written(style, text := '{"name": "a"}'), **options).text == text
    with pytest.raises(Banned):
        reply_to(llm, USER, written(style, "a"), **options)


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("plain tags", "Write <think>a</think>, or <tool_call> and JSON."),
        ("llama", 'as in {"name": "weather", "parameters": {"city": "Rome"}}'),
        ("qwen", "Put `<think>` before it, and `</think>` after."),
        ("phi", "\n <think>a</think>"),
    ],
)
def test_content_may_quote_markers(load, style, text):
    tools = TOOLS if STYLES[style].calls else None
    out = reply_to(load(style), USER, text + "<eot>", tools=tools)
    assert (out.reasoning, out.text, out.tool_calls) == ("", text, [])


@pytest.mark.parametrize(
    ("style", "head"),
    [
        ("llama", '\n\n\n     {"name": "weather", "parameters": '),
        ("plain tags", '<tool_call>\n\n\n\n{"name": "weather", "arguments": '),
    ],
)
def test_whatever_is_parsed_as_a_call_was_held_to_its_tool(load, style, head):
    assert called(
        reply_to(
            load(style),
            USER,
            head + '{"city": "Oslo"}',
            tools=TOOLS,
            max_tokens=len(load(style).tokenizer.encode_piece(head + '{"city": "Oslo"}')),
        )
    ) == [OSLO]
    with pytest.raises(Banned, match="b'x'"):
        reply_to(load(style), USER, head + '{"x": 1}', tools=TOOLS)


def test_a_schema_that_a_bare_call_would_fit_is_refused(load):
    with pytest.raises(sash.SashError, match="a call of weather would fit the schema too"):
        load("llama").chat(USER, tools=TOOLS, json_schema={"type": "object"})


@pytest.mark.parametrize("style", ["qwen", "plain tags", "harmony", "gemma4", "xml"])
def test_a_request_may_have_a_thousand_tools(load, style):
    parameters = {"properties": {"a": {"type": "string"}, "b": {}}, "required": ["a"]}
    tools, call = [tool(f"t{n}", parameters) for n in range(1024)], ("t1023", {"b": [1], "a": "c"})
    out = reply_to(load(style), USER, written(style, "Well.", [call]), tools=tools)
    assert called(out) == [call]


def test_values_without_quotes_take_their_type_from_the_schema(load):
    wrapped = "'<![CDATA[' + v + ']]>' if v is string and '<' in v else v if v is string"
    llm = load("xml", chat_template=XML.replace("v if v is string", wrapped))
    values = {"title": "12", "count": "12", "done": "True", "owner": "null", "extra": "[1]"}
    reply = written("xml", calls=[("note", values), ("note", {"title": "<![CDATA[<a>]]>"})])
    first, second = called(reply_to(llm, USER, reply, tools=NOTE_TOOLS))
    assert first[1] == {"title": "12", "count": 12, "done": True, "owner": None, "extra": [1]}
    assert second[1] == {"title": "<a>"}


def test_chat_prints_reasoning_to_stderr(load, chat_model, monkeypatch, run):
    script(monkeypatch, llm := load("qwen"), "<think>\nwhy</think>\n\nso<eot>")
    monkeypatch.setattr("sash.llm.LLM", lambda *_, **__: llm)
    code, out, err = run("chat", chat_model("qwen"), stdin=b"a")
    assert (code, out, err.splitlines()[0]) == (0, "so\n", "why")


UNIQUE = {"properties": {"a": {"uniqueItems": True}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos cannot go with"),
        ({"tools": "a"}, "tools must be a list"),
        ({"tools": [{"type": "custom"}]}, "tool 0 must be"),
        ({"tools": TOOLS * 2}, "two tools are named weather"),
        ({"tools": [tool("a", {"type": "array"})]}, "tool a cannot be enforced: its parameters"),
        ({"tools": [tool("a", UNIQUE, strict=True)]}, "tool a cannot be enforced: .*uniqueItems"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "clock, which is not among the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "some"}, "tool_choice must be"),
    ],
)
def test_bad_tools_are_named_and_leave_the_engine_usable(load, options, message):
    llm = load("qwen")
    with pytest.raises(sash.SashError, match=message):
        llm.chat(USER, **options)
    assert llm.chat(USER, tools=[tool("a", UNIQUE)], max_tokens=1).tokens


THINKERS = [name for name in WITH_TOOLS if STYLES[name].reasons]
CLOSERS = (
    r"\n?(</think>\n*|<channel\|>|<\|END_THINKING\|>|\[/THINK\]|<\|end\|>(<\|start\|>assistant)?)"
)


@pytest.mark.parametrize("style", THINKERS)
@pytest.mark.parametrize(
    "options",
    [{}, {"tool_choice": "required"}, {"parallel_tool_calls": False}, {"json_schema": WEATHER}],
    ids=str,
)
def test_a_call_ends_the_reasoning(load, style, options):
    llm, options = load(style), options | {"tools": TOOLS}
    reply, count = re.subn(CLOSERS, "", written(style, "", [OSLO], "Hm."))
    out = reply_to(llm, USER, reply, **options)
    assert (count, out.reasoning, out.text, called(out)) == (1, "Hm.", "", [OSLO])
    assert out.finish_reason == "tool_calls"
    with pytest.raises(Banned):
        reply_to(llm, USER, reply.replace("Oslo", "Rome"), **options)


def test_a_call_ends_a_later_thought_and_a_late_closing_tag_is_no_text(load):
    reply = "A<|channel>thought\nHm.<|tool_call>call:clock{}<tool_call|><channel|><eot>"
    out = reply_to(load("gemma4"), USER, reply, tools=TOOLS)
    assert (out.text, out.reasoning, called(out)) == ("A", "Hm.", [("clock", {})])
    reply = "<think>Hm." + written("qwen", calls=[OSLO]).replace("<eot>", "</think>\n\nB<eot>")
    out = reply_to(load("qwen"), USER, reply, tools=TOOLS)
    assert (out.text, out.reasoning, called(out)) == ("B", "Hm.", [OSLO])


@pytest.mark.parametrize("style", [name for name, style in STYLES.items() if style.reasons])
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"json_schema": WEATHER}], ids=list)
@pytest.mark.parametrize("budget", [0, 5])
def test_reasoning_is_closed_at_its_budget(load, monkeypatch, style, options, budget):
    llm, opened = load(style), written(style, reasoning="€" * 9).partition("€")[0]
    script(monkeypatch, llm, opened + "x" * budget + "y€" * 3, insist=False)
    out = llm.chat(USER, thinking_token_budget=budget, max_tokens=150, **options)
    opening = budget > 0 and style in ("qwen", "gemma4")  # their line break is a token too
    assert (out.reasoning, out.stats.reasoning_tokens) == ("x" * (budget - opening), budget)
    assert out.text or out.tool_calls or out.finish_reason == "stop"


def test_tokens_without_text_count_towards_the_budget(load, monkeypatch):
    script(monkeypatch, llm := load("qwen"), "<think>a" + "<turn>" * 40, insist=False)
    out = llm.chat(USER, thinking_token_budget=5, max_tokens=30)
    assert (out.reasoning, out.stats.reasoning_tokens) == ("a", 5)


def test_chat_has_no_default_limit(load, monkeypatch):
    script(monkeypatch, llm := load("harmony"), written("harmony", "So.", reasoning="x" * 1200))
    assert llm.chat(USER).text == "So."


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("{'Front Door':1}", {"Front Door": 1}),
        ('{"max-age":5,a:{\'b:"\':[{"c\'":2}]}}', {"max-age": 5, "a": {'b:"': [{"c'": 2}]}}),
        ("{'count':1,it's:2}", {"count": 1, "it's": 2}),
    ],
)
def test_a_key_that_should_be_bare_loses_its_quotes(load, arguments, expected):
    reply = f"<|tool_call>call:note{arguments}<tool_call|><eot>"
    assert called(reply_to(load("gemma4"), USER, reply, tools=NOTE_TOOLS)) == [("note", expected)]


@pytest.mark.parametrize("quote", "'\"")
def test_quotes_do_not_free_a_key_from_its_schema(load, quote):
    reply = f"<|tool_call>call:note{{{quote}count{quote}:true}}<tool_call|><eot>"
    with pytest.raises(Banned):
        reply_to(load("gemma4"), USER, reply, tools=NOTE_TOOLS)


PATCH = r"""
start: "*** Begin" LF hunk+ "*** End" LF?  // it's "quoted"
hunk: "@@ " /(.+)/ LF (("+" | "-") /(.*)/ LF)+ | "\"q\\"i "a".."c" NUMBER WS_INLINE
line: "+" /(.*)/ LF -> added
%import common.LF
%import common (NUMBER, WS_INLINE)
"""
NESTED = '?start: "(" (start | /[a-z]+/)* ")"\n%import common.WS\n%ignore WS'
GRAMMARS = [
    ("lark", PATCH, '*** Begin\n@@ a "b"\n+\tc\\n é\n-\n*** End\n', "*** Begin\n@@ a\nc\n*** End"),
    ("lark", PATCH, '*** Begin\n"Q\\b1.5\t*** End', '*** Begin\n"Q\\d1 *** End'),
    ("regex", r'^(?s:a.)[^a-z]\s"\d{2}/\\$', 'a\n"\t"12/\\', 'a\nn "12/\\'),
    ("lark", NESTED, "( a\n(b\t) )", "(a"),
    ("regex", "(?s).+", 'a "\n<b', ""),
    ("regex", r"(?i)[\x00-a&&[^\n]]+.", '\x01"A\\', "a\n"),
]


@pytest.mark.parametrize("style", ["qwen", "harmony", "gemma4", "olmo", "xml"])
@pytest.mark.parametrize(("syntax", "definition", "right", "wrong"), GRAMMARS, ids=range(6))
def test_a_string_is_held_to_its_own_grammar(load, style, syntax, definition, right, wrong):
    text = {"type": "string", KEYWORD: {"syntax": syntax, "definition": definition}}
    llm, tools = load(style), [tool("a", {"properties": {"input": text}, "required": ["input"]})]
    calls = [("a", {"input": right})]
    assert called(reply_to(llm, USER, written(style, calls=calls), tools=tools)) == calls
    with pytest.raises(Banned):
        reply_to(llm, USER, written(style, calls=[("a", {"input": wrong})]), tools=tools)


@pytest.mark.parametrize(
    "definition",
    ["start: (", "start: %json {}", 'start: "a"\n}\nb: "c"', r'start: /.+/ "\n" start?'],
)
def test_a_grammar_that_cannot_be_held_to_is_refused(load, definition):
    text = {"type": "string", KEYWORD: {"syntax": "lark", "definition": definition}}
    with pytest.raises(sash.SashError, match="the tool a cannot be enforced: its grammar"):
        load("qwen").chat(USER, tools=[tool("a", {"properties": {"input": text}})])


def test_special_tokens_may_be_kept(load, monkeypatch):
    reply = "<|channel>thought\nHm.<channel|>a<turn>b<eot>"
    out = reply_to(llm := load("gemma4"), USER, reply, skip_special_tokens=False)
    assert (out.reasoning, out.text) == ("Hm.", "a<turn>b")
    script(monkeypatch, llm, reply)
    assert llm.generate("a", skip_special_tokens=False).text == reply.removesuffix("<eot>")
