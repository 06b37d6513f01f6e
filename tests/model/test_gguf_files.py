"""Finding a GGUF file, in a folder or on a hub, and refusing a damaged one."""

import random
import shutil
import struct
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import huggingface_hub.constants
import numpy as np
import pytest

import sash
from gguf_files import converted, random_blocks, write
from support import edited, token_ids


def score(model, **options):
    return sash.LLM(model, **options).score(token_ids(20))


@pytest.fixture(scope="module")
def parts(tiny):
    return converted(tiny("mistral", hidden_size=32))


@pytest.fixture
def file(parts, tmp_path):
    return write(tmp_path / "model.gguf", *parts)


def write_splits(folder, parts, name="model-Q8_0.gguf"):
    folder.mkdir(exist_ok=True)
    write(folder / name, *parts, split_max_tensors=12)
    return sorted(folder.glob(f"{name.removesuffix('.gguf')}-0*"))


def test_a_file_is_known_by_its_content_and_a_folder_by_its_one_model(file, tmp_path):
    expected = score(file)
    for other in ("mmproj", "mtp", "eagle3", "dflash", "dspark", "._a"):
        (tmp_path / f"{other}-model.gguf").touch()
    write(tmp_path / "draft.gguf", "eagle3", {}, {})
    write(tmp_path / "tuned.gguf", "llama", {"general.type": "adapter"}, {})
    (tmp_path / "config.json").write_text("{}")  # as many repositories of GGUF files have
    blob = shutil.copy(file, tmp_path / "sha256-é 1:2")
    assert score(blob) == score(tmp_path) == score(f"{tmp_path}:model") == expected
    shutil.copy(file, tmp_path / "other.gguf")
    with pytest.raises(sash.SashError, match=r"several GGUF files.*: model\.gguf, other\.gguf"):
        score(tmp_path)
    with pytest.raises(sash.SashError, match=r"there is no file .*none\.gguf"):
        score(tmp_path / "none.gguf")


def test_any_split_stands_for_all(parts, file, tmp_path):
    first, second, third = write_splits(tmp_path / "splits", parts)
    assert score(first) == score(third) == score(first.parent) == score(file)
    with pytest.raises(sash.SashError, match=r"split\.count is 3.* NAME-00001-of-00003"):
        score(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    with pytest.raises(sash.SashError, match="split 2 is a copy of another"):
        score(first)
    second.unlink()
    with pytest.raises(sash.SashError, match=rf"{second.name}: this split .* is missing"):
        score(first)


@pytest.fixture
def repository(hub, parts, file):
    """Only the file for Q4_K_M and the splits for Q8_0 can be loaded."""
    shutil.rmtree(hub.folder)
    hub.folder.mkdir()
    write_splits(hub.folder / "Q8_0", parts)
    shutil.copy(file, hub.folder / "model-Q4_K_M.gguf")
    for name in ("model-UD-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "model-BF16.gguf"):
        (hub.folder / name).write_text("not this one")
    return hub


@pytest.mark.parametrize(
    "choice",
    [":Q4_K_M", ":q4_k_m", "/model-Q4_K_M.gguf", ":Q8_0", "/Q8_0/model-Q8_0-00001-of-00003.gguf"],
)
def test_by_hub_name_and_again_without_the_hub(repository, file, choice):
    assert score(f"open/model-GGUF{choice}") == score(file)
    repository.requests, repository.fault, repository.lists = [], lambda *_: 503, False
    assert score(f"open/model-GGUF{choice}") == score(file)
    assert repository.requests == []


def test_a_revision_refreshes_a_file_that_another_program_cached(repository, tiny, tmp_path):
    name = "open/model-GGUF:Q4_K_M"
    huggingface_hub.hf_hub_download("open/model-GGUF", "model-Q4_K_M.gguf")
    (newer := tmp_path / "newer").mkdir()
    write(newer / "model-Q4_K_M.gguf", *converted(tiny("mistral", num_hidden_layers=2)))
    repository.commits["b" * 40], repository.branches["main"] = newer, "b" * 40
    engines = (sash.LLM(name, revision=revision) for revision in (None, "main", None))
    assert [len(llm.spec.layers) for llm in engines] == [3, 2, 2]


def test_a_mirror_that_cannot_list_is_asked_for_the_usual_names(repository, file):
    repository.lists = False
    assert score("open/model-GGUF:q4_k_m") == score(file)
    with pytest.raises(sash.SashError, match=r"does not list .* for Q2_K; give one as .*/FILE"):
        score("open/model-GGUF:Q2_K")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("open/model-GGUF:F16", r"no quantisation F16; .*model-BF16\.gguf, model-Q4_K_M\.gguf"),
        ("open/model-GGUF", "several GGUF files"),
        ("open/model-GGUF/none.gguf", r"has no file none\.gguf"),
        ("open/model-GGUF/../x.gguf", r"has no file \.\./x\.gguf"),
        ("open/model-GGUF:BF16", "magic number"),
        ("gated/model-GGUF/model.gguf", "is gated"),
    ],
)
def test_hub_errors_are_named_before_any_download(repository, tmp_path, name, message):
    with pytest.raises(sash.SashError, match=message):
        score(name)
    assert not list((tmp_path / "cache").rglob("*.gguf"))


