"""The protocol, over a backend that plays a script. Replies must fit the openai package's types."""

import asyncio
import json
import pickle
import re
import threading
from dataclasses import replace

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from sash import LLM
from sash.engine.request import EngineStats, Stats, Update
from sash.errors import SashError
from sash.model.logprobs import TokenLogprob
from sash.server.errors import ApiError
from sash.server.guard import MAX_BODY_BYTES
from sash.text.reply.output import CallDelta, TextDelta
from serving import in_thread, metric, until
from support import with_tokenizer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "hello"}]}
# The byte E2, which is part of a character; and "a", both as a letter and as a byte.
HALF = TokenLogprob(4 + 0xE2, -1.5, [(261, -0.5), (4 + ord("a"), -0.7)])
END = TokenLogprob(2, -0.1)


def update(index, text="", token=None, finish_reason=None, reasoning="", calls=()):
    """For the choice of that index. Its prompt counts as 7 tokens, 2 of them cached."""
    stats = Stats(7, 2, 0, 0, 0, 0, "", ()) if finish_reason else None
    tokens = {"tokens": [token], "text_offsets": [0]} if token else {}
    texts = (TextDelta("reasoning", reasoning), TextDelta("content", text))
    deltas = [*(delta for delta in texts if delta.text), *calls]
    return Update(index, deltas=deltas, finish_reason=finish_reason, stats=stats, **tokens)


class Scripted:
    """An item of the script is a step's updates, an error, or an event to wait for."""

    def __init__(self):
        self.jobs, self.open, self.script, self.alive = [], 0, None, True

    async def run(self, job):
        self.jobs.append(job)
        self.open += 1
        ends = [update(i, "b", END, "stop") for i in range(len(job.requests))]
        starts = [update(i, f"{i}", HALF) for i in range(len(job.requests))]
        try:
            for item in self.script or [[], starts, ends[::-1]]:
                if isinstance(item, Exception):
                    raise item
                while isinstance(item, threading.Event) and not item.is_set():
                    await asyncio.sleep(0.005)
                if isinstance(item, list):
                    yield [replace(u, request_id=job.requests[u.request_id].id) for u in item]
        finally:
            self.open -= 1

    async def stats(self):
        return {"0": EngineStats(1, 2, 3, 4, 5, 6)}

    async def healthy(self):
        return self.alive


@pytest.fixture(scope="module")
def inputs(tiny, tmp_path_factory):
    folder = with_tokenizer(tiny("gemma2"), tmp_path_factory.mktemp("protocol"))
    return LLM(folder).inputs


@pytest.fixture(scope="module")
def running(inputs):
    with in_thread(backend := Scripted(), inputs, max_queue=4) as client:
        client.service.keep_alive_seconds = 0.05
        yield backend, client


@pytest.fixture
def backend(running):
    until(lambda: not running[0].open)
    running[0].__init__()
    return running[0]


@pytest.fixture
def client(running, backend):
    return running[1]


