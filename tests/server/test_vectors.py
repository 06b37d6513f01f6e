"""An encoder behind the server, `sash batch` and `sash embed`."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

import sash
from encoder_models import words
from sash.engine.encoder.inputs import EncoderRequest
from sash.model.encoder.spec import Encoded
from serving import as_process, metric, serving

TEXTS = [words(n, n) for n in (90, 0, 1, 17, 200)]


@pytest.fixture(scope="module")
def embedder(tiny_encoder):
    return sash.Encoder(tiny_encoder("modernbert"), chunk_size=120)


@pytest.fixture(scope="module")
def client(tiny_encoder):
    with serving(sash.Encoder(tiny_encoder("modernbert"), chunk_size=120)) as client:
        yield client


def vectors_of(response):
    assert response.status_code == 200, response.text
    return np.array([item["embedding"] for item in response.json()["data"]], np.float32)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 5}], ids=str)
def test_openai_s_client_gets_the_library_s_bits(client, embedder, options):
    before = metric(client, "sash_tokens_total", kind="prompt")
    create = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="-").embeddings.create
    reply = create(model="model", input=TEXTS, **options)
    assert [item.index for item in reply.data] == [0, 1, 2, 3, 4]
    expected = embedder.embed(TEXTS, dimensions=options.get("dimensions"))
    assert np.array_equal([item.embedding for item in reply.data], expected)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == 318
    assert metric(client, "sash_tokens_total", kind="prompt") == before + 318
    assert create(model="model", input=TEXTS[0], **options).data[0] == reply.data[0]


def test_many_clients_get_their_own_vectors(client, embedder):
    batches = [[words(7 * i % 150, i + j) for j in range(1 + i % 9)] for i in range(40)]
    with ThreadPoolExecutor(12) as pool:
        replies = pool.map(
            lambda texts: client.post("/v1/embeddings", json={"input": texts}), batches
        )
        for texts, reply in zip(batches, replies, strict=True):
            assert np.array_equal(vectors_of(reply), embedder.embed(texts))
    assert metric(client, "sash_running_sequences") == 0


def test_a_short_request_shares_the_next_step_of_a_long_one(embedder):
    engine, text = embedder.engine, Encoded([5] * 30)
    long, short = EncoderRequest([text] * 100), EncoderRequest([text])
    engine.add(long)
    engine.step()
    engine.add(short)
    updates = {update.request_id: (len(update.vectors), update.is_last) for update in engine.step()}
    assert updates == {long.id: (3, False), short.id: (1, True)}
    engine.abort(long.id)
    assert engine.step() == []


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("embeddings", {"input": [1, 2]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": []}, "input is empty"),
        ("embeddings", {"input": ["a", None]}, "input"),
        (
            "embeddings",
            {"input": ["a", words(400)]},
            "input 1: it has 402 tokens, and the model takes 300",
        ),
        ("embeddings", {"input": "a", "dimensions": 33}, "at most 32"),
        ("embeddings", {"input": "a", "input_type": "poem"}, "no prompt named 'poem'"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 5}, "not supported"),
        ("rerank", {"query": "a", "documents": ["b"]}, "no reranker"),
        ("completions", {"prompt": "a"}, "is an encoder"),
    ],
)
def test_bad_requests(client, path, body, message):
    response = client.post(f"/v1/{path}", json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_truncate_and_the_stated_limit(client, embedder):
    body = {"input": words(400), "truncate": True, "input_type": "search_query"}
    expected = embedder.embed([words(400)], truncate=True)
    assert np.array_equal(vectors_of(client.post("/v1/embeddings", json=body)), expected)
    assert client.get("/v1/models").json()["data"][0]["context_length"] == 300


def test_reranking(tiny_encoder):
    reranker = sash.Encoder(tiny_encoder("bert", reranks=True))
    scores = reranker.rerank("why", TEXTS).tolist()
    best = sorted(range(5), key=lambda index: -scores[index])
    with serving(reranker) as client:
        body = {"query": "why", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]}
        assert client.post("/v1/rerank", json=body).json()["results"] == [
            {"index": i, "relevance_score": scores[i], "document": {"text": TEXTS[i]}} for i in best
        ]
        two = client.post("/v2/rerank", json=body | {"top_n": 2, "return_documents": False})
        assert two.json()["results"] == [
            {"index": i, "relevance_score": scores[i]} for i in best[:2]
        ]
        assert client.post("/v1/rerank", json=body | {"documents": []}).json()["results"] == []


def test_a_batch_file_is_answered_and_continued(tiny_encoder, embedder, run, tmp_path):
    bodies = [{"input": TEXTS}, {"input": [1]}, {"input": "a"}]
    lines = [
        {"custom_id": str(i), "url": "/v1/embeddings", "body": b} for i, b in enumerate(bodies)
    ]
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert run("batch", tiny_encoder("modernbert"), file)[0] == 1
    assert "already has 2 answers" in run("batch", tiny_encoder("modernbert"), file)[2]
    first, *_ = map(json.loads, (tmp_path / "a.results.jsonl").read_text().splitlines())
    vectors = [item["embedding"] for item in first["response"]["body"]["data"]]
    assert np.array_equal(vectors, embedder.embed(TEXTS))
    assert "another model" in run("batch", tiny_encoder("bert"), file)[2]
    assert "--window is for decoders" in run("batch", tiny_encoder("bert"), file, "--window", 4)[2]


def test_the_embed_command(tiny_encoder, embedder, run, tmp_path):
    model, file = tiny_encoder("modernbert"), tmp_path / "a.txt"
    file.write_bytes(b"\xef\xbb\xbfone line\r\n\r\nand more\r\n")
    code, out, _ = run("embed", model, file, "-", stdin=b"piped")
    rows = [*map(json.loads, out.splitlines())]
    assert (code, [row["file"] for row in rows]) == (0, [str(file), "-"])
    expected = embedder.embed(["one line\n\nand more\n", "piped"])
    assert np.array_equal([row["embedding"] for row in rows], expected)

    assert run("embed", model, file, "--lines", "--dimensions", 4, "-o", tmp_path / "a.npy")[0] == 0
    expected = embedder.embed(["one line", "and more"], dimensions=4)
    assert np.array_equal(np.load(tmp_path / "a.npy"), expected)
    file.write_text(f"a\n\n{words(400)}")
    code, _, err = run("embed", model, file, "--lines", "-o", tmp_path / "a.npy")
    assert (code, f"{file}:3: it has 402 tokens" in err) == (1, True)
    assert np.array_equal(np.load(tmp_path / "a.npy"), expected)


def test_replicas_embed(tiny_encoder, embedder, tmp_path):
    model = tiny_encoder("modernbert")
    with as_process(tmp_path / "log", model, "--replicas", 1, RAY_ADDRESS="") as (_, url):
        reply = httpx.post(f"{url}/v1/embeddings", json={"input": TEXTS}, timeout=60)
    assert np.array_equal(vectors_of(reply), embedder.embed(TEXTS))
