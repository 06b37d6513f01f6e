"""`draft=`: a smaller model, or one of Gemma 4's assistants."""

import json
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gguf_files
import sash
from drafting import always_ask_models, same
from sash.engine.speculation.assistant import AssistantDrafter
from sash.kernels.arrays import NumpyArrays
from support import (
    TINY,
    assert_pages_conserved,
    load_transformers,
    randomized,
    token_ids,
    with_tokenizer,
)

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def always_asked(monkeypatch):
    always_ask_models(monkeypatch)
    monkeypatch.setattr("sash.model.hot_tokens.FIRST_SHARE", 1)


def draft_cache(llm):
    return llm.engine.speculator.sources[-1].args[0].cache


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("family", ["gemma2", "mistral"])
def test_a_model_drafts_for_itself_past_its_windows(tiny, always_asked, family, reuse):
    llm = sash.LLM(tiny(family), draft=tiny(family), chunk_size=100, reuse=reuse)
    del llm.engine.speculator.sources[:-1]
    prompts, options = [token_ids(250), token_ids(3)], GREEDY | {"max_tokens": 150}
    expected = sash.LLM(tiny(family), speculate=False).generate_many(prompts, **options)
    for _ in range(2):
        for out, plain in zip(llm.generate_many(prompts, **options), expected, strict=True):
            assert same(out, plain)
            assert out.stats.accepted_tokens > 100  # only its int8 weights make it err
        assert_pages_conserved(draft_cache(llm))
        assert not draft_cache(llm).running
    assert bool(draft_cache(llm).used_bytes) == reuse
    llm.clear_cache()
    assert llm.engine.stats().used_bytes == 0


def test_a_draft_shares_the_request_s_noise(tiny, always_asked):
    llm = sash.LLM(tiny("gemma2"), draft=tiny("gemma2"))
    del llm.engine.speculator.sources[:-1]
    llm.engine.speculator.head = None
    out = llm.generate([5], max_tokens=150, temperature=3, seed=0, ignore_eos=True)
    assert out.stats.accepted_tokens > 100


def test_a_gguf_file_may_draft(tiny, always_asked, tmp_path):
    draft = gguf_files.write(tmp_path / "draft.gguf", *gguf_files.converted(tiny("gemma2")))
    llm, options = sash.LLM(tiny("gemma2"), draft=draft), GREEDY | {"max_tokens": 90}
    del llm.engine.speculator.sources[:-1]
    out = llm.generate(token_ids(50), **options)
    assert same(out, sash.LLM(tiny("gemma2"), speculate=False).generate(token_ids(50), **options))
    assert out.stats.accepted_tokens > 60


def test_the_draft_reuses_its_own_prefixes(tiny, always_asked):
    llm = sash.LLM(tiny("gemma2"), draft=tiny("gemma2"), chunk_size=64)
    del llm.engine.speculator.sources[:-1]
    cold = llm.generate(token_ids(1000), max_tokens=8, **GREEDY)
    llm.generate(token_ids(1000), max_tokens=40, **GREEDY)
    warm = llm.generate(token_ids(1000), max_tokens=8, **GREEDY)
    assert cold.stats.drafted_tokens == 0  # it reads a chunk a step
    assert warm.stats.drafted_tokens > 0


@pytest.mark.parametrize("seed", [None, 1])
def test_any_model_with_the_vocabulary_may_draft_within_the_budget(tiny, always_asked, seed):
    llm = sash.LLM(tiny("gemma2"), draft=tiny("qwen3"), kv_budget=1_000_000, chunk_size=64)
    prompts = [token_ids(length, seed=length) for length in range(100, 500, 70)]
    options = {"max_tokens": 70, "temperature": 0 if seed is None else 1, "seed": seed}
    expected = sash.LLM(tiny("gemma2"), speculate=False).generate_many(prompts, **options)
    outputs = llm.generate_many(prompts, **options)
    assert all(map(same, outputs, expected))
    assert sum(out.stats.drafted_tokens for out in outputs) > 0
    assert llm.engine.stats().budget_bytes <= 1_000_000
    assert_pages_conserved(draft_cache(llm))


def test_a_draft_that_runs_out_of_positions_stops(tiny, always_asked):
    short = tiny("llama", max_position_embeddings=80)
    llm = sash.LLM(tiny("llama"), draft=short)
    del llm.engine.speculator.sources[:-1]
    out = llm.generate(token_ids(60), max_tokens=100, **GREEDY)
    assert same(out, sash.LLM(tiny("llama")).generate(token_ids(60), max_tokens=100, **GREEDY))
    assert 10 < out.stats.accepted_tokens <= 20