def test_the_plan_and_the_fit_take_only_the_header(repository, parts, tmp_path, run, monkeypatch):
    name, keys, tensors = parts
    long = write(
        repository.folder / "a-F32.gguf", name, keys | {"general.x": "x" * 3_000_000}, tensors
    )
    assert (
        run("plan", "open/a:F32", "--context=9", "--json")[1].replace("open/a:F32", str(long))
        == (run("plan", long, "--context=9", "--json")[1])
    )
    monkeypatch.setattr("sash.system.machine.free_memory", lambda: 1000)
    with pytest.raises(sash.SashError, match="the weights need"):
        score("open/a:F32")
    assert not list((tmp_path / "cache").rglob("*.gguf"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(sash.SashError, match="cannot reach the hub"):
        score("open/a:F32")


def overwritten(stored, at, packed):
    return stored[:at] + packed + stored[at + len(packed) :]


def after(stored, text):
    return stored.index(text) + len(text)


NORM = b"output_norm.weight"  # followed by its rank, its one size, its type and its offset


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b"", "empty file"),
        (lambda b: b[:2], "magic number"),
        (lambda b: b[:300], "truncated or damaged: its header"),
        (lambda b: b[:-40], "truncated: .* ends at byte"),
        (lambda b: b"<html>" + b, "magic number is b'<htm'"),
        (lambda b: overwritten(b, 4, struct.pack("<I", 1)), "version 1 GGUF"),
        (lambda b: overwritten(b, 4, struct.pack(">I", 3)), "big-endian"),
        (lambda b: overwritten(b, 8, struct.pack("<Q", 2**60)), r"counts [\d,]+ tensors"),
        (lambda b: overwritten(b, 16, struct.pack("<Q", 2**40)), r"counts [\d,]+ keys"),
        (lambda b: overwritten(b, 24, struct.pack("<Q", 2**63)), "header goes on to byte"),
        (lambda b: overwritten(b, after(b, b"pattern") + 8, b"\xff" * 5), "items in a list"),
        (lambda b: overwritten(b, after(b, b"block_count"), b"\x63"), "unknown type 99"),
        (lambda b: overwritten(b, after(b, NORM), b"\x09"), "has 9 dimensions"),
        (lambda b: overwritten(b, after(b, NORM) + 12, b"\x63"), "unknown type 99; Sash reads"),
        (lambda b: overwritten(b, after(b, NORM) + 12, b"\x10"), "stored as IQ2_XXS"),
        (lambda b: overwritten(b, after(b, NORM) + 12, b"\x0c"), r"shape \[32\] in Q4_K"),
        (
            lambda b: overwritten(b, after(b, NORM) + 12, b"\x02"),
            "Q4_0, which is only for matrices",
        ),
        (lambda b: overwritten(b, after(b, NORM) + 16, bytes(8)), "inside another tensor"),
        (lambda b: overwritten(b, after(b, NORM) + 21, b"\x01"), "output_norm.weight ends at byte"),
    ],
)
def test_damage_is_named(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(sash.SashError, match=message):
        score(file)


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("mamba", {}, "architecture 'mamba' is not supported; Sash runs bert, cohere2"),
        ("clip", {}, "a projector for images"),
        ("llama", {"general.type": "adapter"}, "a LoRA adapter"),
        ("llama", {"llama.attention.causal": False}, r"attention\.causal=False is not supported"),
        ("llama", {"llama.attention.max_alibi_bias": 8.0}, "max_alibi_bias' is not supported"),
        ("llama", {"llama.attention.value_length": 8}, "value_length=8 is not supported"),
        ("llama", {"llama.rope.dimension_count_swa": 8}, "partial_rotary_factor is not supported"),
        ("llama", {"llama.rope.scaling.attn_factor": 2.0}, "attn_factor=2.0 is not supported"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, "longrope is not supported"),
        ("llama", {"llama.attention.head_count": [4, 4, 2]}, "must be the same in every layer"),
        ("llama", {"llama.block_count": "3"}, "block_count must be a whole number"),
        ("llama", {"llama.context_length": None}, r"llama\.context_length is missing"),
        ("llama", {"llama.feed_forward_length": 64}, r"shape \[72, 32\], but the config implies"),
        ("llama", {"prism.hadamard.version": 1}, "hadamard.version' is not supported"),
    ],
)
def test_keys_are_honoured_or_refused(parts, tmp_path, architecture, changes, message):
    _, keys, tensors = parts
    with pytest.raises(sash.SashError, match=message):
        score(write(tmp_path / "a.gguf", architecture, keys | changes, tensors))


