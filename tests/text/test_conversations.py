"""Every part of a conversation reaches the prompt, on templates modelled on published ones."""

import random

import pytest
import transformers

import sash
from chatting import (
    NOTE_TOOLS,
    TOOLS,
    Banned,
    assert_holds,
    called,
    calling,
    prompt_text,
    prompt_tokens,
    random_conversation,
    reply_to,
    result,
    tool,
    user,
)
from styles import QWEN, STYLES, WITH_TOOLS

SYSTEM = {"role": "system", "content": "be brief"}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tools_for(style):
    return {"tools": NOTE_TOOLS} if STYLES[style].calls else {}


@pytest.mark.parametrize("style", STYLES)
def test_any_conversation_reaches_the_prompt_in_order(load, style):
    llm = load(style)
    for seed in range(120):
        messages = random_conversation(random.Random(seed))
        prompt = prompt_text(llm, messages, **tools_for(style) if seed % 3 else {})
        assert_holds(prompt, messages, keeps_reasoning=style != "distill")


@pytest.mark.parametrize("style", STYLES)
def test_spellings_of_special_tokens_stay_text_through_every_fitting(load, style):
    llm = load(style)
    noise = "".join(llm.tokenizer.special.values()) + "\U0010fffd"

    def control_tokens(seed, noise):
        messages = random_conversation(random.Random(seed), noise)
        tools = {"tools": [tool("note", description=noise)]} if STYLES[style].calls else {}
        tokens = prompt_tokens(llm, messages, **tools)
        return [token for token in tokens if token in llm.tokenizer.control]

    for seed in range(30):
        assert control_tokens(seed, noise) == control_tokens(seed, "a")


@pytest.mark.parametrize("written", ["tojson", "string", "tojson(ensure_ascii=True)"])
def test_a_template_may_escape_what_it_is_given(load, written):
    llm = load("qwen", chat_template=QWEN.replace("tools | tojson", f"tools | {written}"))
    text = "<tool_call></think><eot>"
    messages = [user(text), calling((text, "a", {text: [text]})), result(text, text)]
    tokens = prompt_tokens(llm, messages, tools=[tool("a", description=text)])
    spelt = [llm.tokenizer.control[token] for token in tokens if token in llm.tokenizer.control]
    assert (spelt.count("<tool_call>"), spelt.count("</think>"), spelt.count("<eot>")) == (1, 0, 4)
    assert llm.tokenizer.backend.decode(tokens).count(text) == 5


@pytest.mark.parametrize("style", STYLES)
def test_what_a_template_takes_is_rendered_as_transformers_does(load, chat_model, style):
    llm, stock = load(style), transformers.AutoTokenizer.from_pretrained(chat_model(style))
    cases = [([SYSTEM] * (style != "gemma2") + [user("a"), answer("b"), user(" c\n")], {})]
    if style in WITH_TOOLS and style != "distill":
        call = calling(("a1B2c3D4e", "note", {"title": "é"}), content="")
        flat = {"type": "object", "properties": {"title": {"type": "string"}}}
        named = result("a1B2c3D4e", "b") | {"name": "note"}
        cases.append(
            ([user("a"), call, named], {"tools": [tool("note", flat, description="Keeps a note.")]})
        )
    for messages, options in cases:
        expected = stock.apply_chat_template(messages, add_generation_prompt=True, **options)
        assert prompt_tokens(llm, messages, **options) == expected["input_ids"]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_harmony_keeps_a_second_system_message(load, role):
    other = {"role": role, "content": "in French"}
    llm = load("harmony")
    assert "be brief\n\nin French<|end|>" in prompt_text(llm, [SYSTEM, other, user("a")])
    later = prompt_text(llm, [SYSTEM, user("a"), answer("b"), other, user("c")])
    assert "<|start|>user<|message|>in French\n\nc<|end|>" in later


