"""/v1/responses and /v1/messages, through the official clients and against their types."""

import copy
import json
import logging
from contextlib import ExitStack, suppress
from functools import cache

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

import sash
from chatting import TOOLS, VOCABULARY, WEATHER, calling, result, save_chat_model, script, user
from sash.server.body import prepare
from sash.server.errors import ApiError
from sash.server.protocols import ROUTES
from serving import serving, until
from styles import STYLES

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SYSTEM = "Be brief. " * 40
CALLS = [("weather", {"days": 2, "city": "Liège"}), ("clock", {})]
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [
    {"name": "weather", "input_schema": WEATHER},
    {"name": "clock", "input_schema": {"type": "object"}},
]
THINKING = {"type": "enabled", "budget_tokens": 1024}
DOCUMENT = {"type": "document", "source": {"type": "url", "url": "data:"}}


@pytest.fixture(scope="module")
def servers(tiny, tmp_path_factory):
    """By style, started when first asked for."""
    with ExitStack() as stack:

        @cache
        def start(name):
            weights = tiny("gemma2", layout="LGL", vocab_size=VOCABULARY)
            llm = sash.LLM(save_chat_model(weights, tmp_path_factory.mktemp(name), STYLES[name]))
            http = stack.enter_context(serving(llm, keys=["key"]))
            http.headers["x-api-key"] = "key"
            return llm, http

        yield start


@pytest.fixture
def http(servers):
    return servers("qwen")[1]


@pytest.fixture
def say(servers, monkeypatch):
    """Scripts the model's next reply."""

    def say(reasoning, text, calls=(), name="qwen"):
        style = STYLES[name]
        end = style.call_end if calls and style.call_end else style.end
        script(monkeypatch, servers(name)[0], style.write(reasoning, text, calls) + end)

    return say


def clients(http):
    options = {"api_key": "key", "max_retries": 0}
    url = str(http.base_url)
    return openai.OpenAI(base_url=f"{url}/v1", **options), anthropic.Anthropic(
        base_url=url, **options
    )


def events_of(response, kind):
    events = []
    for text in response.raise_for_status().text.strip().split("\n\n"):
        name, data = text.split("\n")
        if name != "event: ping":
            events.append(TypeAdapter(kind).validate_json(data.removeprefix("data: ")))
            assert name == f"event: {events[-1].type}"
    return events


def job_of(llm, path, body):
    return prepare(llm.inputs, ROUTES[path].body, json.dumps(body).encode(), ["model"], None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["qwen", "harmony"])
def test_a_tool_loop_through_responses(servers, say, name, stream):
    client, history, last_prompt = clients(servers(name)[1])[0], [user(f"{stream}?")], 0
    for calls in (CALLS, CALLS[:1], []):
        say("Hm.", "Well.", calls, name)
        request = {"model": "model", "instructions": SYSTEM, "input": history, "tools": FUNCTIONS}
        if stream:
            with client.responses.stream(**request) as events:
                deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
                assert "".join(deltas) == "Well."
                response = events.get_final_response()
        else:
            response = client.responses.create(**request)
        reasoning, _, *made = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Well.")
        assert [(call.name, json.loads(call.arguments)) for call in made] == calls
        usage = response.usage
        assert usage.input_tokens_details.cached_tokens >= last_prompt - 128
        assert usage.output_tokens_details.reasoning_tokens == len(
            "\nHm.\n" if name == "qwen" else "Hm."
        )
        assert usage.input_tokens > last_prompt + 200 * bool(calls)
        last_prompt, history = usage.input_tokens, history + response.output
        history += [
            {"type": "function_call_output", "call_id": call.call_id, "output": "Rain. " * 30}
            for call in made
        ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["qwen", "harmony"])
