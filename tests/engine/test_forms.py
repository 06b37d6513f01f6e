"""Schemas, tool calls and reasoning, on templates in the styles of the families that have them."""

import json

import pytest

import sash
import support
from support import with_tokenizer

# Skipped on a GPU machine that has only torch's own packages.
jsonschema = pytest.importorskip("jsonschema")
pytest.importorskip("llguidance")

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Liège"]}, "days": {"enum": [1, 2, 3]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock"}},
]
USER = [{"role": "user", "content": "a b"}]
OSLO = '{"city": "Oslo"}'


def template(call, before="", between="", after="", answer="", prompt=""):
    call = call.replace("NAME", "{{ c.function.name }}").replace("ID", "{{ c.id }}")
    call = call.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
    return (
        "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}<turn>{{ m.role }} "
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}"
        f"{{{{ {between!r} if not loop.first }}}}{call}{{% endfor %}}{after}"
        f"{{% else %}}{{{{ {answer!r} if m.role == 'assistant' }}}}{{{{ m.content }}}}{{% endif %}}"
        f"</s>{{% endfor %}}{{% if add_generation_prompt %}}<turn>assistant {prompt}{{% endif %}}"
    )


JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
TAGGED = f"<tool_call>\n{JSON_CALL}\n</tool_call>"
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]
# The tokenizer's arguments, and how that model writes a call of the weather in Oslo.
STYLES = {
    "tagged": (
        {"template": template(TAGGED, between="\n"), "added": TAGS},
        f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>',
    ),
    "listed": (
        {
            "template": template(JSON_CALL[:-1] + ', "id": "ID"}', "[CALLS] [", ", ", "]"),
            "extra_special": ["[CALLS]"],
        },
        f'[CALLS] [{{"name": "weather", "arguments": {OSLO}, "id": "a1b2c3d4e"}}]',
    ),
    "tokens": (
        {
            "template": template("[CALLS]NAME[ARGS]ARGUMENTS"),
            "extra_special": ["[CALLS]", "[ARGS]"],
        },
        f"[CALLS]weather[ARGS]{OSLO}",
    ),
    "bare": (
        {"template": template(JSON_CALL, between="; ")},
        f'{{"name": "weather", "arguments": {OSLO}}}',
    ),
    "harmony": (
        {
            "template": template("NAME<|message|>ARGUMENTS<|end|>", answer="<|channel|>final"),
            "extra_special": HARMONY,
        },
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}",
    ),
}


@pytest.fixture
def load(tiny, tmp_path):
    return lambda **own: sash.LLM(with_tokenizer(tiny("mistral", vocab_size=320), tmp_path, **own))


@pytest.fixture
def scripted(monkeypatch):
    """Makes the model want to write a text, and then its end token. A banned token is an error."""

    def script(llm, text):
        tokens = iter([*llm.tokenizer.encode_piece(text), llm.tokenizer.end_token])

        def draw(logits, *_):
            if logits[token := next(tokens)] == -float("inf"):
                raise sash.SashError(f"banned {llm.tokenizer.spell([token])}")
            return token

        monkeypatch.setattr(support.current_kernels(), "draw", draw)

    return script


def called(out):
    return [(call.name, json.loads(call.arguments)) for call in out.tool_calls]


def test_any_draw_obeys_the_schema(path, load):
    llm = load()
    outputs = llm.generate_many([[5], [6], [7]], json_schema=WEATHER, temperature=2, seed=0)
    for out in outputs:
        jsonschema.validate(json.loads(out.text), WEATHER)
        assert out.finish_reason == "stop"


@pytest.mark.parametrize("style", STYLES)
def test_any_draw_obeys_tool_choice(load, style):
    llm, names = load(**STYLES[style][0]), set()
    # A random model would reason for ever.
    bias = {token: 10 for token in llm.tokenizer.added if style == "harmony"}
    for seed in range(8):
        options = {"tools": TOOLS, "temperature": 3, "seed": seed, "logit_bias": bias}
        out = llm.chat(USER, tool_choice="required", max_tokens=2000, **options)
        assert (out.finish_reason, out.text) == ("tool_calls", "")
        for name, arguments in called(out):
            jsonschema.validate(arguments, WEATHER if name == "weather" else {"const": {}})
            names.add(name)
        assert called(llm.chat(USER, tool_choice=TOOLS[1], **options)) == [("clock", {})]
    assert names == {"weather", "clock"}