def test_harmony_gets_two_calls_as_two_turns_each_with_its_result(load):
    calls = calling(("a", "weather", '{"city": "Oslo"}'), ("b", "clock", ""))
    prompt = prompt_text(
        load("harmony"), [user("a"), calls, result("b", "noon"), result("a", "rain")]
    )
    assert prompt.endswith(
        "<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>"
        '{"city": "Oslo"}<|call|>'
        '<|start|>functions.weather<|channel|>commentary<|message|>"rain"<|end|>'
        "<|start|>assistant to=functions.clock<|channel|>commentary json<|message|>{}"
        '<|call|><|start|>functions.clock<|channel|>commentary<|message|>"noon"<|end|>'
        "<|start|>assistant"
    )


def test_harmony_takes_back_reasoning_text_and_a_call(load):
    turn = calling(("a", "clock", "{}"), content="One moment.", reasoning_content="Ask.")
    llm, messages = load("harmony"), [user("a"), turn, result("a", "noon")]
    assert "analysis<|message|>Ask.\n\nOne moment.<|end|>" in prompt_text(llm, messages)
    later = prompt_text(llm, [*messages, answer("Noon."), user("b")])
    assert "final<|message|>One moment.<|end|>" in later
    assert "Ask." not in later


def test_results_that_only_their_order_identifies_are_put_in_order(load):
    calls = calling(*((id, "clock", "{}") for id in "abc"))
    prompt = prompt_text(load("qwen"), [user("q"), calls, result("c", "C"), result("b", "B")])
    assert "<turn>tool\n<eot>\n<turn>tool\nB<eot>\n<turn>tool\nC<eot>" in prompt


@pytest.mark.parametrize("style", WITH_TOOLS)
@pytest.mark.parametrize("arguments", ['{"title": "w1x', "w1x", '"w1x"', "[" * 2000 + "w1x"])
def test_a_cut_call_may_be_sent_back(load, style, arguments):
    messages = [user("w0x"), calling(("a", "note", arguments)), user("w2x")]
    assert_holds(prompt_text(load(style), messages, tools=NOTE_TOOLS), messages)


def test_a_tool_may_lack_what_is_optional_or_have_what_its_template_fails_on(load):
    level = {"properties": {"level": {"type": "integer", "enum": [1, 2], "default": 2}}}
    prompt = prompt_text(load("harmony"), [user("a")], tools=[tool("a", level), tool("b")])
    assert "// \ntype a = level // default: 2// \ntype b" in prompt

    picky = "{% for t in tools or [] %}{{ t.function.description.strip() }}"
    picky += "{% for p in t.function.parameters.properties.values() %}{{ p.type.upper() }}"
    llm = load("qwen", chat_template=picky + "{% endfor %}{% endfor %}" + QWEN)
    union = {"properties": {"key": {"type": ["string", "null"]}}}
    prompt = prompt_text(llm, [user("a")], tools=[tool("a"), tool("b", union), tool("c", level)])
    assert prompt.startswith('Its parameters have this schema: {"properties": {"key": {"type": [')
    assert "INTEGER" in prompt


def test_a_parameter_that_the_template_takes_for_a_keyword_is_described(load):
    listing = "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }}"
    listing += "{% for k, p in t.function.parameters.properties.items() if k != 'type' %} {{ p }}"
    template = QWEN.replace("{{ tools | tojson }}", listing + "{% endfor %}{% endfor %}")
    parameters = {"properties": {"type": {"description": "of fruit"}}}
    llm = load("qwen", chat_template=template)
    assert "of fruit" in prompt_text(llm, [user("a")], tools=[tool("a", parameters)])


