"""The server over the real engine, with a tiny model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

import sash
import support
from sash.model.runner import ModelRunner
from sash.server.protocols import ROUTES
from serving import metric, serving, until
from support import assert_pages_conserved, token_ids, with_tokenizer

TEXT = "/v1/completions"


@pytest.fixture
def llm(tiny, tmp_path):
    return sash.LLM(with_tokenizer(tiny("gemma2"), tmp_path), chunk_size=32)


@pytest.fixture
def client(llm):
    with serving(llm) as client:
        yield client


@pytest.fixture(scope="module")
def short_client(tiny, tmp_path_factory):
    weights = tiny("gemma2", max_position_embeddings=64)
    with serving(sash.LLM(with_tokenizer(weights, tmp_path_factory.mktemp("short")))) as client:
        yield client


def complete(client, prompt, **fields):
    return client.post(TEXT, json={"prompt": prompt, **fields}).raise_for_status().json()


@pytest.mark.parametrize("new_tokens", [0, 1, 5])
def test_echo_scores_the_prompt_as_transformers_does(client, tiny, llm, new_tokens):
    prompts, model = [token_ids(70), token_ids(1)], support.load_transformers(tiny("gemma2"))
    fields = {"echo": True, "logprobs": 1, "temperature": 0, "ignore_eos": True}
    choices = complete(client, prompts, max_tokens=new_tokens, **fields)["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        tokens = prompt + llm.generate(prompt, max_tokens=5, ignore_eos=True).tokens[:new_tokens]
        expected = support.log_probs(model, tokens)[:-1]
        scores, top = (choice["logprobs"][key] for key in ("token_logprobs", "top_logprobs"))
        assert scores[0] is top[0] is None
        assert scores[1:] == pytest.approx(
            expected[range(len(expected)), tokens[1:]].tolist(), abs=2e-5
        )
        # As harnesses tell a greedy token.
        greedy = [
            score == max(best.values()) for score, best in zip(scores[1:], top[1:], strict=True)
        ]
        assert greedy == [row.argmax() == t for row, t in zip(expected, tokens[1:], strict=True)]


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_prediction_is_drafted_and_counted(client, in_parts):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 40, "logprobs": True}
    body |= {"seed": 1, "temperature": 2, "logit_bias": dict.fromkeys(range(261, 287), 100)}
    expected = client.post("/v1/chat/completions", json=body).json()["choices"]
    text = expected[0]["message"]["content"]
    content = [{"type": "text", "text": t} for t in (text[:9], text[9:])] if in_parts else text
    body["prediction"] = {"type": "content", "content": content}
    assert client.post("/v1/chat/completions", json=body).json()["choices"] == expected
    until(lambda: metric(client, "sash_tokens_total", kind="accepted") >= 20)
    assert metric(client, "sash_tokens_total", kind="drafted") >= 20


def test_echo_alone_needs_no_work(client):
    (choice,) = complete(client, "a b", echo=True, max_tokens=0)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("a b", "length")
    stray = complete(client, [4 + 0x80] * 4000, echo=True, max_tokens=0)["choices"][0]["text"]
    assert stray == "\ufffd" * 4000


def test_offsets_point_at_the_tokens(client):
    bias = {str(token): 100 for token in range(261, 287)}  # letters
    fields = {"echo": True, "logprobs": 0, "max_tokens": 4, "logit_bias": bias}
    (choice,) = complete(client, "xy az", **fields)["choices"]
    assert choice["logprobs"]["tokens"][:6] == ["<s>", " ", "x", "y", " a", "z"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 2, 4, 5, 6, 7, 8]
    assert choice["text"] == "xy az" + "".join(choice["logprobs"]["tokens"][6:])


def test_choices_differ_and_a_seed_repeats_them(client):
    first, second, other = (complete(client, [5], n=3, seed=s)["choices"] for s in (1, 1, 2))
    assert first == second
    assert len({choice["text"] for choice in first + other}) == 6


def test_prefixes_are_shared_only_under_one_salt(client):
    def cached(salt):
        reply = complete(client, token_ids(400), max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in (None, "a", "b", "a", None)] == [0, 0, 0, 384, 384]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cached, "cdef")) == [0] * 4


@pytest.mark.parametrize("prompt", [[5], token_ids(3000)], ids=["decode", "prefill"])
def test_a_hang_up_frees_its_work_within_a_step(client, llm, monkeypatch, prompt):
    steps, submit, free = [], ModelRunner.submit, threading.Event()

    def held(runner, chunks, draws=()):
        steps.append(chunks)
        assert len(steps) < 3 or free.wait(30)
        return submit(runner, chunks, draws)

    monkeypatch.setattr(ModelRunner, "submit", held)
    body = {"prompt": prompt, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with client.stream("POST", TEXT, json=body):
        until(lambda: len(steps) == 3)
    until(lambda: not client.model.backend._orders.empty())  # the hang-up has been noticed
    free.set()
    until(
        lambda: (
            llm.engine.stats().used_bytes == llm.engine.stats().cached_bytes
            and not llm.cache.running
        )
    )
    assert len(steps) == 3
    assert_pages_conserved(llm.cache)


def test_a_lossy_model_says_so(tiny, tmp_path):
    llm = sash.LLM(with_tokenizer(tiny("gemma2"), tmp_path), quantize="int4")
    with serving(llm) as client:
        assert (
            complete(client, [5])["system_fingerprint"] == "not exact: int4 weights, 8-bit inputs"
        )


def test_a_failed_step_fails_its_requests_and_not_the_server(client, llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "submit", lambda *_: 1 / 0)
        assert client.post(TEXT, json={"prompt": [5]}).status_code == 503
    assert complete(client, [5], ignore_eos=True)["usage"]["completion_tokens"] == 16
    assert metric(client, "sash_cache_used_bytes") == metric(client, "sash_cache_retained_bytes")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": "a" * 7_000_000}, "7,000,000 characters is too long"),
        ({"prompt": ["a", ""]}, "prompt 1: the prompt is empty"),
        ({"prompt": "a", "logit_bias": {"301": 1}}, "the vocabulary has 301"),
        ({"prompt": "a", "presence_penalty": 3}, "from -2 to 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_engine_s_refusals_are_400s(client, body, message):
    response = client.post(TEXT, json=body | {"stream": True})
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_token_limit_is_a_ceiling_and_an_overlong_prompt_has_its_code(tiny, tmp_path):
    folder = with_tokenizer(tiny("gemma2", layout="LG"), tmp_path)
    llm = sash.LLM(folder, kv_budget=sash.LLM(folder).cache.groups.full_attention_bytes(128))
    with serving(llm) as client:
        assert client.get("/v1/models").json()["data"][0]["context_length"] == 128
        reply = complete(client, [5] * 120, max_tokens=10**30, ignore_eos=True)
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["completion_tokens"] == 9
        assert complete(client, [5], min_tokens=20)["usage"]["completion_tokens"] == 20
        for prompt, words in (
            ([[5], [5] * 129], "length is 128 tokens. However, your messages resulted in 129 "),
            (["a", "a" * 900_000], "128 tokens. However, your messages resulted in 89"),
        ):
            error = client.post(TEXT, json={"prompt": prompt}).json()["error"]
            assert (error["code"], words in error["message"]) == ("context_length_exceeded", True)


def test_tokenize_and_detokenize_have_two_dialects(client, llm):
    def post(path, **body):
        return client.post(path, json=body).raise_for_status().json()

    text, messages = "a café €", [{"role": "user", "content": "a"}]
    tokens = llm.tokenizer.encode(text)
    assert post("/tokenize", prompt=text) == {"tokens": tokens, "count": len(tokens)}
    assert post("/tokenize", content=text, add_special=True)["tokens"] == tokens
    assert post("/tokenize", content=text)["tokens"] == tokens[1:]
    assert post("/tokenize", content="€", with_pieces=True)["tokens"][-1]["piece"] == [0xAC]
    chat = llm.inputs.chat(messages, {})
    assert post("/tokenize", messages=messages)["tokens"] == list(chat.prompt)
    assert post("/tokenize", content="a" * 5000)["count"] > 4096
    assert post("/detokenize", tokens=tokens[1:]) == {"content": text, "prompt": text}
    assert post("/detokenize", tokens=[])["content"] == ""
    assert "outside the vocabulary" in client.post("/detokenize", json={"tokens": [-1]}).text
    assert "give one of" in client.post("/tokenize", json={}).text


@pytest.mark.parametrize("path", ROUTES)
def test_no_request_makes_a_500(short_client, path):
    url, spec = str(short_client.base_url), short_client.get("/openapi.json").json()
    for mode in schemathesis.GenerationMode:

        @given(schemathesis.openapi.from_dict(spec)[path]["POST"].as_strategy(generation_mode=mode))
        @settings(max_examples=20, suppress_health_check=list(HealthCheck))
        def check(case):
            if isinstance(case.body, dict):
                case.body.pop("model", None)  # or nearly all would end at a 404
            assert case.call(base_url=url).status_code < 500

        check()