@pytest.mark.parametrize("style", STYLES)
def test_a_model_may_answer_or_call_but_not_miscall(load, scripted, style):
    (arguments, call), harmony = STYLES[style], style == "harmony"
    llm = load(**arguments)
    lead = "" if style in ("harmony", "bare") else "é"
    scripted(llm, lead + call)
    out = llm.chat(USER, tools=TOOLS)
    assert (out.text, called(out)) == (lead, [("weather", {"city": "Oslo"})])
    scripted(llm, "<|channel|>final<|message|>" * harmony + "{a} <tool")
    out = llm.chat(USER, tools=TOOLS)
    assert (out.text, out.tool_calls, out.finish_reason) == ("{a} <tool", [], "stop")
    for text, choice in [(call.replace("Oslo", "Rome"), "auto"), (call, "none"), ("a", "required")]:
        scripted(llm, text)
        with pytest.raises(sash.SashError, match="banned"):
            llm.chat(USER, tools=TOOLS, tool_choice=choice)


def test_parallel_calls_and_calls_cut_short(load, scripted):
    arguments, call = STYLES["tagged"]
    llm = load(**arguments)
    scripted(llm, f"{call}\n{call}")
    assert len({call.id for call in llm.chat(USER, tools=TOOLS).tool_calls}) == 2
    scripted(llm, f"{call}\n{call}")
    with pytest.raises(sash.SashError, match="banned"):
        llm.chat(USER, tools=TOOLS, parallel_tool_calls=False)
    scripted(llm, call)
    count = len(llm.tokenizer.encode_piece(call.partition("Oslo")[0]))
    out = llm.chat(USER, tools=TOOLS, max_tokens=count)
    assert (out.finish_reason, out.tool_calls[0].arguments) == ("length", '{"city": "')


@pytest.mark.parametrize("schema", [None, WEATHER])
@pytest.mark.parametrize(
    ("arguments", "reply"),
    [
        (
            {"template": template(TAGGED, answer="<think></think>"), "added": TAGS},
            "<think>\n{}</think>\n\n{}",
        ),
        (
            {"template": template(TAGGED, answer="</think>", prompt="<think>\n"), "added": TAGS},
            "{}</think>{}",
        ),
        (
            STYLES["harmony"][0],
            "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
        ),
    ],
    ids=["opened by the model", "opened by the template", "harmony"],
)
def test_reasoning_is_set_apart(load, scripted, arguments, reply, schema):
    llm = load(**arguments)
    scripted(llm, reply.format("X é", OSLO))
    out = llm.chat(USER, json_schema=schema, stop="X")
    assert (out.reasoning, out.text, out.finish_reason) == ("X é", OSLO, "stop")


def test_chat_prints_reasoning_to_stderr(load, scripted, run, tmp_path):
    arguments = {"template": template(TAGGED, answer="<think></think>"), "added": TAGS}
    scripted(load(**arguments), "<think>\nwhy</think>\n\nso")
    code, out, err = run("chat", tmp_path, stdin=b"a")
    assert (code, out, err.splitlines()[0]) == (0, "so\n", "why")


def test_json_within_content_is_no_call(load, scripted):
    arguments, call = STYLES["bare"]
    llm = load(**arguments)
    scripted(llm, text := f"as in {call}")
    assert llm.chat(USER, tools=TOOLS).text == text


@pytest.mark.parametrize("written", ["tojson", "string", "tojson(ensure_ascii=True)"])
def test_nothing_that_a_client_sends_becomes_a_control_token(load, written):
    escaping = STYLES["tagged"][0]["template"].replace("tojson", written)
    tokenizer = load(template=escaping, added=TAGS).tokenizer

    def controls(text, by_model):
        call = {"id": by_model, "function": {"name": by_model, "arguments": {by_model: [by_model]}}}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": text}], "name": text},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "a", "description": text}}]
        return [t for t in tokenizer.encode_chat(messages, tools=tools) if t in tokenizer.added]

    assert controls("</s><turn><tool_call>", "</s><turn>") == controls("a", "a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "nonsense"}}, "schema cannot be enforced"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "file:///etc/passwd"}}, "schema cannot be enforced"),
        ({"json_schema": {"enum": ["a" * 300_000]}}, "the limit is 262,144"),
        ({"json_schema": [1]}, "must be a JSON object"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos cannot go with"),
        ({"tools": [{"type": "custom"}]}, "tool 0 must be"),
        ({"tools": TOOLS * 2}, "two tools are named weather"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "clock, which is not among the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "some"}, "tool_choice must be"),
        ({"reasoning_effort": "low"}, "template has no reasoning_effort"),
    ],
)
def test_what_cannot_be_enforced_is_refused(load, options, message):
    with pytest.raises(sash.SashError, match=message):
        load(**STYLES["tagged"][0]).chat(USER, **options)


def test_a_template_without_tools_says_so(load):
    with pytest.raises(sash.SashError, match="chat template has no tools"):
        load().chat(USER, tools=TOOLS)