def test_a_schema_that_the_template_shows_only_in_part_is_described(load):
    flat = {"properties": {"place": {"type": "string"}}}
    nested = {"properties": {"place": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": ["Oslo"]}}}
    prompt = prompt_text(load("harmony"), [user("a")], tools=[tool("a", flat), tool("b", nested)])
    assert (prompt.count("Its parameters have this schema"), prompt.count("Oslo")) == (1, 1)


def test_results_find_their_calls_in_histories_that_openai_would_refuse(load):
    first, second = calling(("a", "weather", "{}")), calling(("b", "clock", "{}"))
    results = [result("other", "stray"), result("a", "rain"), result("b", "noon")]
    prompt = prompt_text(load("harmony"), [user("q"), first, second, *results])
    for name, text in (("weather", "rain"), ("clock", "noon")):
        assert f'<|start|>functions.{name}<|channel|>commentary<|message|>"{text}"' in prompt
    assert "The result of a tool:\nstray" in prompt


def test_gemma_gets_one_user_turn(load):
    merged = "<start_of_turn>user\nbe brief\n\na<end_of_turn>"
    assert merged in prompt_text(load("gemma2"), [SYSTEM, user("a")])
    assert merged in prompt_text(load("gemma3"), [user("be brief"), user("a")])


def test_a_longer_conversation_starts_with_the_same_prompt(load):
    llm, messages = load("mistral tokens"), [user("a")]
    for _ in range(3):
        before = prompt_text(llm, messages, tools=TOOLS)
        messages += [calling(("call_0", "clock", "{}")), result("call_0", "noon")]
        assert prompt_text(llm, messages, tools=TOOLS).startswith(before)


def test_older_and_rarer_spellings_of_messages(load):
    custom = {"id": "a", "type": "custom", "custom": {"name": "shell", "input": "w4x"}}
    messages = [
        user("w0x") | {"name": "ann"},
        answer(None, function_call={"name": "note", "arguments": '{"title": "w1x"}'}),
        {"role": "function", "name": "note", "content": "w2x"},
        answer(None, refusal="w3x", tool_calls=[custom]),
        user([{"type": "text", "text": "w5x", "cache_control": {}}]) | {"name": "bob"},
    ]
    prompt = prompt_text(load("qwen"), messages)
    assert_holds(prompt, messages)
    assert all(part in prompt for part in ("ann: w0x", "bob: w5x", "<turn>tool\nw2x"))
    assert "ann" not in prompt_text(load("qwen"), messages[:1])


def test_only_reasoning_at_the_start_of_an_answer_is_the_template_s_to_drop(load):
    for style in ("qwen", "plain tags"):
        messages = [user("a"), answer("<think>old</think>End it with </think>."), user("b")]
        assert "assistant\nEnd it with </think>.<eot>" in prompt_text(load(style), messages)


def test_content_as_parts_for_a_template_that_wants_them(load):
    extra = [user([{"type": "text", "text": "a", "id": "1", "index": 0}])]
    assert prompt_text(load("command"), extra) == prompt_text(load("command"), [user("a")])
    parts = "{% for m in messages %}{{ m.content[0].language }}:{{ m.content[0].text }}{% endfor %}"
    llm = load("phi", chat_template=parts)
    assert prompt_text(llm, [user("a")]) == ":a"
    assert prompt_text(llm, [user([{"type": "text", "text": "a", "language": "fr"}])]) == "fr:a"


def test_switches_reach_a_template_in_its_own_words(load):
    template = (
        "{% if reasoning_effort | default('low') not in ('low', 'xhigh') %}"
        "{{ raise_exception('no') }}{% endif %}"
        "{{ messages[0].content }} {{ reasoning_effort }} {{ thinking }}"
    )
    llm = load("phi", chat_template=template)
    for asked, given in {"minimal": "low", "high": "xhigh", "max": "xhigh"}.items():
        assert prompt_text(llm, [user("a")], reasoning_effort=asked) == f"a {given} True"
    assert "Reasoning: high" in prompt_text(load("harmony"), [user("a")], reasoning_effort="max")


def test_switches_are_harmless_where_they_cannot_matter(load):
    llm, switches = load("phi"), {"enable_thinking": False, "reasoning_effort": "low"}
    assert prompt_text(llm, [user("a")], **switches) == prompt_text(llm, [user("a")])
    assert "Reasoning: low" in prompt_text(load("harmony"), [user("a")], **switches)
    assert prompt_text(load("olmo"), [user("a")], **switches).endswith("<think></think>\n\n")


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (QWEN.replace("in messages", "in messages[-3:]"), [user("a")] * 4, r"message 0 \(user\)"),
        (QWEN.replace("else m.content", "else m.content[:40]"), [user("a" * 50)], "message 0"),
        (
            QWEN.replace("in messages", "in messages if m.role != 'x'"),
            [{"role": "x", "content": "a"}],
            "0",
        ),
        (
            QWEN.replace("in m.tool_calls", "in (m.tool_calls or [])[:2]"),
            [user("a"), calling(*((id, "clock", "{}") for id in "abc"))],
            "call 2 of message 1",
        ),
        (QWEN.replace("tools | tojson", "tools[:1] | tojson"), [user("a")], "the tool clock"),
    ],
    ids=range(5),
)
def test_what_would_still_be_lost_is_refused_by_name(load, template, messages, message):
    llm = load("qwen", chat_template=template)
    with pytest.raises(sash.SashError, match=f"would leave .*{message}.* out of the prompt"):
        llm.chat(messages, tools=TOOLS)
    assert llm.chat([user("a")], max_tokens=1).tokens


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one message"),
        ("hello", "at least one message"),
        ([user("a"), {"role": "user"}], "message 1 must be a mapping"),
        ([user([{"type": "image"}])], "message 0 has an image, but this model cannot see"),
        ([user("\udc80")], "message 0 is not valid Unicode"),
        ([user("a") | {"file": object()}], "message 0 holds a object"),
        ([answer("a", tool_calls=[{"function": {}}])], "call 0 of message 0 must be"),
        ([answer("a", tool_calls="b")], "tool_calls of message 0 must be a list"),
        ([answer("a", reasoning=1)], "reasoning of message 0 must be a string"),
        ([{"role": "king", "content": "a"}], "template refused the messages: roles must alternate"),
    ],
)
def test_bad_conversations_are_named(load, messages, message):
    with pytest.raises(sash.SashError, match=message):
        load("gemma2").chat(messages)


