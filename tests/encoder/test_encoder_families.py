"""Every family against transformers, far past its window."""

import json

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import sash
from encoder_models import TINY, last_hidden_state, words
from sash import SashError
from sash.model.config import read_spec
from sash.model.config_keys import Config
from sash.model.families import ENCODERS
from support import edited, token_ids


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-5)


@pytest.mark.parametrize("family", TINY)
def test_hidden_states_are_those_of_transformers(tiny_encoder, family, path):
    folder = tiny_encoder(family)
    # Past a segment of keys, and with RoBERTa's padding token, which takes no position.
    tokens = [*token_ids(40 if path == "triton" else 270), 1, 7, 8]
    assert_close(sash.Encoder(folder).hidden_states(tokens), last_hidden_state(folder, tokens))


@pytest.mark.parametrize("global_tokens", [[0], [69, 3, 4, 40], range(70)], ids=str)
def test_longformer_s_global_tokens(tiny_encoder, global_tokens, path):
    folder, tokens = tiny_encoder("longformer"), token_ids(70)
    actual = sash.Encoder(folder).hidden_states(tokens, global_tokens)
    assert_close(actual, last_hidden_state(folder, tokens, global_tokens))


def test_modernbert_with_every_bias(tiny_encoder):
    options = dict.fromkeys(["norm_bias", "mlp_bias", "attention_bias"], True)
    folder, tokens = tiny_encoder("modernbert", hidden_activation="silu", **options), token_ids(50)
    assert_close(sash.Encoder(folder).hidden_states(tokens), last_hidden_state(folder, tokens))


@pytest.mark.parametrize("family", ["modernbert", "longformer", "gemma3_text"])
def test_the_cone_of_the_first_row_changes_nothing(tiny_encoder, family, path, tmp_path):
    """`embed` computes only the rows that the first depends on, and `hidden_states` all."""
    folder = edited(tiny_encoder(family), tmp_path)
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": place}
        for kind, place in (("Transformer", ""), ("Pooling", "pool"))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text('{"pooling_mode_cls_token": true}')
    encoder, texts = sash.Encoder(folder), [words(n, n) for n in (70, 1, 9)]
    vectors, firsts = encoder.embed(texts), [encoder.hidden_states(text)[0] for text in texts]
    if path in ("reference", "triton"):
        assert_close(vectors, firsts)
    else:
        assert np.array_equal(vectors, firsts)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_sixteen_bits(tiny_encoder, family, dtype, fast_path):
    folder, tokens = tiny_encoder(family), token_ids(70)
    expected = last_hidden_state(folder, tokens)
    error = sash.Encoder(folder, dtype=dtype).hidden_states(tokens) - expected
    unit = 2**-8 if dtype == "bfloat16" else 2**-11
    assert 0 < np.linalg.norm(error) / np.linalg.norm(expected) < 8 * unit


def test_the_first_bert_s_names_for_its_norms(tiny_encoder, tmp_path):
    folder, tokens = edited(tiny_encoder("bert"), tmp_path), token_ids(9)
    weights = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in load_file(folder / "model.safetensors").items()
    }
    save_file(weights | {"cls.predictions.bias": np.ones(3)}, folder / "model.safetensors")
    expected = last_hidden_state(tiny_encoder("bert"), tokens)
    assert_close(sash.Encoder(folder).hidden_states(tokens), expected)


@pytest.mark.parametrize("name", ENCODERS)
def test_a_config_is_read_as_transformers_reads_it(name):
    both_ways = {"use_bidirectional_attention": True} if name == "gemma3_text" else {}
    theirs, ours = transformers.AutoConfig.for_model(name, **both_ways), ENCODERS[name].defaults
    for key, field in theirs.__dataclass_fields__.items():
        if key in ours and isinstance(field.default, int | float | str):
            assert getattr(Config({}, ours, {}), key) == field.default, key
    whole = json.loads(theirs.to_json_string(use_diff=False))
    assert read_spec(whole) == read_spec({"model_type": name} | both_ways)


@pytest.mark.parametrize("name", ENCODERS)
def test_a_bad_value_in_a_config_never_crashes(name):
    for key in ENCODERS[name].defaults:
        for value in ("false", [[1]], float("nan"), None, 0, -1, 1.5, True, {"a": 1}, 10**400):
            try:
                assert read_spec({"model_type": name} | TINY[name] | {key: value}).encoder
            except SashError:
                continue


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("bert", {"is_decoder": True}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("longformer", {"attention_window": [4]}),
        ("longformer", {"attention_window": 5}),
        ("roberta", {"auto_map": {"AutoModel": "own.Model"}}),
    ],
)
def test_what_would_change_the_results_is_refused(family, change):
    with pytest.raises(SashError, match=next(iter(change))):
        read_spec({"model_type": family} | TINY[family] | change)
