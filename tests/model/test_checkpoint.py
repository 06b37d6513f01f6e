"""Damaged and missing files, in a folder and on a hub that the test serves itself."""

import codecs
import json
import os
import shutil
import subprocess
import sys

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

import sash
import support
from chatting import TOOLS, prompt_text, user
from styles import QWEN
from support import edited, token_ids, with_tokenizer

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def rewrite(folder, change):
    weights = {name: weight.clone() for name, weight in load_file(folder / WEIGHTS).items()}
    change(weights)
    save_file(weights, folder / WEIGHTS)


def truncate(file, keep):
    file.write_bytes(file.read_bytes()[:keep])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / WEIGHTS).unlink(), "no weights were found"),
        (lambda f: (f / WEIGHTS).rename(f / "pytorch_model.bin"), "only pickled weights"),
        (lambda f: truncate(f / WEIGHTS, -10), "model.safetensors is truncated"),
        (lambda f: truncate(f / WEIGHTS, 0), "model.safetensors is truncated"),
        (lambda f: truncate(f / "config.json", 40), "cannot read .*config.json as JSON"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "tokenizer from .*tokenizer.json"),
        (lambda f: rewrite(f, lambda w: w.pop("lm_head.weight")), "lacks the tensor lm_head"),
        (lambda f: rewrite(f, lambda w: w.update({"x.bias": torch.ones(1)})), "such as x.bias"),
        (lambda f: rewrite(f, lambda w: w.update({"x": torch.ones(1).char()})), "stored as int8"),
        (
            lambda f: (
                edited(f, f.parent / "b", intermediate_size=7)
                .joinpath("config.json")
                .replace(f / "config.json")
            ),
            r"has the shape \[72, 40\], but the config implies \[7, 40\]",
        ),
    ],
)
def test_damage_is_named(tiny, tmp_path, damage, message):
    folder = edited(tiny("mistral"), tmp_path / "a")
    damage(folder)
    with pytest.raises(sash.SashError, match=message):
        sash.LLM(folder)


def test_a_shard_must_exist_inside_the_folder(tiny, tmp_path):
    folder = edited(tiny("mistral", shard="40KB"), tmp_path / "a")
    shard = min(folder.glob("model-*"))
    shard.unlink()
    with pytest.raises(sash.SashError, match=f"{shard.name} of .* is missing"):
        sash.LLM(folder)
    folder = edited(folder, tmp_path / "b", file=INDEX, weight_map={"x": "../a/" + WEIGHTS})
    with pytest.raises(sash.SashError, match="outside the model"):
        sash.LLM(folder)


def test_a_config_saved_on_windows_loads(tiny, tmp_path):
    config = edited(tiny("mistral"), tmp_path) / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes().replace(b", ", b",\r\n"))
    assert sash.LLM(tmp_path).score(token_ids(9)) == sash.LLM(tiny("mistral")).score(token_ids(9))


def test_shards_load_by_hub_name_and_again_offline(hub, monkeypatch):
    expected = sash.LLM(hub.folder).score(token_ids(20))
    assert sash.LLM("open/model").score(token_ids(20)) == expected
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert sash.LLM("open/model").score(token_ids(20)) == expected
    with pytest.raises(
        sash.SashError, match=r"cannot reach the hub for config\.json of open/other"
    ):
        sash.LLM("open/other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated/model", "gated/model is gated: accept its terms"),
        ("unknown/model", "unknown, private or gated"),
        ("broken/model", "cannot reach the hub .* HTTP 400"),
        ("./no/such/folder", "neither a folder nor a valid hub name"),
        ("", "neither a folder nor a valid hub name"),
    ],
)
def test_hub_errors_are_named(hub, name, message):
    with pytest.raises(sash.SashError, match=message):
        sash.LLM(name)


def test_pickles_on_the_hub_are_named_and_not_fetched(hub, tmp_path):
    (hub.folder / INDEX).rename(hub.folder / "pytorch_model.bin")
    with pytest.raises(sash.SashError, match="only pickled weights"):
        sash.LLM("open/model")
    assert not list((tmp_path / "cache").rglob("*.bin"))


@pytest.mark.parametrize("fault", [503, 429, 401, "drop", "hang"])
def test_a_cached_model_does_not_wait_on_the_hub(hub, tmp_path, fault):
    expected = sash.LLM("open/model").generate("a", max_tokens=3).logprobs
    hub.requests, hub.fault = [], lambda *_: fault
    assert sash.LLM("open/model").generate("a", max_tokens=3).logprobs == expected
    assert hub.requests == []
    shutil.rmtree(next((tmp_path / "cache").glob("*/.no_exist")))
    assert sash.LLM("open/model").generate("a", max_tokens=3).logprobs == expected
    assert len(hub.requests) == 1


def test_files_that_another_program_did_not_cache_are_fetched(hub):
    for file in (hub.folder / "config.json", *hub.folder.glob("model*")):
        huggingface_hub.hf_hub_download("open/model", file.name)
    assert sash.LLM("open/model").chat([user("a")], max_tokens=1).tokens


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("fault", ["drop", 503])
def test_only_a_404_means_that_a_file_is_absent(hub, name, method, fault):
    hub.fault = lambda *request: fault if request == (method, name) else None
    for _ in range(2):
        with pytest.raises(sash.SashError, match=f"cannot reach the hub for {name}"):
            sash.LLM("open/model")
    hub.fault = lambda *_: None
    assert (sash.LLM("open/model").tokenizer.templates, hub.requests[-1][:6]) == (
        {"default": support.TEMPLATE},
        "model-",
    )