def test_a_tool_loop_through_messages(servers, say, name, stream):
    client, history, last_prompt = clients(servers(name)[1])[1], [user(f"{stream}!")], 0
    for turn, calls in enumerate((CALLS, CALLS[:1], [])):
        say("Hm.", "Well.", calls, name)
        stamp = f"x-anthropic-billing-header: cc_version=2.1.{turn}; cc_entrypoint=cli; cch={turn};"
        system = [{"type": "text", "text": text} for text in (stamp, SYSTEM)]
        request = {"model": "model", "system": system, "messages": history, "thinking": THINKING}
        request["tools"] = ANTHROPIC_TOOLS
        if stream:
            with client.messages.stream(**request, max_tokens=9999) as events:
                assert "".join(events.text_stream) == "Well."
                message = events.get_final_message()
        else:
            message = client.messages.create(**request, max_tokens=9999)
        thinking, text, *made = message.content
        assert (thinking.thinking, text.text) == ("Hm.", "Well.")
        assert [(call.name, call.input) for call in made] == calls
        assert message.stop_reason == ("tool_use" if calls else "end_turn")
        assert (cached := message.usage.cache_read_input_tokens) >= last_prompt - 128
        last_prompt = client.messages.count_tokens(**request).input_tokens
        assert last_prompt == cached + message.usage.input_tokens > 500
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": "Rain. " * 30}
            for call in made
        ]
        history = [*history, {"role": "assistant", "content": message.content}, user(results)]


def test_each_protocol_gives_the_prompt_that_chat_would(servers):
    llm, arguments = servers("qwen")[0], json.dumps(CALLS[0][1])
    call = calling(("a", "weather", arguments), content="Wait.", reasoning="Hm.")
    chat = [{"role": "system", "content": "S"}, user("a\nb"), call, result("a", "Error: no")]
    expected = llm.inputs.chat(chat, {"tools": TOOLS[:1]}).prompt
    for path, body in (RICH_RESPONSES, RICH_MESSAGES):
        assert job_of(llm, path, body).requests[0].prompt == expected


RICH_RESPONSES = (
    RESPONSES,
    {
        "instructions": "S",
        "input": [
            user([{"type": "input_text", "text": text} for text in "ab"]),
            {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "Hm."}],
            },
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Wait."}],
            },
            {
                "type": "function_call",
                "call_id": "a",
                "name": "weather",
                "arguments": json.dumps(CALLS[0][1]),
            },
            {"type": "function_call_output", "call_id": "a", "output": "Error: no"},
        ],
        "tools": FUNCTIONS[:1],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "weather"}],
        },
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"verbosity": "low", "format": {"type": "text"}},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "a",
    },
)
RICH_MESSAGES = (
    MESSAGES,
    {
        "system": "x-anthropic-billing-header: cc_version=2.1.0; cch=a5145;S",
        "messages": [
            user(
                [
                    {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
                    for text in "ab"
                ]
            ),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": ""},
                    {"type": "redacted_thinking", "data": "a"},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "a", "name": "weather", "input": CALLS[0][1]},
                ],
            },
            user(
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "is_error": True,
                        "content": [{"type": "text", "text": "no"}],
                    }
                ]
            ),
        ],
        "tools": ANTHROPIC_TOOLS[:1],
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "max"},
        "context_management": {"edits": []},
        "metadata": {"user_id": "a"},
        "max_tokens": 32000,
    },
)
CODEX_TOOLS = [
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/ /\\s/"},
    },
    {"type": "namespace", "name": "sky", "description": "", "tools": FUNCTIONS},
]


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize(
    ("path", "body"),
    [RICH_RESPONSES, RICH_MESSAGES, (RESPONSES, {"input": "a", "tools": CODEX_TOOLS})],
    ids=["responses", "messages", "codex"],
)
def test_any_wrong_value_is_answered_or_refused(servers, path, body):
    for *parents, key in list(places(body))[1:]:
        for wrong in (None, 1, "\ud800", [[]], {"type": []}):
            part = changed = copy.deepcopy(body)
            for parent in parents:
                part = part[parent]
            part[key] = wrong
            with suppress(sash.SashError, ApiError):
                assert job_of(servers("qwen")[0], path, changed).requests