def test_another_vocabulary_is_refused(tiny, tmp_path):
    target, draft = (with_tokenizer(tiny("llama"), tmp_path / name) for name in "ab")
    assert sash.LLM(target, draft=draft).generate("a", max_tokens=2).tokens
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(sash.SashError, match=r"draft .*another vocabulary: its token 284 is b'y'"):
        sash.LLM(target, draft=draft)
    for size in (300, 2000):
        with pytest.raises(sash.SashError, match=f"{size:,} tokens, and the model has 301"):
            sash.LLM(target, draft=tiny("llama", vocab_size=size))


def test_other_refusals_name_their_cause(tiny, monkeypatch, tmp_path):
    folder = tiny("llama")
    with pytest.raises(sash.SashError, match="speculate=False turns off"):
        sash.LLM(folder, draft=folder, speculate=False)
    with pytest.raises(sash.SashError, match="draft must be a folder"):
        sash.LLM(folder, draft=3)
    with pytest.raises(sash.SashError, match=f"the draft {tmp_path}: "):
        sash.LLM(folder, draft=tmp_path)
    alone = sash.LLM(folder).spec.weight_bytes("float32")
    monkeypatch.setattr(NumpyArrays, "free_bytes", lambda _: alone + 1000)
    with pytest.raises(sash.SashError, match=f"need {alone:,} bytes and the draft's"):
        sash.LLM(folder, draft=folder, dtype="float32")


def save_assistant(folder, target="gemma4_text", **options):
    text = TINY[target] | {"model_type": target, "hidden_size": 24, "num_hidden_layers": 3}
    text |= {"layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full")]}
    text |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": False}
    if target == "gemma4_text":
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text |= {"enable_moe_block": False}
    kind = target.replace("text", "assistant")
    options = {"backbone_hidden_size": 40, "text_config": text} | options
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(options)))
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    if config.use_ordered_embeddings:
        model.masked_embedding.token_ordering.copy_(torch.randperm(301))
    model.save_pretrained(folder)
    return folder


def proposals(llm, prompt):
    """The first six tokens that its assistant drafts, and the probabilities that it gives them."""
    draft, probabilities, source = [], [], llm.engine.speculator.sources[-1]

    def spy(state, frontier):
        drafter = source(state, frontier)
        assert isinstance(drafter, AssistantDrafter)
        drafter._rated = lambda token, probability: (token, probability)
        for _ in range(6):
            token, probability = drafter.guess(draft)
            draft.append(token)
            probabilities.append(probability)

    llm.engine.speculator.sources = [spy]
    llm.generate(prompt, max_tokens=3, **GREEDY)
    return draft, probabilities


# Sash has no use for the clusters. With all of them searched, they change nothing in transformers.
CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 43, "centroid_intermediate_top_k": 43}


@pytest.mark.parametrize("length", [5, 100], ids=["inside the window", "past it"])
@pytest.mark.parametrize(
    ("target", "options"),
    [("gemma4_text", {}), ("gemma4_text", CLUSTERED), ("gemma4_unified_text", {})],
    ids=["whole head", "clusters", "unified"],
)
def test_an_assistant_proposes_what_transformers_does(
    path, tiny, tmp_path, always_asked, target, options, length
):
    with torch.device("cpu"):
        assistant = save_assistant(tmp_path, target, **options)
    llm, prompt = sash.LLM(tiny(target), draft=assistant), token_ids(length)
    model, theirs = load_transformers(tiny(target)), load_transformers(assistant)
    theirs.generation_config.num_assistant_tokens = 6
    ids = torch.tensor([prompt])
    with torch.no_grad():
        outputs = model(ids, output_hidden_states=True, return_shared_kv_states=True)
    generator = (
        transformers.generation.candidate_generator.SinglePositionMultiTokenCandidateGenerator(
            theirs, model.get_input_embeddings(), transformers.GenerationConfig(max_length=999)
        )
    )
    ids = torch.cat([ids, outputs.logits[:, -1:].argmax(-1)], dim=1)
    expected, logits = generator.get_candidates(ids, {}, outputs, False, 0)

    draft, probabilities = proposals(llm, prompt)
    assert draft == expected[0, length + 1 :].tolist()
    assert probabilities == pytest.approx(logits[0].softmax(-1).amax(-1).tolist(), abs=1e-4)