def events(response):
    *lines, last = [line[6:] for line in response.text.split("\n\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines], last


def assert_error(response, status, message):
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert message in response.json()["error"]["message"]


def test_a_chat_reply(client):
    raw = client.post(CHAT, json=HELLO | {"n": 2, "logprobs": True}).text
    reply = ChatCompletion.model_validate_json(raw, strict=True)
    assert [(c.index, c.message.content) for c in reply.choices] == [(0, "0b"), (1, "1b")]
    streamed, _ = events(client.post(CHAT, json=HELLO | {"logprobs": True, "stream": True}))
    for response in (json.loads(raw), streamed[1]):
        assert response["choices"][0]["logprobs"]["refusal"] is None
    (entry,) = reply.choices[0].logprobs.content
    assert (entry.token, entry.bytes, entry.logprob) == (r"bytes:\xe2", [0xE2], -1.5)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 4, 11)
    assert usage.prompt_tokens_details.cached_tokens == 2


@pytest.mark.parametrize("usage", [False, True])
def test_a_chat_stream(client, backend, usage):
    parts = [CallDelta(0, "id", "clock", "{"), CallDelta(0, arguments="}"), CallDelta(1, "b", "c")]
    last = update(0, "", END, "tool_calls", calls=parts)
    backend.script = [
        [],
        [update(0, reasoning="r")],
        [update(0, "", HALF)],
        [update(0, "a")],
        [last],
    ]
    body = HELLO | {"stream": True, "stream_options": {"include_usage": usage}}
    chunks, end = events(client.post(CHAT, json=body))
    chunks = [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks]
    role, thought, text, first, calls = (chunk.choices[0] for chunk in chunks[:5])
    assert (role.delta.role, thought.delta.reasoning_content) == ("assistant", "r")
    assert (text.delta.content, text.finish_reason) == ("a", None)
    assert [
        (c.index, c.id, c.function.name, c.function.arguments)
        for c in first.delta.tool_calls + calls.delta.tool_calls
    ] == [(0, "id", "clock", "{}"), (1, "b", "c", "")]
    assert (calls.finish_reason, end, len({c.id for c in chunks})) == ("tool_calls", "[DONE]", 1)
    assert [(c.choices, c.usage.total_tokens) for c in chunks[5:]] == [([], 9)] * usage


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), ([1, 2], [[1, 2]]), (["a", "b"], ["a", "b"]), ([[1], [2]], [[1], [2]])],
)
def test_the_forms_of_a_prompt(client, backend, inputs, prompt, prompts):
    raw = client.post(TEXT, json={"prompt": prompt, "n": 2, "logprobs": 0}).text
    reply = Completion.model_validate_json(raw, strict=True)
    asked = [(request.prompt, request.max_tokens) for request in backend.jobs[0].requests[::2]]
    assert asked == [(inputs.tokens(prompt), 16) for prompt in prompts]
    assert [choice.text for choice in reply.choices] == [f"{i}b" for i in range(2 * len(prompts))]
    assert reply.choices[0].logprobs.top_logprobs[0] == {"a": -0.5, r"bytes:\xe2": -1.5}
    assert reply.usage.prompt_tokens == 7 * len(prompts)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"max_tokens": 3.0, "top_p": 1.0}, {"max_tokens": 3, "top_p": 1}),
        ({"max_completion_tokens": 3, "max_tokens": None}, {"max_tokens": 3}),
        (
            {"max_tokens": -1, "top_k": -1, "seed": -1},
            {"seed": None, "max_tokens": 4096, "top_k": 0},
        ),
        ({"logit_bias": {"5": -100}, "seed": -2}, {"logit_bias": {5: -100}, "seed": 2**64 - 2}),
        ({"stop": "a", "temperature": 0.5}, {"stop": ("a",), "temperature": 0.5}),
        ({"stop_token_ids": [3], "min_p": 0.1}, {"stop_token_ids": (3,), "min_p": 0.1}),
        ({"repeat_penalty": 1.2, "min_tokens": 2}, {"repetition_penalty": 1.2, "min_tokens": 2}),
        ({"user": "a", "store": True, "novel": 1, "mirostat": 0, "audio": None}, {}),
    ],
)
def test_fields_reach_the_engine(client, backend, fields, options):
    assert client.post(CHAT, json=HELLO | fields).status_code == 200
    (request,) = backend.jobs[0].requests
    assert options.items() <= (vars(request.params) | {"max_tokens": request.max_tokens}).items()


@pytest.mark.parametrize(
    ("response_format", "schema"),
    [
        ({"type": "text"}, None),
        ({"type": "json_object"}, {"type": "object"}),
        ({"type": "json_schema", "json_schema": {"name": "a"}}, {}),
    ],
)
def test_a_response_format_becomes_a_grammar(client, backend, inputs, response_format, schema):
    client.post(CHAT, json=HELLO | {"response_format": response_format}).raise_for_status()
    expected = inputs.chat(HELLO["messages"], {"json_schema": schema}).output_format.grammar
    assert pickle.dumps(backend.jobs[0].requests[0].output_format.grammar) == pickle.dumps(expected)


