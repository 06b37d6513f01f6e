"""`sash serve` as a process, under the official client."""

import json
import os
import re
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import httpx
import openai
import psutil
import pydantic
import pytest

import support
from serving import SASH, as_process, metric, until
from support import token_ids, with_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /completions

UNBOUNDED = {"model": "", "max_tokens": 10**6, "extra_body": {"ignore_eos": True}, "stream": True}


def connect(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return with_tokenizer(
        tiny("gemma2", max_position_embeddings=10**6), tmp_path_factory.mktemp("served")
    )


@pytest.mark.hub
def test_the_openai_client_on_a_trained_model(tmp_path):
    with as_process(tmp_path / "log", support.SMOL, SASH_API_KEY="one two") as (_, url):
        client = connect(url, "two")
        (name,) = (card.id for card in client.models.list())
        with pytest.raises(openai.AuthenticationError):
            connect(url).models.list()

        line = "I saw a 🪟 and a door.\n"  # the window takes three tokens
        plain = {"model": name, "prompt": line * 12, "temperature": 0, "max_tokens": 24}
        whole = client.completions.create(**plain).choices[0].text
        assert whole.startswith(line * 2)
        for stop, expected in ((None, whole), ("w a 🪟 a", "I sa"), (["🪟!", "r.\nI"], line[:-3])):
            reply = client.completions.create(**plain, stop=stop)
            chunks = client.completions.create(**plain, stop=stop, stream=True)
            assert "".join(c.choices[0].text for c in chunks) == reply.choices[0].text == expected
        assert reply.usage.prompt_tokens_details.cached_tokens >= 128

        messages = [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "What is the capital of Peru?"}]},
        ]
        chat = {"model": name, "messages": messages, "max_completion_tokens": 24, "seed": 1}
        chat |= {"n": 2, "temperature": 0.3, "logprobs": True, "top_logprobs": 2}
        with client.chat.completions.stream(**chat) as stream:
            streamed = stream.until_done().current_completion_snapshot.choices
        for one, other in zip(
            client.chat.completions.create(**chat).choices, streamed, strict=True
        ):
            assert "Lima" in one.message.content == other.message.content
            assert one.logprobs.model_dump() == other.logprobs.model_dump()
            assert "".join(entry.token for entry in one.logprobs.content) == one.message.content

        class City(pydantic.BaseModel):
            capital: str = pydantic.Field(max_length=12)
            coastal: bool

        parsed = client.chat.completions.parse(model=name, messages=messages, response_format=City)
        assert isinstance(parsed.choices[0].message.parsed, City)
        tools = [openai.pydantic_function_tool(City)]
        called = client.chat.completions.parse(
            model=name,
            messages=messages,
            tools=tools,
            tool_choice="required",
            temperature=0,
            max_tokens=80,
        )
        assert isinstance(called.choices[0].message.tool_calls[0].function.parsed_arguments, City)
        image = {"type": "image_url", "image_url": {"url": f"{url}/health"}}
        with pytest.raises(openai.BadRequestError, match="this model cannot see"):
            client.chat.completions.create(
                model=name, messages=[{"role": "user", "content": [image]}]
            )
    first, *lines = (tmp_path / "log").read_text().splitlines()
    assert first == f"serving {name} at {url}/v1"
    words = "GET POST v1 models chat completions completed cancelled refused prompt tokens cached"
    words += " new the first after s in all"  # and so none of a prompt's
    assert (
        {"completed", "cached"}
        <= set(re.findall(r"[^\W\d]\w*", " ".join(lines)))
        <= {*words.split()}
    )


def test_sigterm_lets_running_requests_finish(model, tmp_path):
    with as_process(tmp_path / "log", model) as (process, url):
        options = UNBOUNDED | {"max_tokens": 3000, "stream_options": {"include_usage": True}}
        stream = connect(url).completions.create(prompt=[5], **options)
        next(stream)
        process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 3000
        assert process.wait(30) == 0


def test_a_bad_address_or_key_is_refused_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in (
            (["--host", "0.0.0.0"], "needs an API key"),
            (["--api-key", ""], "and not empty"),
            (["--port", str(taken.getsockname()[1])], "already in use"),
        ):
            done = subprocess.run(
                [SASH, "serve", "/none", *arguments], capture_output=True, text=True
            )
            assert (done.returncode, message in done.stderr) == (1, True), done.stderr


def test_replicas_keep_prefixes_stay_on_loopback_and_survive_a_death(model, tmp_path):
    flags = ["--replicas", 2, "--draft", os.path.relpath(model)]
    with as_process(tmp_path / "log", model, *flags, RAY_ADDRESS="") as (process, url):
        client, http = connect(url), httpx.Client(base_url=url, timeout=60)
        assert http.get("/health").status_code == 200
        family = psutil.Process(process.pid).children(recursive=True)
        for member in (psutil.Process(process.pid), *family):
            assert "dashboard/dashboard.py" not in " ".join(member.cmdline())
            for link in member.net_connections():
                for end in filter(None, (link.laddr, link.raddr)):
                    assert ip_address(end.ip.removeprefix("::ffff:")).is_loopback, (member, link)

        def second_turn(seed):
            messages = [{"role": "user", "content": json.dumps(token_ids(60, seed))}]
            for _ in range(2):
                reply = client.chat.completions.create(model="", messages=messages, max_tokens=2)
                messages += [reply.choices[0].message, {"role": "user", "content": "a"}]
            return reply.usage.prompt_tokens_details.cached_tokens

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(second_turn, range(16)))
        with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
            client.completions.create(model="", prompt=[999])

        def listen_to(stream):
            with stream:
                try:
                    return any(enough.is_set() for _ in stream)
                except openai.APIError as error:
                    return error.message

        enough = threading.Event()
        streams = [client.completions.create(prompt=[seed], **UNBOUNDED) for seed in range(16)]
        victim, _ = (member for member in family if "ServeReplica" in " ".join(member.cmdline()))
        with ThreadPoolExecutor(len(streams)) as pool:
            try:
                endings = [pool.submit(listen_to, stream) for stream in streams]
                victim.kill()
                until(lambda: any(ending.done() for ending in endings), seconds=60)
            finally:
                enough.set()
        gone = "the replica that had this request is gone; try again"
        assert {ending.result() for ending in endings} == {True, gone}
        for seed in range(16):
            assert client.completions.create(model="", prompt=[seed], max_tokens=2).choices
        until(lambda: metric(http, "sash_running_sequences") == 0)
    assert process.returncode == 0
    assert not psutil.wait_procs(family, timeout=30)[1]