def gguf_assistant(folder, path):
    """As llama.cpp's converter writes one: without the clusters, and with every layer a drafter."""
    weights, config = (
        load_file(folder / "model.safetensors"),
        transformers.AutoConfig.from_pretrained(folder),
    )
    body = {key: weight for key, weight in weights.items() if key.startswith("model.")}
    tensors = gguf_files._tensors(body, "gemma4", config.text_config)
    keys = gguf_files._keys("gemma4", config.text_config, tensors)
    keys |= {"embedding_length_out": 40, "nextn_predict_layers": 3}
    tensors |= {f"nextn.{key}": x.numpy() for key, x in weights.items() if "_projection" in key}
    keys = {f"gemma4-assistant.{key}": value for key, value in keys.items()}
    return gguf_files.write(path, "gemma4-assistant", keys, tensors)


def test_either_model_may_be_a_gguf_file(tiny, tmp_path, always_asked):
    target, assistant = tiny("gemma4_text"), save_assistant(tmp_path / "assistant", **CLUSTERED)
    target_file = gguf_files.write(tmp_path / "model.gguf", *gguf_files.converted(target))
    assistant_file, prompt = gguf_assistant(assistant, tmp_path / "other.gguf"), token_ids(100)
    draft, probabilities = proposals(sash.LLM(target, draft=assistant), prompt)
    for pair in ((target_file, assistant), (target, assistant_file), (target_file, assistant_file)):
        found = proposals(sash.LLM(pair[0], draft=pair[1]), prompt)
        assert found == (draft, pytest.approx(probabilities, abs=1e-4))
    with pytest.raises(sash.SashError, match="give it as the draft"):
        sash.LLM(assistant_file)


def test_an_assistant_beside_the_model_is_used_if_it_fits(
    tiny, tmp_path, always_asked, monkeypatch
):
    target, assistant = tiny("gemma4_text"), save_assistant(tmp_path / "assistant")
    (folder := tmp_path / "files").mkdir()
    file = gguf_files.write(folder / "model.gguf", *gguf_files.converted(target))
    other = gguf_files.write(tmp_path / "other.gguf", *gguf_files.converted(tiny("gemma2")))
    whole = gguf_assistant(assistant, tmp_path / "whole.gguf").read_bytes()
    (folder / "mtp-cut.gguf").write_bytes(whole[:-999])
    (folder / "mtp-empty.gguf").touch()
    without = len(sash.LLM(file).engine.speculator.sources)
    (folder / "mtp-model.gguf").write_bytes(whole)
    expected = proposals(sash.LLM(file, draft=tmp_path / "whole.gguf"), [5, 6])
    assert proposals(sash.LLM(folder), [5, 6]) == expected
    assert sash.LLM(file, speculate=False).engine.speculator is None
    assert len(sash.LLM(other.rename(folder / "other.gguf")).engine.speculator.sources) == without
    for free, count in ((10**9, without + 1), (10**6 + 1000, without)):
        monkeypatch.setattr(NumpyArrays, "free_bytes", Mock(side_effect=[10**9, 10**9, free]))
        assert len(sash.LLM(file, kv_budget=10**6).engine.speculator.sources) == count


@pytest.mark.parametrize("engine", [{}, {"dtype": "bfloat16", "kv_dtype": "int8"}], ids=str)
def test_an_assistant_changes_no_result(tiny, tmp_path, always_asked, engine):
    folder, prompts = tiny("gemma4_text"), [token_ids(60), token_ids(3)]
    llm = sash.LLM(folder, draft=save_assistant(tmp_path, **CLUSTERED), **engine)
    options = {"max_tokens": 90, "seed": 1, "temperature": 0.5}
    outputs = llm.generate_many(prompts, **options)
    expected = sash.LLM(folder, speculate=False, **engine).generate_many(prompts, **options)
    assert all(map(same, outputs, expected))
    assert outputs[0].stats.drafted_tokens


def test_an_assistant_of_another_model_is_refused(tiny, tmp_path):
    assistant = save_assistant(tmp_path / "assistant", **CLUSTERED)
    for target, message in (
        (tiny("gemma4_text", hidden_size=48), "hidden size of 40, and this one's is 48"),
        (tiny("gemma4_text", global_head_dim=16), "layer 2 reads 1 key heads of 32"),
        (tiny("gemma2"), "layer 2 reads"),
    ):
        with pytest.raises(sash.SashError, match=f"assists another model: .*{message}"):
            sash.LLM(target, draft=assistant)
    with pytest.raises(sash.SashError, match="give it as the draft"):
        sash.LLM(assistant)