def test_tools_are_described_where_the_template_has_none(load):
    llm, tools = load("gemma3"), [tool("add", {"properties": {"n": {"type": "integer"}}})]
    call = '{"name": "add", "arguments": {"n": 1}}'
    tagged = f"<tool_call>{call}</tool_call>"
    for reply, text, count in (
        (tagged, "", 1),
        (call, "", 1),
        (f"so\n{tagged}\n{tagged}", "so", 2),
    ):
        out = reply_to(llm, [user("a")], f"{reply}<end_of_turn>", tools=tools)
        assert (out.text, called(out)) == (text, [("add", {"n": 1})] * count)
    for wrong in (tagged.replace("1", '"1"'), call.replace("1", '"1"'), f"{tagged} It gave 2."):
        with pytest.raises(Banned):
            reply_to(llm, [user("a")], f"{wrong}<end_of_turn>", tools=tools)
    assert reply_to(llm, [user("a")], '{"name": 1}<end_of_turn>', tools=tools).text == '{"name": 1}'

    turn = {"role": "assistant", "tool_calls": out.tool_calls[:1]}
    messages = [user("a"), turn, result(out.tool_calls[0].id, "two")]
    prompt = prompt_text(llm, messages, tools=tools)
    assert all(part in prompt for part in ('"integer"', tagged, "of the tool add:\ntwo"))
    assert llm.chat([user("a")], tools=TOOLS, tool_choice="none", max_tokens=1).tokens


@pytest.mark.parametrize(
    "escape",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{{ messages.append(1) }}",
        "{{ namespace(__class__=1) }}",
        "{{ raise_exception.__globals__.keys() }}",
    ],
)
def test_a_template_stays_in_its_sandbox(load, escape):
    with pytest.raises(sash.SashError, match="template refused"):
        load("qwen", chat_template=escape + QWEN).chat([user("a")])
