"""No request can stall the server or take it down."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import sash
from sash.server.body import prepare
from sash.server.protocols.completions import CompletionBody
from serving import serving, until
from support import with_tokenizer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}

# What a message of these words makes the template do stands for any preparation that goes wrong.
MISBEHAVING = """
{%- if messages[-1].content == 'spin' %}
{%- for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{%- elif messages[-1].content == 'swell' %}{{ 'a' * (messages | length * 3 * 10 ** 9) }}
{%- endif %}
{%- for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}assistant:"""


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory):
    return sash.LLM(with_tokenizer(tiny("gemma2"), tmp_path_factory.mktemp("load"), MISBEHAVING))


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm, max_queue=6) as client:
        yield client


def saying(text):
    return HELLO | {"messages": [{"role": "user", "content": text}]}


def with_schema(schema):
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def refusal(response):
    assert response.status_code == 400
    return response.json()["error"]["message"]


def test_a_chain_of_3000_references_is_answered_or_refused(client):
    definitions = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(3000)}
    schema = {"$defs": definitions | {"d3000": {"type": "null"}}, "$ref": "#/$defs/d0"}
    assert client.post(CHAT, json=with_schema(schema)).status_code in (200, 400)
    assert client.post(CHAT, json=HELLO).status_code == 200


def test_a_schema_of_8000_optional_properties_is_answered_or_refused(client):
    schema = {"type": "object", "properties": {f"p{n}": {} for n in range(8000)}}
    assert client.post(CHAT, json=with_schema(schema)).status_code in (200, 400)


def test_preparation_counts_in_the_queue_spares_health_and_ends_with_a_hang_up(client):
    service, leave = client.service, threading.Event()
    body = json.dumps(saying("spin"))

    def stay():
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            leave.wait(60)

    with ThreadPoolExecutor(6) as pool:
        for _ in range(6):
            pool.submit(stay)
        try:
            until(lambda: service.queued == 6 and len(client.model.workers._ready) == 4, 60)
            busy = list(client.model.workers._ready)
            assert client.get("/health").status_code == 200
            assert client.post(CHAT, json=HELLO).status_code == 429
        finally:
            leave.set()
    until(lambda: not service.queued and all(worker.poll() is not None for worker in busy), 20)
    assert client.post(CHAT, json=HELLO).status_code == 200


def test_preparation_is_bounded_in_time(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sash.server.workers.MAX_SECONDS", 0.3)
        assert "0.3 seconds and 2 GiB" in refusal(client.post(CHAT, json=saying("spin")))
    assert client.post(CHAT, json=HELLO).status_code == 200


def test_preparation_is_bounded_in_memory(client):
    assert "2 GiB" in refusal(client.post(CHAT, json=saying("swell")))
    assert client.post(CHAT, json=HELLO).status_code == 200


def test_a_crash_in_preparation_fails_one_request(client):
    def crash_all():
        for worker in list(client.model.workers._ready):
            worker.send_signal(signal.SIGSEGV)
            worker.wait()

    client.post(CHAT, json=HELLO).raise_for_status()
    crash_all()  # while they are idle, which fails no request
    client.post(CHAT, json=HELLO).raise_for_status()
    with ThreadPoolExecutor(1) as pool:
        doomed = pool.submit(client.post, CHAT, json=saying("spin"))
        while not wait([doomed], 0.5).done:
            crash_all()
    assert "could not be prepared" in refusal(doomed.result())
    assert client.post(CHAT, json=HELLO).status_code == 200


def test_a_worker_that_cannot_start_is_the_server_s_fault(llm, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with serving(llm) as client:
        assert client.post(CHAT, json=HELLO).status_code == 503
        monkeypatch.undo()
        until(lambda: client.post(CHAT, json=HELLO).status_code == 200)


def test_an_echo_is_limited_over_all_its_choices(llm):
    body = json.dumps({"prompt": ["a" * 70_000], "echo": True, "n": 128, "max_tokens": 0}).encode()
    inputs = sash.LLM(llm.engine.config.model, streaming=sash.Window(8)).inputs
    with pytest.raises(sash.SashError, match="8,388,608 characters"):
        prepare(inputs, CompletionBody, body, ["model"], None)


@pytest.mark.parametrize("stream", [False, True])
def test_too_many_log_probabilities_are_refused_before_any_work(client, stream):
    body = {"prompt": [5] * 2000, "echo": True, "logprobs": 20, "n": 32, "stream": stream}
    assert "1,048,576 log-probabilities" in refusal(client.post(TEXT, json=body))


def test_a_default_length_gives_way_to_the_limit_on_log_probabilities(llm):
    body = {"prompt": [5], "logprobs": 20, "n": 128, "max_tokens": None}
    inputs = llm.inputs.for_server()

    def lengths(**fields):
        job = prepare(inputs, CompletionBody, json.dumps(body | fields).encode(), ["model"], None)
        return {request.max_tokens for request in job.requests}

    assert lengths() == {2**20 // (128 * 21)}
    assert lengths(max_tokens=1000, stream=True) == {1000}
    with pytest.raises(sash.SashError, match="log-probabilities"):
        lengths(max_tokens=1000)


def test_8_mib_of_prose_or_of_brackets_is_refused(client):
    prose = "The sash slides up and down. " * 285_000
    assert "too long" in refusal(client.post(CHAT, json=saying(prose)))
    assert "too long" in refusal(client.post(TEXT, json={"prompt": prose}))
    assert "opening brackets" in refusal(client.post(CHAT, json=HELLO | {"a": [[]] * 2_000_000}))
