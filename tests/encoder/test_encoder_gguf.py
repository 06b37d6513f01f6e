"""An encoder's GGUF file gives the results of its original."""

import re

import gguf
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import sash
from encoder_models import PIECES, SPECIAL, words
from gguf_files import write
from sash import SashError
from support import VOCABULARY

ARCHITECTURES = {
    "bert": "bert",
    "xlm-roberta": "bert",
    "modernbert": "modern-bert",
    "gemma3_text": "gemma-embedding",
    "embedding_gemma2_text": "gemma-embedding2",
}
TEXTS = [words(n, n) for n in (150, 0, 7)]
DENSE = {
    name: np.random.default_rng(0).standard_normal(shape, np.float32)
    for name, shape in (("dense_2.weight", (48, 32)), ("dense_3.weight", (32, 48)))
}


def converted(folder):
    """As llama.cpp's converter has it, with the tokenizer in BERT's form."""
    config = transformers.AutoConfig.from_pretrained(folder)
    name, layers = ARCHITECTURES[config.model_type], config.per_layer_config
    similar = "gemma4" if name == "gemma-embedding2" else name
    kind = next(kind for kind, spelt in gguf.MODEL_ARCH_NAMES.items() if spelt == similar)
    names, tensors = gguf.get_tensor_name_map(kind, len(layers)), {}
    for key, weight in load_file(folder / "model.safetensors").items():
        key = re.sub(r"^(bert|roberta|model)\.|ple(_block)?\.", "", key)
        key = key.replace("embedding_projection", "lm_head").replace("scalar", "scalar.weight")
        module, _, part = key.rpartition(".")
        module = "classifier.out_proj" if module == "classifier" else module
        if module.endswith("position_embeddings") and config.model_type != "bert":
            weight = weight[2:]
        if module != "pooler.dense":
            target = names.get_name(module) or names.get_name(f"model.{module}")
            tensors[f"{target}.{part}"] = weight + (name == "gemma-embedding" and "norm" in key)
    keys = {
        "block_count": len(layers),
        "context_length": len(tensors.get("position_embd.weight", range(400))),
        "embedding_length": 32,
        "feed_forward_length": 64,
        "attention.head_count": 2,
        "attention.causal": False,
    }
    if name == "bert":
        keys["attention.layer_norm_epsilon"] = config.layer_norm_eps
    elif name == "modern-bert":
        keys |= {"attention.layer_norm_epsilon": 1e-5, "rope.freq_base": 16e4}
        keys |= {"attention.sliding_window": 6, "classifier.pooling_type": 2}
    else:
        keys |= {
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.sliding_window": 6,
            "attention.sliding_window_pattern": [True, True, False],
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "attention.key_length": layers[-1].head_dim,
            "attention.key_length_swa": 8,
        }
    if name == "gemma-embedding2":
        keys |= {"embedding_length_per_layer_input": 12, "embedding_length_out": 24}
    tokens = [p if p in SPECIAL else p[2:] if p[:2] == "##" else f"▁{p}" for p in PIECES]
    tokens += [f"[PAD{index}]" for index in range(len(tokens), VOCABULARY)]
    vocabulary = {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL else 1 for token in tokens],
    }
    return name, {f"{name}.{key}": value for key, value in keys.items()} | vocabulary, tensors


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_an_embedder_gives_its_original_s_vectors(tiny_encoder, family, tmp_path):
    name, keys, tensors = converted(tiny_encoder(family))
    expected = sash.Encoder(tiny_encoder(family)).embed(TEXTS)
    if family == "gemma3_text":
        with pytest.raises(SashError, match="lacks EmbeddingGemma's dense layers"):
            sash.Encoder(write(tmp_path / "bare.gguf", name, keys, tensors))
        tensors |= DENSE
        expected = expected @ DENSE["dense_2.weight"].T @ DENSE["dense_3.weight"].T
    encoder = sash.Encoder(write(tmp_path / "a.gguf", name, keys, tensors))
    np.testing.assert_allclose(encoder.embed(TEXTS), unit(expected), atol=1e-5)
    with pytest.raises(SashError, match="a GGUF file records none"):
        encoder.embed(TEXTS, "query")


