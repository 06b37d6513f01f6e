"""Towers in GGUF files: llama.cpp's `mmproj`, and Ollama's single file."""

import hashlib
import json
import re

import gguf
import numpy as np
import pytest

import sash
from gguf_files import TYPES, write
from seeing import GREEDY, as_gguf, error_of, picture, says

ASKED = [says("a", picture(1), "b", picture(2, (9, 20)))]
# Ollama's names for Gemma 3's tensors.
OLLAMA = {
    "patch_embd": "patch_embedding",
    "position_embd": "position_embedding",
    "post_ln": "post_layernorm",
    r"\.ln(\d)": r".layer_norm\1",
    "attn_out": "attn_output",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
    r"^mm\.": "mm.mm_",
}


def renamed(tensors, patterns):
    for old, new in patterns.items():
        tensors = {re.sub(old, new, name): x for name, x in tensors.items()}
    return tensors


@pytest.fixture
def pair(seeing, tmp_path):
    """Writes a decoder's file, and gives a function that writes a projector beside it."""

    def make(name, file="gemma-F32.gguf", folder=tmp_path):
        # A GGUF file's images have 280 tokens.
        architecture, keys, tensors, tower_keys, tower = as_gguf(seeing(name, tokens=280))

        def projector(file="mmproj-F32.gguf", change=lambda x: x, **changes):
            stated = {f"clip.vision.{key}": x for key, x in (tower_keys | changes).items()}
            return write(folder / file, "clip", stated, change(tower))

        return write(folder / file, architecture, keys, tensors), projector

    return make


@pytest.mark.parametrize("name", ["gemma3", "gemma4-causal", "gemma4", "gemma4-direct"])
def test_a_pair_matches_its_original(seeing, pair, name):
    model, projector = pair(name)
    projector()
    assert error_of(sash.LLM(model), seeing(name, tokens=280), ASKED, max_tokens=280) < 5e-5


def test_the_first_converters_swapped_names_are_undone(pair):
    model, projector = pair("gemma3")
    swap = {"ffn_up": "ffn_was_up", "ffn_down": "ffn_up", "ffn_was_up": "ffn_down"}
    files = projector("a.gguf"), projector("b.gguf", lambda tower: renamed(tower, swap))
    first, second = (sash.LLM(model, mmproj=file).chat(ASKED, **GREEDY) for file in files)
    assert first.logprobs == second.logprobs


@pytest.mark.parametrize("layout", ["single gemma3", "single gemma4-causal", "projector gemma3"])
def test_ollamas_store_has_either_layout(seeing, pair, tmp_path, monkeypatch, layout):
    kind, name = layout.split()
    model, projector = pair(name)
    files = {"model": model, "projector": projector()}
    expected = sash.LLM(model).chat(ASKED, **GREEDY)
    if kind == "single":
        architecture, keys, tensors, tower_keys, tower = as_gguf(seeing(name, tokens=280))
        keys |= {f"{architecture}.vision.{key}": x for key, x in tower_keys.items()}
        tower = renamed(tower, OLLAMA if name == "gemma3" else {})
        files = {"model": write(tmp_path / "single", architecture, keys, tensors | tower)}
    layers, store = [], tmp_path / "store"
    (store / "blobs").mkdir(parents=True)
    for role, file in files.items():
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        file.rename(store / "blobs" / f"sha256-{digest}")
        layers += [
            {"mediaType": f"application/vnd.ollama.image.{role}", "digest": f"sha256:{digest}"}
        ]
    (manifest := store / "manifests/registry.ollama.ai/library/gemma/latest").parent.mkdir(
        parents=True
    )
    manifest.write_text(json.dumps({"layers": layers}))
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    assert sash.LLM("ollama:gemma").chat(ASKED, **GREEDY).logprobs == expected.logprobs


def doubled(tower):
    return tower | {"mm.input_projection.weight": 2 * tower["mm.input_projection.weight"]}


def test_a_projector_goes_by_its_name(pair):
    model, projector = pair("gemma3", "google_gemma-3-4b-it-Q4_K_M.gguf")
    other, _ = pair("gemma3", "medgemma-4b-it-Q4_K_M.gguf")
    theirs = projector("mmproj-medgemma-4b-it-F16.gguf", doubled)
    with pytest.raises(sash.SashError, match="cannot see"):
        sash.LLM(model).chat(ASKED)
    ours = projector("mmproj-gemma-3-4b-it-f16.gguf")
    projector("mmproj-gemma-3-4b-it-Q8_0.gguf", doubled)
    projector("mmproj-gemma-3-4b-it-abliterated-bf16.gguf", doubled)
    projector("mmproj-gemma-3-4b-it-bf16.gguf").write_bytes(b"GGUF")
    projector("mmproj-BF16.gguf", doubled, projection_dim=8)
    for file, tower in ((model, ours), (other, theirs)):
        found, given = (sash.LLM(file, mmproj=x).chat(ASKED, **GREEDY) for x in (None, tower))
        assert found.logprobs == given.logprobs