def test_responses_fit_the_published_types(http, say, servers):
    calls = [("patch", {"input": 'a "b"\n'}), ("sky__clock", {})]
    body = {"input": "a", "tools": CODEX_TOOLS}
    say("Hm.", "Well.", calls)
    whole = Response.model_validate_json(http.post(RESPONSES, json=body).text, strict=True)
    say("Hm.", "Well.", calls)
    events = events_of(http.post(RESPONSES, json=body | {"stream": True}), ResponseStreamEvent)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert (events[-1].type, events[-1].response.output) == ("response.completed", done)
    for *_, custom, clock in (whole.output, done):
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'a "b"\n')
        assert (clock.namespace, clock.name, clock.arguments) == ("sky", "clock", "{}")

    again = body | {"input": [user("a"), *(item.to_dict() for item in done)]}
    llm = servers("qwen")[0]
    prompt = llm.tokenizer.backend.decode(job_of(llm, RESPONSES, again).requests[0].prompt)
    assert all(text in prompt for text in ('"sky__clock", "arguments', r"a \"b\"\n", "start: /.+/"))

    say("Hm.", "Well.", calls)
    cut = body | {"stream": True, "max_output_tokens": whole.usage.output_tokens - 4}
    last = events_of(http.post(RESPONSES, json=cut), ResponseStreamEvent)[-1]
    assert (last.type, last.response.output[-1].status) == ("response.incomplete", "incomplete")


def test_messages_fit_the_published_types(http, say):
    body = {"messages": [user("a")], "tools": ANTHROPIC_TOOLS, "thinking": THINKING}
    say("Hm.", "Well.", CALLS)
    whole = Message.model_validate_json(http.post(MESSAGES, json=body).text, strict=True)
    say("Hm.", "Well.", CALLS)
    events = events_of(http.post(MESSAGES, json=body | {"stream": True}), RawMessageStreamEvent)
    outline = [event.type for event in events if event.type != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * 4
    assert outline == ["message_start", *blocks, "message_delta", "message_stop"]
    say("Hm.", "Well.", CALLS)
    cut = http.post(MESSAGES, json=body | {"max_tokens": whole.usage.output_tokens - 60}).json()
    assert (cut["stop_reason"], cut["content"][-1]["input"]) == ("max_tokens", {})


def test_a_final_assistant_message_is_continued_up_to_a_stop_sequence(http, servers, monkeypatch):
    script(monkeypatch, servers("qwen")[0], " b. END c")
    message = clients(http)[1].messages.create(
        model="model",
        max_tokens=99,
        messages=[user("a"), {"role": "assistant", "content": "It is"}],
        stop_sequences=["other", " END"],
    )
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " END")
    assert [block.text for block in message.content] == [" b."]


def test_an_empty_final_message_or_one_with_calls_is_not_continued(http):
    def count(*last):
        body = {"messages": [user("a"), *last], "tools": ANTHROPIC_TOOLS}
        assert http.post(MESSAGES, json=body | {"max_tokens": 1}).status_code == 200
        return http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]

    call = {"type": "tool_use", "id": "a", "name": "clock", "input": {}}
    empty, calls = ({"role": "assistant", "content": content} for content in ("", [call]))
    assert count() == count(empty) < count(calls)


def test_schemas_are_enforced(http):
    responses, messages = clients(http)
    form = {"type": "json_schema", "schema": WEATHER}
    request = {"model": "model", "extra_body": {"seed": 0}}
    first = responses.responses.create(
        **request,
        input="a",
        text={"format": form | {"name": "a"}},
        reasoning={"effort": "none"},
    )
    second = messages.messages.create(
        **request, max_tokens=999, messages=[user("a")], output_config={"format": form}
    )
    for text in (first.output_text, second.content[-1].text):
        assert json.loads(text)["city"] in ("Oslo", "Liège")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "file_search"}]}, "tools.0 has a tool of type 'file_search'"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "'web_search'",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"input": [user([{"type": "input_file"}])]}, "input.0 has a part of type 'input_file'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call'"),
        ({"input": "a" * 9000}, "maximum context length is 4096"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_responses_refuses_by_name(http, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        clients(http)[0].responses.create(model="model", **{"input": "a"} | fields)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [user([DOCUMENT])]}, "messages.0 has a block of type 'document'"),
        (
            {
                "messages": [
                    user([{"type": "tool_result", "tool_use_id": "a", "content": [DOCUMENT]}])
                ]
            },
            "'document'",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "'web_search_20250305'"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"messages": [user("a" * 9000)]}, "tokens > 4096 maximum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_messages_refuses_by_name(http, fields, named):
    response = http.post(MESSAGES, json={"messages": [user("a")]} | fields)
    error = ErrorResponse.model_validate_json(response.text, strict=True).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert named in error.message


