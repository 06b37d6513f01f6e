"""Several models behind one port, web pages, and stopping."""

import json
import random
import signal
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest

import sash
from encoder_models import words
from sash.engine.config import EngineConfig
from sash.server.exchange import Service
from sash.server.listing import list_models, names_of
from sash.server.models import Models
from sash.system import machine
from serving import as_process, serving, serving_from, until
from support import edited, with_tokenizer

TEXT = "/v1/completions"
ENDLESS = {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": None}


@pytest.fixture(scope="module")
def folders(tiny, tiny_encoder, tmp_path_factory):
    decoders = {"a": "mistral", "b": "gemma2"}
    made = {n: with_tokenizer(tiny(f), tmp_path_factory.mktemp(n)) for n, f in decoders.items()}
    return made | {"e": tiny_encoder("modernbert")}


@contextmanager
def with_room_for(count, folders, idle_seconds=None):
    """The client's `open` lists how many models were open after each load."""
    named = [([name], str(folder)) for name, folder in folders.items()]
    listed, _ = list_models(named, EngineConfig(named[0][1], kv_budget=10**7), None)
    alive, counts = set(), []

    def counted(model):
        def load():
            loaded = model.load()
            alive.add(model)
            counts.append(len(alive))
            close = loaded.close
            loaded.close = lambda: (close(), alive.remove(model))
            return loaded

        return replace(model, load=load, size=1)

    service = Service(Models([*map(counted, listed)], count, idle_seconds), 256)
    with serving_from(service) as client:
        client.open = counts
        yield client


def loaded(client):
    return "".join(card["id"] for card in client.get("/v1/models").json()["data"] if card["loaded"])


def ask(client, name, seed=0):
    if name == "e":
        body = {"model": name, "input": words(20, seed)}
        return (
            client.post("/v1/embeddings", json=body)
            .raise_for_status()
            .json()["data"][0]["embedding"]
        )
    body = {"model": name, "prompt": [5 + seed] * 9, "max_tokens": 4, "seed": seed, "logprobs": 0}
    reply = client.post(TEXT, json=body | {"ignore_eos": True}).raise_for_status().json()
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def test_mixed_requests_get_the_bits_of_separate_engines(folders):
    llms, encoder = {n: sash.LLM(folders[n]) for n in "ab"}, sash.Encoder(folders["e"])
    names = random.Random(0).choices("abe", k=60)
    with with_room_for(2, folders) as client, ThreadPoolExecutor(30) as pool:
        answers = list(pool.map(lambda seed: ask(client, names[seed], seed), range(60)))
    assert (len(client.open) > 2, max(client.open)) == (True, 2)
    for seed, (name, answer) in enumerate(zip(names, answers, strict=True)):
        if name == "e":
            assert answer == encoder.embed([words(20, seed)])[0].tolist()
        else:
            options = {"max_tokens": 4, "seed": seed, "temperature": 1, "ignore_eos": True}
            assert answer == llms[name].generate([5 + seed] * 9, **options).logprobs


def test_the_idle_model_gives_way_and_a_running_one_never_does(folders):
    with with_room_for(2, folders) as client:
        cards = client.get("/v1/models").json()["data"]
        assert (loaded(client), cards[1]["context_length"]) == ("a", 4096)
        with client.stream("POST", TEXT, json=ENDLESS) as stream:  # of the default, used first
            lines = stream.iter_lines()
            next(lines)
            ask(client, "b"), ask(client, "e")
            assert loaded(client) == "ae"
            assert all("error" not in next(lines) for _ in range(50))
        ask(client, "e"), ask(client, "b")
        assert loaded(client) == "be"
        unknown = client.post(TEXT, json={"model": str(folders["a"]), "prompt": "a"})
        assert (unknown.status_code, "has a, b, e" in unknown.text) == (404, True)


def test_a_load_waits_for_a_busy_model_to_finish(folders, monkeypatch):
    monkeypatch.setattr("sash.server.models._PATIENCE_SECONDS", 0)
    with with_room_for(1, folders) as client, ThreadPoolExecutor(1) as pool:
        with client.stream("POST", TEXT, json=ENDLESS) as stream:
            lines, waiting = stream.iter_lines(), pool.submit(ask, client, "e")
            until(
                lambda: (
                    next(lines) is not None
                    and not client.service.models._taking.keys() & {client.service.models.listed[0]}
                )
            )
            assert all("error" not in next(lines) for _ in range(50))
            assert (waiting.done(), loaded(client)) == (False, "a")
        assert waiting.result()


def test_a_failed_load_leaves_the_others_serving_and_idle_ones_close(folders, tmp_path):
    weights = edited(folders["b"], tmp_path) / "model.safetensors"
    with with_room_for(2, {"a": folders["a"], "b": tmp_path}, idle_seconds=0.3) as client:
        whole = weights.read_bytes()
        weights.write_bytes(whole[:999])
        failed = client.post(TEXT, json={"model": "b", "prompt": "a"})
        assert (failed.status_code, "b could not be loaded" in failed.text) == (503, True)
        assert ask(client, "a")
        weights.write_bytes(whole)
        assert ask(client, "b")
        until(lambda: not loaded(client))
        assert client.get("/health").status_code == 200


def test_what_cannot_run_is_refused_at_the_start(folders, run, tmp_path):
    other = edited(folders["b"], tmp_path / "other", model_type="mamba")
    for arguments, message in (
        ([f"x={other}"], "'mamba' is not supported"),
        ([folders["a"]], "two models are named"),
        ([f"x={folders['e']}", "--memory", "1MB"], "leaves its models 0"),
        ([folders["b"], "--replicas", 2], "serves one model"),
    ):
        code, _, err = run("serve", folders["a"], *arguments, "--port", 0)
        assert (code, message in err) == (1, True), err


def test_the_names_of_a_model():
    assert names_of("x=dir/a.gguf") == (["x", "a.gguf", "a"], "dir/a.gguf")
    assert names_of("ollama:phi:latest")[0] == ["ollama:phi:latest", "phi:latest", "phi"]
    assert names_of("org/repo", "local") == (["local"], "org/repo")


def test_only_a_named_page_may_call(folders):
    llm, page = sash.LLM(folders["a"]), "http://localhost:3000"
    asking = {"access-control-request-method": "POST"}
    asking["access-control-request-headers"] = "authorization,content-type"
    for origins, allowed in (([], None), ([page], page)):
        with serving(llm, keys=["key"], origins=origins) as client:
            for origin, expected in ((page, allowed), ("http://localhost:3001", None)):
                preflight = client.options(TEXT, headers=asking | {"origin": origin})
                reply = client.post(TEXT, json={}, headers={"origin": origin})
                assert reply.status_code == 401
                for response in (preflight, reply):
                    assert response.headers.get("access-control-allow-origin") == expected


def test_a_second_ctrl_c_gives_each_client_an_error(folders, tmp_path):
    log, started = tmp_path / "log", threading.Event()

    def listen(url):
        with httpx.stream("POST", url + TEXT, json=ENDLESS, timeout=60) as stream:
            return [started.set() or line for line in stream.iter_lines() if line][-1]

    with as_process(log, folders["a"]) as (process, url), ThreadPoolExecutor(2) as pool:
        assert httpx.get(f"{url}/api/tags%0Aforged").status_code == 404
        whole = pool.submit(httpx.post, url + TEXT, json=ENDLESS | {"stream": False}, timeout=60)
        streamed = pool.submit(listen, url)
        until(lambda: 'replica="0"} 2.0' in httpx.get(f"{url}/metrics").text)
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as silent:
            head = "Host: localhost\r\nContent-Type: application/json\r\nContent-Length: 9"
            silent.sendall(f"POST {TEXT} HTTP/1.1\r\n{head}\r\n\r\n".encode())
            process.send_signal(signal.SIGINT)
            until(lambda: "waiting for 2 running requests" in log.read_text())
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 0
        assert whole.result().status_code == 503
        assert "was stopped" in json.loads(streamed.result()[6:])["error"]["message"]
    assert "Traceback" not in log.read_text()
    assert "GET /api/tags%0Aforged 404" in log.read_text()


def test_a_closed_model_leaves_none_of_its_weights(folders, monkeypatch):
    named, mappings, map_zeros = [([n], str(f)) for n, f in folders.items()], [], machine.map_zeros

    def watched(size):
        mappings.append(weakref.ref(mapping := map_zeros(size)))
        return mapping

    monkeypatch.setattr(machine, "map_zeros", watched)
    for model in list_models(named, EngineConfig(named[0][1]), None)[0]:
        (kept := model.load()).close()
        assert (kept.tokenizer is not None, len(mappings) > 9) == (True, True)
        assert not any(mapping() for mapping in mappings)
