import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import sash
from chatting import user
from sash.kernels.paths import available_paths
from support import assert_pages_conserved, edited, token_ids

FIXTURES = Path(__file__).parent / "format-1"
DOCUMENT = token_ids(700)


@pytest.fixture
def saved(tiny, tmp_path):
    llm = sash.LLM(tiny("gemma3_text"))
    llm.generate(DOCUMENT, max_tokens=1)
    llm.save_cache(tmp_path / "cache", note="caf\u00e9 \udc80")
    return tmp_path / "cache"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_another_engine_carries_on_as_the_first_would(path, tiny, tmp_path, dtype):
    first, second = (sash.LLM(tiny("gemma2", layout="LG"), dtype=dtype) for _ in range(2))
    branches = [DOCUMENT[:200], [*DOCUMENT[:130], *DOCUMENT[:70]]]
    first.generate_many(branches, max_tokens=1)
    first.save_cache(tmp_path / "cache")
    assert second.load_cache(tmp_path / "cache") == ""
    assert second.cache.used_bytes == first.cache.used_bytes
    assert_pages_conserved(second.cache)
    for prompt in branches:
        ours, theirs = (llm.generate([*prompt, 4], max_tokens=2) for llm in (second, first))
        assert (ours.logprobs, ours.stats.reused_tokens) == (theirs.logprobs, 192)


def test_the_note_comes_back_and_the_file_is_private(tiny, saved):
    assert sash.LLM(tiny("gemma3_text")).load_cache(saved) == "caf\u00e9 \udc80"
    assert saved.stat().st_mode & 0o777 == 0o600
    assert list(saved.parent.iterdir()) == [saved]


def test_an_empty_cache_saves_and_loads(tiny, tmp_path):
    llm = sash.LLM(tiny("mistral"))
    llm.save_cache(tmp_path / "cache", "only a note")
    assert llm.load_cache(tmp_path / "cache") == "only a note"


TWINS = {"neon": "portable", "avx_vnni": "avx2", "avx512_vnni": "avx512"}


@pytest.mark.parametrize(
    "kernel", [name for name in available_paths() if name.removesuffix("_model") in TWINS]
)
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16"])
def test_paths_with_the_same_bits_open_each_other_s_files(
    tiny, tmp_path, monkeypatch, kernel, quantize, dtype
):
    outputs, path = [], tmp_path / "cache"
    for name in (TWINS[kernel.removesuffix("_model")], kernel):
        monkeypatch.setenv("SASH_KERNEL", name)
        llm = sash.LLM(tiny("gemma2"), quantize=quantize, dtype=dtype)
        outputs.append(llm.generate(token_ids(70), max_tokens=3).logprobs)
        llm.load_cache(path) if path.exists() else llm.save_cache(path)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("kernel", ["portable", "reference"])
def test_a_file_of_format_1_still_opens(monkeypatch, kernel):
    monkeypatch.setenv("SASH_KERNEL", kernel)
    llm, prompt = sash.LLM(FIXTURES), [n * n % 31 for n in range(70)]
    expected = sash.LLM(FIXTURES).generate(prompt, max_tokens=5)
    assert llm.load_cache(FIXTURES / f"{kernel}.cache") == "format 1"
    out = llm.generate(prompt, max_tokens=5)
    assert (out.tokens, out.stats.reused_tokens) == (expected.tokens, 64)
    # Another processor may have rounded the stored keys differently.
    assert out.logprobs == pytest.approx(expected.logprobs, abs=0.02)


def flipped(path, at):
    content = bytearray(path.read_bytes())
    content[at(content)] ^= 1
    path.write_bytes(content)


