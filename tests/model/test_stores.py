"""Models by the names that users have for them: Ollama's, and links to the hub."""

import hashlib
import json

import pytest

import sash
from gguf_files import converted, write
from sash import SashError
from support import VOCABULARY

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }} {% endfor %}"


@pytest.fixture
def store(tiny, tmp_path, monkeypatch):
    """Gives the function that adds a model to an empty store."""
    root = tmp_path / "store"
    monkeypatch.setenv("OLLAMA_MODELS", str(root))
    (root / "blobs").mkdir(parents=True)
    name, keys, tensors = converted(tiny("mistral"))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    tokens += [f"word{index}" for index in range(len(tokens), VOCABULARY)]
    keys |= {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * VOCABULARY,
        "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * (VOCABULARY - 259)],
        "tokenizer.chat_template": TEMPLATE,
    }
    file = write(tmp_path / "plain.gguf", name, keys, tensors)

    def blob(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (root / "blobs" / f"sha256-{digest}").write_bytes(data)
        return f"sha256:{digest}"

    def add(place="manifests/registry.ollama.ai/library/tiny/latest", listed=False, **layers):
        layers = {"model": file.read_bytes()} | layers
        entries = [
            {
                "mediaType": f"application/vnd.ollama.image.{kind}",
                "digest": x if isinstance(x, str) else blob(x),
            }
            for kind, x in layers.items()
        ]
        manifest = {"layers": entries}
        if listed:
            absent = {"runner": "ggml", "digest": "sha256:" + "0" * 64}
            manifest = {"manifests": [absent, {"runner": "llamacpp", "digest": blob(manifest)}]}
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        (root / place).write_text(json.dumps(manifest))
        return root / place

    add.file, add.root = file, root
    return add


def test_a_model_has_its_parameters_and_its_system_prompt(store):
    parameters = {"temperature": 0.7, "top_k": 5, "seed": 3, "num_predict": 6, "num_ctx": 99}
    example = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]
    store(params=parameters, system=b"be brief", messages=example)
    before = sorted((p, p.stat().st_mtime_ns) for p in store.root.rglob("*"))
    stored, plain = sash.LLM("ollama:Tiny"), sash.LLM(store.file)
    question, options = {"role": "user", "content": "a"}, {"top_k": 5, "seed": 3, "max_tokens": 6}
    for own, system in (([], "be brief"), ([{"role": "system", "content": "go on"}], "go on")):
        whole = [{"role": "system", "content": system}, *example, question]
        expected = plain.chat(whole, temperature=0.7, **options)
        assert stored.chat([*own, question]).logprobs == expected.logprobs
    assert stored.generate("a", temperature=0).tokens == plain.generate("a", max_tokens=6).tokens
    assert sorted((p, p.stat().st_mtime_ns) for p in store.root.rglob("*")) == before


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"model": "sha256:../../plain.gguf"}, "names no file of the store"),
        ({"model": "sha256:" + "1" * 64}, "is missing"),
        ({"model": b"not a model"}, "ollama:tiny: cannot load"),
        ({"params": b"{"}, "is damaged"),
        ({"params": {"mirostat": 2}}, "mirostat=2"),
        ({"params": {"top_p": 7}}, "parameters of ollama:tiny, top_p"),
        ({"adapter": b"a"}, "LoRA"),
    ],
)
def test_what_would_run_otherwise_than_in_ollama_is_refused(store, layers, message):
    store(**layers)
    with pytest.raises(SashError, match=message):
        sash.LLM("ollama:tiny")


def test_a_link_out_of_the_store_is_refused(store):
    store(model="sha256:" + "1" * 64)
    (store.root / "blobs" / f"sha256-{'1' * 64}").symlink_to(store.file)
    with pytest.raises(SashError, match="leads out of the store"):
        sash.LLM("ollama:tiny")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gemma3:4b", "give ollama:gemma3:4b"),
        ("tiny", "give ollama:tiny"),
        ("ollama:other", "`ollama pull other`"),
    ],
)
def test_a_name_that_is_nearly_right_gets_a_hint(store, name, message):
    store()
    with pytest.raises(SashError, match=message):
        sash.LLM(name)


def test_pulled_and_stored_models_are_listed_without_the_network(store, hub, run):
    store("manifests-v2/ollama.com/someone/tiny/q4", listed=True)
    store().write_text("{")
    assert run("pull", "https://huggingface.co/org/model/tree/main")[0] == 0
    hub.requests.clear()
    code, out, err = run("models", "--json", "--refused")
    rows = [(row["name"], row["format"], row["window"]) for row in json.loads(out)]
    assert rows == [("ollama:someone/tiny:q4", "GGUF float32", 8), ("org/model", "float32", 8)]
    assert (code, "ollama:tiny:latest" in err, "damaged" in err) == (0, True, True)
    assert "org/model" in run("models")[1]
    assert sash.LLM("org/model").generate("a", max_tokens=1).tokens
    assert not hub.requests


@pytest.mark.parametrize(
    "name",
    ["hf.co/org/repo:F32", "https://huggingface.co/org/repo/resolve/main/a-F32.gguf?download=true"],
)
def test_a_link_names_a_file(store, hub, name):
    (hub.folder / "a-F32.gguf").write_bytes(store.file.read_bytes())
    assert sash.LLM(name).score([1, 2, 3]) == sash.LLM(store.file).score([1, 2, 3])
