"""`sash.Encoder` against sentence-transformers, and with bad input."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import sash
from encoder_models import GRANITE, MARCO, MINILM, with_modules, words
from sash import SashError
from support import DOCUMENT, edited

TEXTS = [words(n, n) for n in (90, 0, 1, 17, 200)]


@pytest.fixture(scope="module")
def library():
    """Imported late, since that takes seconds."""
    import sentence_transformers.sentence_transformer.modules

    return sentence_transformers


@pytest.fixture
def modules(library):
    return library.sentence_transformer.modules


def assert_close(actual, expected, tolerance=2e-5):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    "poolings",
    ["cls", ["max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]],
    ids=["cls", "others"],
)
def test_poolings_and_prompts(tiny_encoder, modules, tmp_path, poolings, include_prompt):
    theirs = with_modules(
        tiny_encoder("modernbert"),
        tmp_path,
        modules.Pooling(32, poolings, include_prompt),
        prompts={"query": "ask: ", "other": "tell us: "},
        default_prompt_name="other",
    )
    ours = sash.Encoder(tmp_path)
    for name in (None, "query", "document"):
        assert_close(ours.embed(TEXTS, name), theirs.encode(TEXTS, prompt_name=name), 1e-4)
    with pytest.raises(SashError, match="no prompt named 'Query'; it has query, document, other"):
        ours.embed(TEXTS, "Query")


def test_dense_layers_a_limit_and_dimensions(tiny_encoder, modules, tmp_path):
    stages = [modules.Dense(32, 40), modules.LayerNorm(40), modules.Dense(40, 24, False, None)]
    stages += [modules.Dense(24, 20, activation_function=torch.nn.GELU()), modules.Normalize()]
    options = {"max_seq_length": 50, "do_lower_case": True}
    theirs = with_modules(
        tiny_encoder("gemma3_text"), tmp_path, modules.Pooling(32), *stages, transformer=options
    )
    edited(
        tmp_path, older := tmp_path.with_name("older"), file="sentence_bert_config.json", **options
    )
    ours = sash.Encoder(older)
    assert (ours.size, ours.max_tokens) == (20, 50)
    assert_close(ours.embed(TEXTS, truncate=True), theirs.encode(TEXTS))
    expected = theirs.encode(TEXTS, truncate_dim=7, normalize_embeddings=True)
    assert_close(ours.embed(TEXTS, dimensions=7, truncate=True), expected)
    assert len(ours.hidden_states(TEXTS[-1])) == 202  # the limit is the embedder's alone
    with pytest.raises(SashError, match="dimensions must be at most 20, not 21"):
        ours.embed(TEXTS, dimensions=21)


def test_a_model_without_modules_takes_the_mean(tiny_encoder, library):
    folder = tiny_encoder("roberta")
    theirs = library.SentenceTransformer(str(folder), device="cpu")
    assert_close(sash.Encoder(folder).embed(TEXTS), theirs.encode(TEXTS))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("xlm-roberta", {}),
        ("longformer", {}),
        ("modernbert", {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True}),
    ],
)
def test_scores_are_those_of_a_cross_encoder(tiny_encoder, library, family, options):
    folder = tiny_encoder(family, reranks=True, **options)
    ours, theirs = sash.Encoder(folder), library.CrossEncoder(str(folder), device="cpu")
    documents = [*filter(None, TEXTS), words(350)]
    for query in (words(5), words(200, 1), words(320)):  # either text may be the one to cut
        expected = theirs.predict([(query, document) for document in documents])
        assert_close(ours.rerank(query, documents, truncate=True), expected)
    assert ours.rerank("a", []).shape == (0,)
    ids = [ours.tokenizer.backend.encode(text).ids for text in ("a b", "c d e")]
    assert ours.rerank(ids[0], ids[1:]) == ours.rerank("a b", ["c d e"])
    with pytest.raises(SashError, match=r"document 1: with the query it has 30\d tokens.* 300;"):
        ours.rerank(words(100), ["a", words(200)])
    with pytest.raises(SashError, match="is a reranker"):
        ours.embed([])


def test_a_reranker_made_of_modules(tiny_encoder, library, modules, tmp_path):
    first = library.base.modules.Transformer(str(tiny_encoder("modernbert")))
    last = modules.Dense(32, 1, activation_function=None, module_output_name="scores")
    theirs = library.CrossEncoder(modules=[first, modules.Pooling(32, "cls"), last], device="cpu")
    theirs.save(str(tmp_path), create_model_card=False)
    expected = theirs.predict([("why", text) for text in TEXTS[2:]])
    assert_close(sash.Encoder(tmp_path).rerank("why", TEXTS[2:]), expected)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "int4"}], ids=str)
def test_a_vector_has_the_same_bits_in_any_batch(tiny_encoder, modules, tmp_path, options):
    stages = modules.Pooling(32), modules.Dense(32, 21), modules.Normalize()
    with_modules(tiny_encoder("modernbert"), tmp_path, *stages)
    texts = [words(n, n) for n in (3, 290, 62, 63, 0, 130, 5, 5, 40)]
    lone = sash.Encoder(tmp_path, threads=1, **options)
    expected = np.concatenate([lone.embed([text]) for text in texts])
    for threads, chunk_size in ((2, 1000), (3, 100), (5, 1)):
        encoder = sash.Encoder(tmp_path, threads=threads, chunk_size=chunk_size, **options)
        assert np.array_equal(encoder.embed(texts[::-1])[::-1], expected)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(x, expected) for x in pool.map(encoder.embed, [texts] * 4))


def test_quantize_is_close_and_named(tiny_encoder):
    exact, rounded = (sash.Encoder(tiny_encoder("bert"), quantize=q) for q in (None, "int8"))
    assert (exact.spec.lossy, rounded.spec.lossy) == ((), ("int8 weights",))
    assert 1e-4 < np.abs(exact.embed(TEXTS) - rounded.embed(TEXTS)).max() < 0.1


def test_memory_does_not_grow_with_the_texts(tiny_encoder):
    encoder, peaks = sash.Encoder(tiny_encoder("bert")), []
    for count in (20, 20, 400):
        texts = [words(100)] * count
        tracemalloc.start()
        size = encoder.embed(texts).nbytes
        peaks.append(tracemalloc.get_traced_memory()[1] - size)
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_long_text_is_refused_before_any_work(tiny_encoder):
    encoder, steps = sash.Encoder(tiny_encoder("bert"), chunk_size=1), []
    with pytest.raises(SashError, match=r"^text 2: it has 301 tokens, and the model takes 300; "):
        encoder.embed(["a", words(298), words(299)], progress=lambda *done: steps.append(done))
    assert not steps
    encoder.embed(["a", words(298)], progress=lambda *done: steps.append(done))
    assert steps == [(1, 2), (2, 2)]


def test_a_huge_text_is_not_read_to_its_end(tiny_encoder, monkeypatch):
    encoder, text, sizes = sash.Encoder(tiny_encoder("bert")), words(1000) * 5000, []
    encode = encoder.tokenizer._encode
    monkeypatch.setattr(
        encoder.tokenizer,
        "_encode",
        lambda part, most=None: sizes.append(0 if most else len(part)) or encode(part, most),
    )
    with pytest.raises(SashError, match=r"text 0: it has about [\d,]{9} tokens"):
        encoder.embed([text])
    assert np.array_equal(*encoder.embed([text, text[:1000]], truncate=True))
    assert sum(sizes) < len(text) / 20


def test_token_ids_are_taken_as_they_are(tiny_encoder):
    encoder, text = sash.Encoder(tiny_encoder("bert")), words(400)
    ids = encoder.tokenizer.backend.encode(text).ids
    assert np.array_equal(*encoder.embed([text, np.array(ids)], truncate=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.embed("one text"), "give a list of texts"),
        (lambda e: e.embed(["a", None]), "text 1: a text must be text or a list of token ids"),
        (lambda e: e.embed([[]]), "text 0: the text is empty"),
        (lambda e: e.embed([[301]]), "outside the vocabulary"),
        (lambda e: e.embed(["a", "\ud800"]), "text 1: the text is not valid Unicode"),
        (lambda e: e.embed(["a"], dimensions=0), "dimensions must be a whole number"),
        (lambda e: e.rerank("a", []), "no reranker"),
        (lambda e: e.hidden_states("a", [0]), "are for Longformer"),
        (lambda e: e.hidden_states("a", [3]), "global token must be at most 2"),
        (lambda e: e.hidden_states(words(397)), "has 399 tokens, and the model takes 398$"),
        (lambda e: (e.close(), e.embed(["a"])), "has been closed"),
    ],
)
def test_bad_input(tiny_encoder, call, message):
    encoder = sash.Encoder(tiny_encoder("roberta"))
    assert encoder.embed([]).shape == (0, 32)
    with pytest.raises(SashError, match=message):
        call(encoder)


def test_each_kind_of_model_is_sent_to_its_class(tiny, tiny_encoder):
    with pytest.raises(SashError, match=r"is a decoder.*sash\.LLM"):
        sash.Encoder(tiny("gemma3_text"))
    with pytest.raises(SashError, match=r"is an encoder.*sash\.Encoder"):
        sash.LLM(tiny_encoder("gemma3_text"))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", [{"type": "own.Pooling", "path": "1_Pooling"}], "'own.Pooling' is not"),
        ("modules.json", [{"type": "x", "path": "../x"}], "not a type and a folder"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"out_features": 8, "use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"out_features": 9}, r"shape \[8, 32\]"),
        ("2_Dense/config.json", {"out_features": 8, "activation_function": "os.Exit"}, "os.Exit"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"a": 1}}}, "processing_"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
    ],
)
def test_modules_that_would_be_misread_are_refused(
    tiny_encoder, modules, tmp_path, file, content, message
):
    with_modules(tiny_encoder("bert"), tmp_path, modules.Pooling(32), modules.Dense(32, 8))
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(SashError, match=message):
        sash.Encoder(tmp_path)


def test_a_result_that_is_not_finite_is_refused_and_spoils_no_other(tiny_encoder, tmp_path):
    weights = load_file(edited(tiny_encoder("bert"), tmp_path) / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][0] = np.nan
    save_file(weights, tmp_path / "model.safetensors")
    encoder = sash.Encoder(tmp_path)
    expected = encoder.embed(["a"])
    with pytest.raises(SashError, match="not finite"):
        encoder.embed([[0] * 9])
    assert np.array_equal(encoder.embed(["a"]), expected)


@pytest.mark.hub
@pytest.mark.parametrize("name", [GRANITE, MINILM])
def test_trained_embedders(library, name):
    texts = ["", "Ünïcode  and 漢字\n", DOCUMENT.read_text()[:2500]]
    theirs = library.SentenceTransformer(name, device="cpu", model_kwargs={"dtype": "float32"})
    actual = sash.Encoder(name, dtype="float32").embed(texts, truncate=True)
    assert_close(actual, theirs.encode(texts, batch_size=1))


@pytest.mark.hub
def test_a_trained_reranker(library):
    query, documents = "What holds a sash up?", DOCUMENT.read_text().split("\n\n")[:3]
    expected = library.CrossEncoder(MARCO, device="cpu").predict([(query, d) for d in documents])
    assert_close(sash.Encoder(MARCO).rerank(query, documents), expected, 5e-5)