def test_ollama_s_embedding_gemma(tiny_encoder, tmp_path):
    name, keys, tensors = converted(tiny_encoder("gemma3_text"))
    keys |= {f"{name}.pooling_type": 2, f"{name}.attention.sliding_window_pattern": None}
    usual = write(tmp_path / "a.gguf", name, keys, tensors | DENSE)
    keys = {key.replace(name, "gemma3"): value for key, value in keys.items()}
    tensors = {key.replace("output_norm", "norm"): value for key, value in tensors.items()}
    tensors |= {f"dense.{index}.weight": x for index, x in enumerate(DENSE.values())}
    ollamas = write(tmp_path / "b.gguf", "gemma3", keys, tensors)
    assert np.array_equal(*(sash.Encoder(file).embed(TEXTS) for file in (usual, ollamas)))


def test_a_reranker_gives_its_original_s_scores(tiny_encoder, tmp_path):
    for family in ("modernbert", "xlm-roberta"):
        original = sash.Encoder(folder := tiny_encoder(family, reranks=True))
        name, keys, tensors = converted(folder)
        tensors["cls.output.weight"] = tensors["cls.output.weight"][0]  # as older files have it
        # The tiny tokenizer doubles the separator, which one of BERT's form does not.
        encoder = sash.Encoder(write(tmp_path / f"{name}.gguf", name, keys, tensors))
        actual = encoder.rerank("why [SEP]", TEXTS)
        np.testing.assert_allclose(actual, original.rerank("why", TEXTS), atol=1e-6)
    with pytest.raises(SashError, match="lacks the pooler"):
        sash.Encoder(write(tmp_path / "c.gguf", *converted(tiny_encoder("bert", reranks=True))))


def test_quantized_weights_run_as_stored(tiny_encoder, tmp_path):
    name, keys, tensors = converted(tiny_encoder("modernbert"))
    kind = gguf.GGMLQuantizationType.Q8_0
    codes = {key: (gguf.quantize(x, kind), "Q8_0") for key, x in tensors.items() if x.ndim == 2}
    values = {key: gguf.dequantize(x, kind) for key, (x, _) in codes.items()}
    stored, widened = (
        sash.Encoder(write(tmp_path / f"{i}.gguf", name, keys, tensors | x), dtype="float32")
        for i, x in enumerate((codes, values))
    )
    assert stored.spec.lossy == ("Q8_0 weights", "float32 inputs")
    np.testing.assert_allclose(stored.embed(TEXTS), widened.embed(TEXTS), atol=1e-4)


def test_xlm_r_s_vocabulary(tiny_encoder, tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b", "▁a", "ab", "▁ab", "ba"]
    scores = [0.0] * 4 + [-1.0, -2.0, -2.0, -2.5, -1.5, -9.0, -1.0]
    name, keys, tensors = converted(tiny_encoder("xlm-roberta", reranks=True))
    keys |= {
        "tokenizer.ggml.model": "t5",
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.scores": scores,
        "tokenizer.ggml.token_type": [3, 3, 3, 2, *[1] * 7],
    }
    ours = sash.Encoder(write(tmp_path / "a.gguf", name, keys, tensors)).tokenizer.backend
    theirs = transformers.XLMRobertaTokenizer([*zip(pieces, scores, strict=True)])
    for pair in (("abab  ba?", None), (" aba</s>b\n", "ab a")):
        assert ours.encode(*pair).ids == theirs(*pair).input_ids
    keys["tokenizer.ggml.scores"] = None
    with pytest.raises(SashError, match="scores is missing"):
        sash.Encoder(write(tmp_path / "b.gguf", name, keys, tensors))