def test_a_revision_picks_or_refreshes_a_model(hub, tiny):
    def layers(**options):
        return len(sash.LLM("open/model", **options).spec.layers)

    assert layers() == 3
    hub.commits["b" * 40], hub.branches["main"] = tiny("mistral", num_hidden_layers=2), "b" * 40
    assert [layers(), layers(revision="main"), layers(), layers(revision="a" * 40)] == [3, 2, 2, 3]
    with pytest.raises(sash.SashError, match="at the revision other"):
        layers(revision="other")
    with pytest.raises(sash.SashError, match="of a model on the hub"):
        sash.LLM(hub.folder, revision="main")


def test_a_failed_refresh_leaves_the_cached_model_usable(hub, tiny):
    sash.LLM("open/model")
    hub.commits["b" * 40], hub.branches["main"] = tiny("mistral", num_hidden_layers=2), "b" * 40
    hub.fault = lambda _, name: None if name == "config.json" else 503
    with pytest.raises(sash.SashError, match="HTTP 503"):
        sash.LLM("open/model", revision="main")
    assert len(sash.LLM("open/model").spec.layers) == 3


NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": QWEN}]


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": QWEN},
        {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": QWEN},
        {"tokenizer_config.json": QWEN},
        {"tokenizer_config.json": NAMED},
        {"chat_template.json": QWEN},
        {"processor_config.json": QWEN},
    ],
    ids=lambda files: list(files)[-1],
)
def test_a_template_is_found_wherever_transformers_keeps_it(hub, files):
    (hub.folder / "chat_template.jinja").unlink()
    for name, template in files.items():
        (file := hub.folder / name).parent.mkdir(exist_ok=True)
        stored = json.loads(file.read_text()) if file.exists() else {}
        as_json = json.dumps(stored | {"chat_template": template})
        file.write_text(as_json if name.endswith(".json") else template)
    for model in (hub.folder, "open/model"):
        assert "weather" in prompt_text(sash.LLM(model), [user("a")], tools=TOOLS)


def test_chat_template_is_text_a_file_or_a_name(hub, tmp_path, run):
    text = "{{ messages[0].content }}\n{{ 'é' }}"
    (file := tmp_path / "own.jinja").write_bytes(
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()
    )
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates" / "rag.jinja").write_text(text)
    for choice in (text, file, str(file), "rag"):
        assert prompt_text(sash.LLM("open/model", chat_template=choice), [user("a")]) == "a\né"
    for choice, message in (
        ("none", "neither Jinja, nor"),
        ("{% if %}", "not valid Jinja at line 1"),
    ):
        with pytest.raises(sash.SashError, match=message):
            sash.LLM("open/model", chat_template=choice)
    options = ["--chat-template", file, "--revision", "main", "--max-tokens", 1]
    assert run("chat", "open/model", *options, stdin=b"a")[2].startswith("4 prompt tokens")


def test_a_broken_template_does_not_stop_plain_text(tiny, tmp_path):
    llm = sash.LLM(with_tokenizer(tiny("mistral"), tmp_path, "{% if %}"))
    assert llm.generate("a", max_tokens=1).tokens
    with pytest.raises(sash.SashError, match="not valid Jinja"):
        llm.chat([user("a")])


def test_mistral_s_own_vocabulary_file_is_passed_over(tiny, tmp_path):
    folder = with_tokenizer(tiny("mistral"), tmp_path)
    (folder / "tekken.json").write_text("{}")
    assert sash.LLM(folder).chat([user("a")], max_tokens=1).tokens


def test_a_sentencepiece_vocabulary_names_its_extra(tiny, tmp_path, monkeypatch):
    (edited(tiny("mistral"), tmp_path) / "tokenizer.model").touch()
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(sash.SashError, match=r"pip install '\.\[hf\]'"):
        sash.LLM(tmp_path)


@pytest.mark.parametrize("padding", [1, 2, 3])
def test_tensors_need_not_be_aligned_in_their_file(tiny, tmp_path, padding):
    stored = (edited(tiny("gemma2"), tmp_path) / WEIGHTS).read_bytes()
    size = int.from_bytes(stored[:8], "little")
    header = (size + padding).to_bytes(8, "little") + stored[8 : 8 + size] + b" " * padding
    (tmp_path / WEIGHTS).write_bytes(header + stored[8 + size :])
    assert sash.LLM(tmp_path).score(token_ids(40)) == sash.LLM(tiny("gemma2")).score(token_ids(40))


def test_a_mirror_s_timeout_of_decades_is_taken(hub, tmp_path):
    settings = {"HF_ENDPOINT": huggingface_hub.constants.ENDPOINT, "HF_HUB_CACHE": str(tmp_path)}
    environment = os.environ | settings | {"HF_HUB_ETAG_TIMEOUT": "1500000000"}
    code = "import sash; sash.LLM('open/model')"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