def test_template_switches_reach_the_template(load):
    inputs, switches = load("harmony").inputs, {"reasoning_effort": "low"}
    with in_thread(backend := Scripted(), inputs) as client:
        for fields in (switches, {"chat_template_kwargs": switches}, {}):
            client.post(CHAT, json=HELLO | fields).raise_for_status()
    direct, nested, default = (job.requests[0].prompt for job in backend.jobs)
    assert direct == nested == inputs.chat(HELLO["messages"], switches).prompt != default


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"messages": []}, "messages: List should have at least 1"),
        (CHAT, {"messages": [{"role": "king"}]}, "messages.0.role"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"n": 129}, "n: Input should be less than or equal to 128"),
        (CHAT, {"stop": ["a"] * 33}, "stop"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "at most 1024 items"),
        (CHAT, {"max_tokens": 0}, "at least 1"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"modalities": ["audio"]}, "modalities is not supported"),
        (CHAT, {"verbosity": "low"}, "verbosity is not supported"),
        (CHAT, {"min_tokens": 5, "max_tokens": 4}, "min_tokens must be at most max_tokens"),
        (CHAT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "differ"),
        (CHAT, {"add_generation_prompt": False}, "only with continue_final_message"),
        (CHAT, {"continue_final_message": True}, "only a final assistant message"),
        (CHAT, {"functions": [{}]}, "functions is not supported"),
        (CHAT, {"echo": True}, "echo is not supported"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": 1}}, "enable_thinking true or false"),
        (CHAT, {"tools": [{"a": json.loads("[" * 70 + "]" * 70)}]}, "nested more than 64 deep"),
        (TEXT, {"suffix": "a"}, "cannot fill in the middle"),
        (TEXT, {"best_of": 3}, "best_of"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, "the limit is 128"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_fields_are_named(client, backend, path, fields, message):
    body = (HELLO if path == CHAT else {"prompt": "a"}) | fields
    assert_error(client.post(path, json=body), 400, message)
    assert not backend.jobs


def test_other_errors_have_the_same_shape(client, backend):
    as_json = {"headers": {"content-type": "application/json"}}
    assert_error(client.post(CHAT, content="{", **as_json), 400, "not JSON")
    assert_error(client.post(CHAT, content="[" * 100_000, **as_json), 400, "body")
    assert_error(
        client.post(TEXT, content='{"prompt": "a", "top_p": NaN}', **as_json), 400, "top_p"
    )
    assert_error(client.post(CHAT, json=HELLO | {"model": "gpt"}), 404, "this server has model")
    assert_error(client.get("/v1/images"), 404, "the routes are POST /v1/chat/completions, ")
    assert_error(client.get(CHAT), 405, "Not Allowed")
    for error, status in ((SashError("cause"), 400), (ApiError(503, "cause"), 503)):
        backend.script = [error]
        assert_error(client.post(CHAT, json=HELLO | {"stream": True}), status, "cause")
        backend.script = [[], error]
        assert_error(client.post(CHAT, json=HELLO), status, "cause")
        _, last = events(client.post(CHAT, json=HELLO | {"stream": True}))
        assert json.loads(last)["error"]["message"] == "cause"


def test_models_health_and_metrics(client, backend):
    (card,) = client.get("/v1/models").json()["data"]
    assert client.get("/v1/models/model").json() == card
    assert card["context_length"] == card["max_model_len"] == 6
    assert client.get("/health").status_code == 200
    backend.alive = False
    assert_error(client.get("/health"), 503, "no engine")
    before = metric(client, "sash_tokens_total", kind="completion")
    client.post(CHAT, json=HELLO)
    until(lambda: metric(client, "sash_tokens_total", kind="completion") == before + 2)
    assert metric(client, "sash_waiting_sequences") == 2


def test_a_silent_stream_is_kept_alive_and_a_full_queue_refuses(client, backend):
    backend.script = [[], threading.Event()]
    with client.stream("POST", CHAT, json=HELLO | {"stream": True, "n": 4}) as stream:
        lines = stream.iter_lines()
        assert ": keep-alive" in lines
        refusal = client.post(CHAT, json=HELLO)
        assert_error(refusal, 429, "queue of 4")
        assert refusal.headers["retry-after"] == "1"
    until(lambda: not backend.open)
    backend.script = None
    until(lambda: client.post(CHAT, json=HELLO).status_code == 200)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_before_the_first_byte_cancels(client, backend, stream):
    backend.script = [threading.Event()]
    with pytest.raises(Exception, match="timed out"):
        client.post(CHAT, json=HELLO | {"stream": stream}, timeout=0.2)
    until(lambda: backend.jobs and not backend.open)


def test_a_web_page_cannot_drive_it(client, backend):
    for kind in ("text/plain", "text/plain; application/json", "multipart/form-data", None):
        headers = {"content-type": kind} if kind else {}
        assert_error(client.post(CHAT, content=json.dumps(HELLO), headers=headers), 415, "json")
    for host in ("evil.example", "127.0.0.1.evil.example", "localhost.evil.example:80", "[", ""):
        assert_error(client.post(CHAT, json=HELLO, headers={"host": host}), 403, "Host")
    asking = {"origin": "https://evil.example", "access-control-request-method": "POST"}
    assert "access-control-allow-origin" not in client.options(CHAT, headers=asking).headers
    assert not backend.jobs
    for host in ("localhost:1", "[::1]:8000", "127.0.0.1"):
        assert client.post(CHAT, json=HELLO, headers={"host": host}).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused(client, chunked):
    body = b" " * (MAX_BODY_BYTES + 1)
    headers = {"content-type": "application/json"}
    response = client.post(CHAT, content=iter([body]) if chunked else body, headers=headers)
    assert_error(response, 413, "33,554,432 bytes")


def test_keys_guard_the_routes_and_part_the_cache(inputs):
    with in_thread(backend := Scripted(), inputs, keys=["one", "two"]) as client:
        for given in ("", "Bearer", "Bearer on", "Bearer onee", "Basic one", "one"):
            for path in ("/v1/models", "/metrics", "/openapi.json"):
                assert_error(client.get(path, headers={"authorization": given}), 401, "API key")
        assert client.get("/health").status_code == 200
        for key, salt in (("one", None), ("one", None), ("two", None), ("one", "a"), ("two", "a")):
            headers = {"authorization": f"Bearer {key}", "host": "any.example"}
            client.post(CHAT, json=HELLO | {"cache_salt": salt}, headers=headers).raise_for_status()
    first, again, *others = (job.requests[0].salt for job in backend.jobs)
    assert first == again
    assert len({first, *others}) == 4

    with in_thread(backend := Scripted(), inputs, keys=["two", "one"]) as client:
        assert_error(client.post(CHAT, json=HELLO, headers={"x-api-key": "on"}), 401, "API key")
        client.post(CHAT, json=HELLO, headers={"x-api-key": "one"}).raise_for_status()
    assert backend.jobs[0].requests[0].salt == first  # for a cache that outlives the server


def test_each_request_leaves_one_line_without_its_text(client, backend, caplog):
    caplog.set_level("INFO", "sash")
    secret = {"messages": [{"role": "user", "content": "secret"}]}
    client.get("/health")
    for count, (path, body) in enumerate(
        [(CHAT, secret), (f"{CHAT}?secret", {"secret": 1}), ("/a%0Ab?secret", secret)], 1
    ):
        client.post(path, json=body)
        until(lambda count=count: len(caplog.messages) == count)
    client.post(CHAT, content="secret")
    until(lambda: len(caplog.messages) == 4)
    assert [re.sub(r"\d+\.\d{3} s", "T", line) for line in caplog.messages] == [
        f"POST {CHAT} 200 completed | 7 prompt tokens (2 cached) | 2 new, the first after T"
        " | T in all",
        f"POST {CHAT} 400 refused | T in all",
        "POST /a%0Ab 404 | T in all",
        f"POST {CHAT} 415 | T in all",
    ]


@pytest.mark.parametrize(
    ("path", "body", "alive", "failure"),
    [
        ("/v1/messages", HELLO, "event: ping", {"type": "api_error", "message": "cause"}),
        (
            "/v1/responses",
            {"input": "hello"},
            "event: response.in_progress",
            {"code": "server_error", "message": "cause"},
        ),
    ],
)
def test_named_events_keep_a_stream_alive_and_end_it_on_an_error(
    client, backend, path, body, alive, failure
):
    backend.script = [[], resume := threading.Event(), ApiError(503, "cause")]
    with client.stream("POST", path, json=body | {"stream": True}) as stream:
        lines = stream.iter_lines()
        assert all(alive in lines for _ in range(3))
        resume.set()
        last = json.loads(list(filter(None, lines))[-1].removeprefix("data: "))
    assert last.get("response", last)["error"] == failure