def relabelled(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({k: v.clone() for k, v in load_file(path).items()}, path, metadata | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "cannot read the cache file"),
        (lambda path: path.write_bytes(b""), "is truncated or is not a Sash cache"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
        (lambda path: flipped(path, lambda _: -5000), "is corrupt"),
        (lambda path: flipped(path, lambda content: content.index(b"tips") + 9), "is corrupt"),
        (lambda path: relabelled(path, version="2"), "format version 2, and this Sash reads 1"),
        (lambda path: relabelled(path, format="pt"), "is not a Sash cache file"),
    ],
)
def test_a_damaged_file_is_refused_and_nothing_is_harmed(tiny, saved, damage, message):
    llm = sash.LLM(tiny("gemma3_text"))
    llm.generate(DOCUMENT[:200], max_tokens=1)
    damage(saved)
    content = saved.exists() and saved.read_bytes()
    with pytest.raises(sash.SashError, match=message):
        llm.load_cache(saved)
    assert content == (saved.exists() and saved.read_bytes())
    assert llm.generate(DOCUMENT, max_tokens=1).stats.reused_tokens == 192


def test_another_model_or_setting_is_named(tiny, saved, tmp_path, monkeypatch):
    folder = tiny("gemma3_text")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][5, 5] += 1
    save_file(weights, edited(folder, tmp_path / "tuned") / "model.safetensors")
    engines = {
        "its weights digest": sash.LLM(tmp_path / "tuned"),
        "its config digest": sash.LLM(edited(folder, tmp_path / "wider", sliding_window=9)),
        "its dtype is float32, and this engine's is float16": sash.LLM(folder, dtype="float16"),
        "needs .* bytes of cache, and kv_budget leaves 100,000": sash.LLM(
            folder, kv_budget=100_000
        ),
        "reuse=False": sash.LLM(folder, reuse=False),
    }
    monkeypatch.setenv("SASH_KERNEL", "reference")
    for message, llm in (engines | {"its kernel path": sash.LLM(folder)}).items():
        with pytest.raises(sash.SashError, match=message):
            llm.load_cache(saved)
        assert llm.cache.used_bytes == 0


def test_weights_that_changed_on_disk_since_loading_are_not_vouched_for(tiny, tmp_path):
    llm = sash.LLM(edited(tiny("mistral"), tmp_path))
    before = (weights := tmp_path / "model.safetensors").stat()
    flipped(weights, lambda _: -9)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(sash.SashError, match="has changed since the model was loaded"):
        llm.save_cache(tmp_path / "cache")


def test_a_place_that_cannot_be_written_is_named(tiny, tmp_path):
    for target in (tmp_path, tmp_path / "no" / "folder"):
        with pytest.raises(sash.SashError, match="cannot save the cache to"):
            sash.LLM(tiny("mistral")).save_cache(target)


def test_being_killed_in_the_middle_of_a_save_leaves_the_old_file(tiny, saved):
    before = saved.read_bytes()
    script = """
import resource, signal, sys, sash
llm = sash.LLM(sys.argv[1])
llm.generate([3] * 700, max_tokens=1)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the system kills it at the 10,000th byte
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
llm.save_cache(sys.argv[2])
"""
    done = subprocess.run([sys.executable, "-c", script, tiny("gemma3_text"), saved])
    assert done.returncode == -signal.SIGXFSZ
    assert saved.read_bytes() == before


def test_keys_that_an_earlier_release_computed_otherwise_are_computed_again(run, tmp_path):
    """That release took this file's missing RoPE base for 10,000."""
    folder = shutil.copytree(FIXTURES.with_name("stale-1"), tmp_path / "stale")
    model, saved, messages = folder / "model.gguf", folder / "chat.cache", [user("q" * 70)]
    llm = sash.LLM(model)
    (first_turn,) = json.loads(llm.load_cache(saved))["chat"]["turns"]
    warm, cold = (x.chat(messages, max_tokens=3) for x in (llm, sash.LLM(model)))
    assert (warm.logprobs, warm.stats.reused_tokens) == (cold.logprobs, 64)

    assert run("chat", model, "next", "--resume", saved, "--max-tokens=3")[0] == 0
    turns = json.loads(sash.LLM(model).load_cache(saved))["chat"]["turns"]
    assert [turns[0], turns[1][0]] == [first_turn, "next"]
    with pytest.raises(sash.SashError, match="its config digest"):
        sash.LLM(model, window=9).load_cache(saved)