def test_the_guard_speaks_anthropic_s_errors_on_its_routes(http):
    body = {"messages": [user("a" * 9000)]}
    assert http.post(f"{MESSAGES}/count_tokens?beta=true", json=body).json()["input_tokens"] > 9000
    for response, kind in (
        (http.post(MESSAGES, json=body, headers={"x-api-key": "no"}), "authentication_error"),
        (http.post(MESSAGES, json=body | {"model": "other"}), "not_found_error"),
        (http.get(f"{MESSAGES}/batches"), "not_found_error"),
    ):
        assert ErrorResponse.model_validate_json(response.text).error.type == kind


def test_codex_s_web_search_is_left_out_and_logged(http, servers, say, caplog):
    llm, body = servers("qwen")[0], {"input": "a", "tools": FUNCTIONS}
    searching = body | {"tools": [{"type": "web_search", "external_web_access": False}, *FUNCTIONS]}
    plain, offered = (job_of(llm, RESPONSES, x).requests[0].prompt for x in (body, searching))
    assert plain == offered
    say("", "Well.")
    with caplog.at_level(logging.INFO, "sash"):
        assert http.post(RESPONSES, json=searching).json()["status"] == "completed"
        until(lambda: "without the tool web_search" in caplog.text)


@pytest.mark.parametrize("length", [9000, 900_000])
def test_codex_hears_of_an_overlong_prompt_in_its_stream(http, length):
    text = (
        http.post(RESPONSES, json={"input": "a" * length, "stream": True}).raise_for_status().text
    )
    last = json.loads(text.strip().rpartition("data: ")[2])
    assert (last["type"], last["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )
    assert http.post(RESPONSES, json={"input": "a" * length}).status_code == 400


def test_claude_code_s_blocks_add_and_withdraw_tools(servers):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    found = {"type": "tool_reference", "tool_name": "weather"}
    messages = [
        user([{"type": "tool_result", "tool_use_id": "a", "content": [found]}]),
        change("tool_addition", type="tool_reference", name="weather"),
        change(
            "tool_addition", type="tool_definition", definition={"name": "new", "input_schema": {}}
        ),
        change("tool_removal", type="tool_reference", name="clock"),
        user("a"),
    ]
    llm, tools = servers("qwen")[0], [tool | {"defer_loading": True} for tool in ANTHROPIC_TOOLS]
    (request,) = job_of(llm, MESSAGES, {"messages": messages, "tools": tools}).requests
    assert list(request.output_format.tools) == ["weather", "new"]
    assert llm.tokenizer.backend.decode(request.prompt).count("The tool weather is available") == 2


def test_no_tokens_at_all_warms_the_cache(http):
    body = {"messages": [user("warm " * 200)]}
    warmed = Message.model_validate_json(http.post(MESSAGES, json=body | {"max_tokens": 0}).text)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    usage = http.post(MESSAGES, json=body | {"max_tokens": 1}).json()["usage"]
    assert usage["input_tokens"] <= 64 < usage["cache_read_input_tokens"]


def test_a_reply_that_fills_the_context_says_so(http):
    body = {"messages": [user("a" * 4060)], "ignore_eos": True}
    reasons = [http.post(MESSAGES, json=body | {"max_tokens": n}).json() for n in (2, 999, None)]
    assert [reply["stop_reason"] for reply in reasons] == [
        "max_tokens",
        *["model_context_window_exceeded"] * 2,
    ]


def test_a_thinking_budget_is_enforced(http, servers, monkeypatch):
    script(monkeypatch, servers("qwen")[0], "<think>" + "x" * 30 + "<eot>")
    body = {"messages": [user("a")], "thinking": {"type": "enabled", "budget_tokens": 9}}
    thinking, text = http.post(MESSAGES, json=body).json()["content"]
    assert (thinking["thinking"], text["text"]) == ("x" * 9, "x" * 19)


def test_lossy_options_are_named_on_every_route(chat_model):
    named = "int4 weights, 8-bit inputs"
    with serving(sash.LLM(chat_model("qwen"), quantize="int4")) as client:
        for path, body in ((RESPONSES, {"input": "a"}), (MESSAGES, {"messages": [user("a")]})):
            whole, streamed = (
                client.post(path, json=body | {"max_tokens": 1, "stream": x}) for x in (False, True)
            )
            assert whole.headers["sash-not-exact"] == streamed.headers["sash-not-exact"] == named
            assert whole.json()["system_fingerprint"] == f"not exact: {named}"