def test_an_unknown_pre_tokenizer_is_named(parts, tmp_path):
    name, keys, tensors = parts
    vocabulary = {"model": "gpt2", "pre": "new-one", "tokens": ["a"], "merges": ["a a"]}
    keys = keys | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    with pytest.raises(sash.SashError, match="pre-tokenizer 'new-one'"):
        score(write(tmp_path / "a.gguf", name, keys, tensors))


@pytest.mark.parametrize("family", ["mistral", "gemma4_text", "laguna", "cohere2_moe", "gpt_oss"])
def test_no_change_to_a_header_crashes_or_takes_much_memory(tiny, tmp_path, family):
    name, keys, tensors = converted(tiny(family, hidden_size=32))
    blocks = random_blocks("Q5_0", 301, 32, np.random.default_rng(0))
    file = write(tmp_path / "a.gguf", name, keys, tensors | {"token_embd.weight": (blocks, "Q5_0")})
    whole, rng, loaded = file.read_bytes(), random.Random(0), 0
    # Mostly where values are, since a changed name is nearly always just an unknown one.
    places = [at for at in range(whole.index(b"blk.1.")) if whole[at] < 32]
    places += [after(whole, key.encode()) + 4 for key in keys if keys[key] is not None] * 40
    score(file)
    tracemalloc.start()
    try:
        for _ in range(150):
            size, value = rng.choice([1, 1, 4]), rng.choice([0, 1, 2, 3, 255, rng.getrandbits(32)])
            file.unlink()  # an earlier engine may still have it mapped
            file.write_bytes(
                overwritten(whole, rng.choice(places), value.to_bytes(4, "little")[:size])
            )
            with suppress(sash.SashError):  # any other error fails the test
                loaded += len(score(file, kv_budget=1 << 22)) == 19
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < loaded < 150
    assert peak < 30e6


