"""Damaged and missing files, in a folder and on a hub that the test serves itself."""

import codecs
import hashlib
import http.server
import threading

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

import sash
from support import edited, token_ids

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
        (lambda f: (f / "tokenizer.json").write_text("{"), "cannot load the tokenizer"),
        (lambda f: rewrite(f, lambda w: w.pop("lm_head.weight")), "lacks the tensor lm_head"),
        (lambda f: rewrite(f, lambda w: w.update({"x.bias": torch.ones(1)})), "such as x.bias"),
        (lambda f: rewrite(f, lambda w: w.update({"x": torch.ones(1).char()})), "stored as I8"),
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


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, owner, _, _, _, name = self.path.split("/")
        file = self.server.folder / name
        status, code = {
            "gated": (401, "GatedRepo"),
            "unknown": (401, "RepoNotFound"),
            "broken": (400, ""),
        }.get(owner, (200, "") if file.exists() else (404, "EntryNotFound"))
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = edited(tiny("mistral", shard="40KB"), tmp_path / "served")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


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