@pytest.mark.parametrize(
    ("model", "projector"),
    [
        ("gemma-3-4b-it-UD-Q4_K_XL", "mmproj-F16 (1)"),
        ("gemma-3-4b-it-q4_0", "mmproj-model-f16-4B"),
        ("gemma-3-4b-it.IQ4_XS", "gemma-3-4b-it.mmproj-fp16"),
        ("gemma-3-4b-it-Q4_K_M", "mmproj-google_gemma-3-4b-it-bf16"),
    ],
)
def test_publishers_names_are_understood(pair, model, projector):
    file, write_projector = pair("gemma3", f"{model}.gguf")
    write_projector(f"{projector}.gguf")
    assert sash.LLM(file).inputs.image_format


def test_keys_are_not_shared_between_projectors_but_text_is(pair, tmp_path):
    model, projector = pair("gemma3")
    asked = [says("x" * 130, picture(), "y" * 130)]
    with sash.LLM(model, mmproj=projector("a.gguf"), cache_dir=tmp_path / "pages") as llm:
        llm.chat(asked, **GREEDY)
    other = projector("b.gguf", doubled)
    out = sash.LLM(model, mmproj=other, cache_dir=tmp_path / "pages").chat(asked, **GREEDY)
    assert out.stats.reused_tokens <= 128
    assert out.logprobs == sash.LLM(model, mmproj=other).chat(asked, **GREEDY).logprobs


def test_a_projector_in_q8_0_keeps_its_clamps(seeing, pair, native_path):
    """Its MLP is made 64 wide, for whole blocks."""
    model, projector = pair("gemma4-causal")

    def quantized(tower, restored):
        for name, x in tower.items():
            if re.search(r"ffn_(up|gate|down)\.weight", name):
                is_down = "down" in name
                x = np.pad(x, [(0, 0), (0, 24)] if is_down else [(0, 24), (0, 0)])
                if is_down:
                    codes = gguf.quantize(x, TYPES.Q8_0)
                    x = gguf.dequantize(codes, TYPES.Q8_0) if restored else (codes, "Q8_0")
            yield name, x

    def logprobs(restored):
        file = projector(
            f"{restored}.gguf", lambda x: dict(quantized(x, restored)), feed_forward_length=64
        )
        out = sash.LLM(model, mmproj=file, dtype="float32").chat(ASKED, **GREEDY)
        assert out.stats.lossy == (() if restored else ("Q8_0 vision weights",))
        return out.logprobs

    assert logprobs(False) == pytest.approx(logprobs(True), abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"projection_dim": 8},
            "it is for a gemma3 model of width 8, and this is a gemma3_text of",
        ),
        ({"projector_type": "gemma4v"}, "it is for a gemma4v model"),
        ({"projector_type": "pixtral"}, "its projector is 'pixtral', and Sash runs gemma3"),
        ({"projector_type": None}, "it is no projector for images"),
        ({"block_count": None}, "the key clip.vision.block_count is missing"),
        ({"projector.scale_factor": 5}, "18 patches cannot be pooled by 5"),
    ],
)
def test_a_wrong_projector_is_refused_at_once(pair, changes, message):
    model, projector = pair("gemma3")
    with pytest.raises(sash.SashError, match=message):
        sash.LLM(model, mmproj=projector(**changes))


def test_a_hubs_projector_is_fetched_for_the_first_image(pair, hub):
    _, projector = pair("gemma3", "gemma-Q8_0.gguf", hub.folder)
    projector("mmproj-F16.gguf")
    projector("mmproj-other-BF16.gguf", projection_dim=None, block_count=None)
    llm = sash.LLM("org/gemma/gemma-Q8_0.gguf")
    llm.chat([says("hello")], **GREEDY)
    assert "mmproj-F16.gguf" not in hub.requests
    hub.lists, hub.fault = False, lambda *_: 400
    with pytest.raises(sash.SashError, match="tower cannot be opened: cannot reach the hub"):
        llm.chat(ASKED)
    assert llm.chat([*ASKED, says("Never mind.")], **GREEDY).stats.prompt_tokens < 256
    hub.lists, hub.fault = True, lambda *_: None
    expected = llm.chat(ASKED, **GREEDY)
    hub.fault = lambda *_: "drop"
    assert sash.LLM("org/gemma/gemma-Q8_0.gguf").chat(ASKED, **GREEDY).logprobs == expected.logprobs