def test_a_cached_mixture_does_not_stand_in_for_the_file_that_was_named(repository, tiny, file):
    other = converted(tiny("mistral", num_hidden_layers=2))
    mixture = write(repository.folder / "model-UD-Q4_K_M.gguf", *other)
    assert score("open/model-GGUF:UD-Q4_K_M") == score(mixture)
    assert score("open/model-GGUF:Q4_K_M") == score(file)
    write(repository.folder / "model-UD-Q2_K.gguf", *other)  # this one has no standard twin
    assert score("open/model-GGUF:Q2_K") == score(mixture)
    repository.fault, repository.lists = lambda *_: 503, False
    assert score("open/model-GGUF:Q2_K") == score(mixture)


@pytest.mark.parametrize("format", ["gguf", "safetensors"])
@pytest.mark.parametrize("gap", [(0.05, 1), (0.5, 1), (0.9, 1), (0.3, 0.4), (0.6, 0.65)])
def test_an_unfinished_download_is_refused(tiny, file, tmp_path, format, gap):
    model = file if format == "gguf" else edited(tiny("mistral"), tmp_path / "folder")
    weights = file if format == "gguf" else model / "model.safetensors"
    start, stop = (int(share * weights.stat().st_size) for share in gap)
    weights.write_bytes(overwritten(weights.read_bytes(), start, bytes(stop - start)))
    with pytest.raises(sash.SashError, match="is incomplete: it has only zeros from byte"):
        score(model)


def test_zeros_are_damage_only_where_no_model_has_them(parts, tmp_path):
    name, keys, tensors = parts
    padded = np.where((np.arange(301) < 200)[:, None], tensors["output.weight"], 0)
    made = {
        key: x if x.ndim == 1 else np.zeros_like(x)
        for key, x in tensors.items()
        if key.startswith("blk.")
    }
    made |= {"token_embd.weight": np.eye(301, 32, dtype=np.float32), "output.weight": padded}
    assert score(write(tmp_path / "a.gguf", name, keys, tensors | made))
    void = {
        key: x if index < 15 else np.zeros_like(x) for index, (key, x) in enumerate(tensors.items())
    }
    with pytest.raises(sash.SashError, match="is incomplete"):
        score(write(tmp_path / "b.gguf", name, keys, void))


CUT_WHILE_LOADING = """
import os, sys, sash
from sash.checkpoint.tensors import Tensors
model, weights = sys.argv[1:]
whole, part = open(weights, "rb").read(), Tensors.part
for nth in (0, 5, 30):
    calls = iter(range(nth))
    def cutting(*arguments):
        next(calls, None) is None and os.truncate(weights, 0)
        return part(*arguments)
    Tensors.part = cutting
    try:
        sash.LLM(model)
    except sash.SashError as error:
        print(error)
    open(weights, "wb").write(whole)
Tensors.part = part
llm = sash.LLM(model)
before = llm.score([1, 2, 3])
os.truncate(weights, 0)
assert llm.score([1, 2, 3]) == before
"""


@pytest.mark.parametrize("format", ["gguf", "safetensors"])
def test_a_file_that_is_cut_while_it_loads_is_an_error(tiny, file, tmp_path, format):
    model = file if format == "gguf" else edited(tiny("mistral"), tmp_path / "folder")
    weights = file if format == "gguf" else model / "model.safetensors"
    command = [sys.executable, "-c", CUT_WHILE_LOADING, model, weights]
    out = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert out.count("changed, or its disk failed, while it was being read") == 3


def test_a_bus_error_in_another_mapping_still_kills(file):
    code = """
import mmap, os, sys, sash
llm = sash.LLM(sys.argv[1])
mapping = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
os.truncate(sys.argv[1], 0)
mapping[9]
"""
    assert subprocess.run([sys.executable, "-c", code, file]).returncode == -7
