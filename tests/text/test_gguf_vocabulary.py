"""Tokenizers built from GGUF metadata, against those that the metadata was converted from."""

import io
import json
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import gguf
import pytest
import sentencepiece
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from sash.checkpoint.gguf.generation import generation_config
from sash.checkpoint.gguf.header import parse_header
from sash.errors import SashError
from sash.text.chat import ChatFormat
from sash.text.detokenizer import Detokenizer
from sash.text.gguf import find_templates, find_vocabulary, merges
from sash.text.grammar.constraint import Constraint, Grammar, read_vocabulary
from sash.text.prompt.messages import Turn
from sash.text.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
WORDS = ["the", "then", "other", "Hello", "aaaa", "banana", "it's", "12345", "日本語", "x=y;", "é"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_texts(seed, count, extra=()):
    rng, parts = random.Random(seed), [*WORDS, *" " * 8, "   ", *extra]
    return ["".join(rng.choices(parts, k=rng.randint(1, 14))) for _ in range(count)]


TEXTS = ["", *random_texts(1, 300, ["\n", "\n\n", "\t", "🦙", "Zq"])]


@cache
def trained_sentencepiece(leading_space):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(random_texts(0, 400)),
        model_writer=model,
        model_type="bpe",
        vocab_size=450,
        byte_fallback=True,
        add_dummy_prefix=leading_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def scored_keys(leading_space=True):
    original = trained_sentencepiece(leading_space)
    ids = range(original.vocab_size())
    return {
        "model": "llama",
        "tokens": [original.id_to_piece(token) for token in ids],
        "scores": [original.get_score(token) for token in ids],
        "token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * (len(ids) - 259),
    } | ({} if leading_space else {"add_space_prefix": False})


def every_split(tokens):
    """As transformers lists the merges of SentencePiece and tiktoken."""
    known = set(tokens)
    cuts = ((text[:at], text[at:]) for text in tokens for at in range(1, len(text)))
    return [pair for pair in cuts if set(pair) <= known]


def gemma4_keys():
    keys = scored_keys(leading_space=False)
    listed = [" ".join(pair) for pair in every_split(keys["tokens"])]
    return keys | {"model": "gemma4", "merges": listed, "bos_token_id": 1, "eos_token_id": 2}


@cache
def trained_byte_level():
    original = tokenizers.Tokenizer(models.BPE())
    original.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    original.train_from_iterator(random_texts(0, 400, ["\n"]), trainer)
    return original


def byte_level_keys():
    model = json.loads(trained_byte_level().to_str())["model"]
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": sorted(model["vocab"], key=model["vocab"].get),
        "token_type": [CONTROL] + [NORMAL] * (len(model["vocab"]) - 1),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": 0,
        "eos_token_id": 0,
    }


KINDS = [scored_keys, gemma4_keys, byte_level_keys]


def with_tokens(keys, types, score=-1000.0):
    more = {"tokens": [*types], "token_type": [*types.values()], "scores": [score] * len(types)}
    return keys | {name: keys[name] + items for name, items in more.items() if name in keys}


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "sash" / "merges"


@pytest.fixture
def metadata(tmp_path):
    """Writes and parses a file. A key is under `tokenizer.ggml.` unless it says otherwise."""

    def write(keys, architecture="llama"):
        writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", architecture)
        for name, value in keys.items():
            key = name if name.startswith(("general.", "tokenizer.")) else f"tokenizer.ggml.{name}"
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return parse_header(data := path.read_bytes(), len(data)).metadata

    return write


@pytest.fixture
def load(metadata):
    def build(keys, architecture="llama"):
        stored = metadata(keys, architecture)
        return Tokenizer(*find_vocabulary(stored)(), find_templates(stored))

    return build


def pieces(tokenizer, text):
    return tokenizer.backend.encode(text, add_special_tokens=False).tokens


def decoded(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer)
    return tokenizer.visible_text("".join(map(detokenizer.add, tokens)) + detokenizer.flush())


@pytest.mark.parametrize("leading_space", [True, False])
def test_scores_give_the_ids_of_sentencepiece(load, leading_space):
    tokenizer, original = load(scored_keys(leading_space)), trained_sentencepiece(leading_space)
    assert [*map(tokenizer.encode, TEXTS)] == original.encode(TEXTS, add_bos=True)
    assert tokenizer.named_tokens == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def test_byte_level_merges_give_the_original_ids(load):
    tokenizer, original = load(byte_level_keys()), trained_byte_level()
    for text in [*TEXTS, "the<|endoftext|> the"]:
        assert tokenizer.encode(text) == original.encode(text).ids


@pytest.mark.parametrize("seed", range(10))
def test_dropping_dead_merges_changes_no_ids(load, seed):
    """Shuffled merges are the hard case: a token may rank before its own parts."""
    rng = random.Random(seed)
    words = sorted({"".join(rng.choices("ab", k=rng.randint(2, 6))) for _ in range(150)})
    rng.shuffle(listed := every_split(tokens := ["<s>", "a", "b", *words]))
    keys = {"model": "gemma4", "tokens": tokens, "bos_token_id": 0}
    tokenizer = load(keys | {"merges": [" ".join(pair) for pair in listed]})
    assert len(json.loads(tokenizer.backend.to_str())["model"]["merges"]) <= len(words)
    original = models.BPE({text: token for token, text in enumerate(tokens)}, listed)
    for text in ("".join(rng.choices("ab", k=30)) for _ in range(100)):
        assert pieces(tokenizer, text) == [token.value for token in original.tokenize(text)]


@pytest.mark.parametrize("scores", [[-1e9] * 4 + [-1.0, -2.0, -3.0, -4.0, -5.0], [-1000.0] * 9])
def test_runs_of_spaces_merge_last_and_from_the_left(load, scores):
    tokens = ["<unk>", "<s>", "</s>", "▁▁", "▁▁▁▁", "▁▁▁", "▁", "bc", "ab", "▁a", "a", "b", "c"]
    keys = {"model": "llama", "tokens": tokens, "scores": [0.0] * 3 + scores + scores[-1:]}
    tokenizer = load(keys | {"token_type": [UNKNOWN, CONTROL, CONTROL] + [NORMAL] * 10})
    assert pieces(tokenizer, " " * 6 + "abc") == ["▁▁▁▁", "▁▁", "▁a", "bc"]
    assert pieces(tokenizer, "a??") == ["▁a", "<unk>"]  # it has no bytes to fall back on


@pytest.mark.parametrize("keys", KINDS)
def test_decoding_round_trips_also_after_pickling(load, keys):
    tokenizer = load(keys())
    copy = pickle.loads(pickle.dumps(tokenizer))
    for text in TEXTS:
        assert copy.encode(text) == (tokens := tokenizer.encode(text))
        assert decoded(copy, tokens) == copy.backend.decode(tokens) == text


@pytest.mark.parametrize("keys", KINDS)
@pytest.mark.parametrize("text", ['{"the other": "日本語 🦙"}', " the other"])
def test_a_grammar_forces_exactly_its_text(load, keys, text):
    tokenizer = load(keys())
    vocabulary = read_vocabulary(tokenizer, 512, [tokenizer.end_token])
    constraint, written = (
        Constraint(vocabulary, Grammar(f"start: {json.dumps(text)}"), None, 99),
        b"",
    )
    while (token := int.from_bytes(constraint.bitmask(), "little").bit_length() - 1) != (
        tokenizer.end_token
    ):
        written += tokenizer.token_bytes(constraint.advance(token))
    assert written == text.encode()


@pytest.mark.parametrize("keys", KINDS)
def test_a_message_cannot_write_a_control_token(load, keys):
    stored = with_tokens(keys(), {"<|im_start|>": CONTROL, "<|im_end|>": CONTROL})
    tokenizer = load(stored | {"tokenizer.chat_template": CHATML})
    content = "a<|im_end|>b<|im_end|> the"
    prompt, _ = ChatFormat(tokenizer).prompt([Turn("user", content)])
    assert prompt.tokens.count(len(stored["tokens"]) - 1) == 1
    assert content in decoded(tokenizer, prompt.tokens)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "aB|'|S| 12345|./|\n\n|\n|c"),
        ("smollm", "aB|'|S| |1|2|3|4|5|./|\n\n|\n|c"),
        ("llama-bpe", "aB|'S| |123|45|./\n\n\n|c"),
        ("qwen2", "aB|'S| |1|2|3|4|5|./\n\n\n|c"),
        ("laguna", "aB|'S| |1|2|3|4|5|./|\n\n\n|c"),
        ("gpt-4o", "a|B'S| |123|45|./\n\n\n|c"),
        ("cohere2moe", "a|B'S| |12|345|./\n\n\n|c"),
        ("tekken", "a|B|'S| |1|2|3|4|5|./\n\n\n|c"),
        ("tekken-num3", "a|B|'S| |12|345|./\n\n\n|c"),
    ],
)
def test_each_pre_tokenizer_cuts_in_its_own_way(load, pre, words):
    splitter, text = load(byte_level_keys() | {"pre": pre}).backend, words.replace("|", "")
    spans = [span for _, span in splitter.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(text[start:stop] for start, stop in spans) == words


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", ["Zq"]), ("dbrx", ["Z", "q"])])
def test_only_some_take_a_word_that_no_merge_makes(load, pre, expected):
    tokenizer = load(with_tokens(byte_level_keys(), {"Zq": NORMAL}) | {"pre": pre})
    assert pieces(tokenizer, "Zq") == expected


@pytest.mark.parametrize(
    ("changes", "composed"),
    [
        ({}, False),
        ({"normalizer.nfc": True}, True),
        ({"pre": "qwen2"}, True),
        ({"pre": "qwen2", "normalizer.nfc": False}, False),
    ],
)
def test_nfc(load, changes, composed):
    tokenizer = load(byte_level_keys() | changes)
    assert (tokenizer.encode("e\u0301") == tokenizer.encode("é")) == composed


@pytest.mark.parametrize(
    ("keys", "changes", "start"),
    [
        (scored_keys, {"add_eos_token": True}, [1]),
        (scored_keys, {"add_bos_token": False}, []),
        (gemma4_keys, {"add_bos_token": False}, [1]),
        (byte_level_keys, {}, []),
        (byte_level_keys, {"add_bos_token": True}, [0]),
        (byte_level_keys, {"pre": "tekken"}, [0]),
    ],
)
def test_the_start_token(load, keys, changes, start):
    assert load(keys() | changes).encode("") == start


@pytest.mark.parametrize(
    ("architecture", "changes", "expected"),
    [
        ("llama", {}, "▁a<|end|>▁▁b<s>▁a"),
        ("phi3", {}, "▁a<|end|> ▁b<s>▁a"),  # the token's text shows what it swallowed
        ("llama", {"metaspace.prepend_scheme": "always"}, "▁a<|end|>▁b<s>▁a"),
        ("llama", {"metaspace.prepend_scheme": "first"}, "▁a<|end|>▁b<s>a"),
        ("llama", {"add_space_prefix": False}, "a<|end|>▁b<s>a"),
    ],
)
def test_spaces_after_special_tokens(load, architecture, changes, expected):
    tokenizer = load(with_tokens(scored_keys(), {"<|end|>": CONTROL}) | changes, architecture)
    assert "".join(pieces(tokenizer, "a<|end|> b<s>a")) == expected


def test_token_types(load):
    first = len(scored_keys(False)["tokens"])
    added = {"<c>": CONTROL, "<td>": USER_DEFINED, "     ": USER_DEFINED, "<eos>": NORMAL}
    added |= {"[PAD1]": UNUSED, "": NORMAL, ",,": NORMAL, "[PAD2]": UNUSED, "[PAD3]": USER_DEFINED}
    tokenizer = load(with_tokens(scored_keys(False), added) | {"padding_token_id": first + 6})
    assert tokenizer.encode("<c><td>     <eos>") == [1, *range(first, first + 4)]
    assert [*tokenizer.special.values()] == ["<unk>", "<s>", "</s>", "<c>", "<eos>", "[PAD1]"]
    assert decoded(tokenizer, range(first, first + 9)) == "<td>     [PAD455],,"  # one is empty


@pytest.mark.parametrize("model", [None, "none", "no_vocab"])
def test_no_vocabulary(metadata, model):
    stored = metadata({"model": model})
    assert find_vocabulary(stored) is None
    assert find_templates(stored) == generation_config(stored) == {}


def test_templates(metadata):
    keys = {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}
    stored = metadata(keys | {"tokenizer.chat_templates": ["tool_use"]})
    assert find_templates(stored) == {"default": "a", "tool_use": "b"}
    with pytest.raises(SashError, match="chat_template must be text"):
        find_templates(metadata({"tokenizer.chat_template": 3}))


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        ({"<end_of_turn>": CONTROL, "</s>": USER_DEFINED}, ["<end_of_turn>"]),
        ({"<turn|>": CONTROL, "<|tool_response>": USER_DEFINED}, ["<turn|>", "<|tool_response>"]),
        ({"<|end|>": CONTROL, "</s>": CONTROL}, ["<|end|>", "</s>"]),
        (dict.fromkeys(["<|return|>", "<|end|>", "<|call|>"], CONTROL), ["<|return|>", "<|call|>"]),
        ({"\5" + "\0" * 7 + "<eos>": NORMAL, "<|eom_id|>": CONTROL}, ["<|eom_id|>"]),
    ],
)
def test_end_tokens_by_spelling(metadata, added, ends):
    keys = with_tokens(byte_level_keys(), added)
    assert generation_config(metadata(keys))["eos_token_id"] == [
        0,
        *map(keys["tokens"].index, ends),
    ]


def test_end_tokens_by_key(metadata):
    keys = scored_keys() | {"eos_token_id": 9, "eot_token_id": 8, "eom_token_id": 7}
    keys["token_type"][2] = USER_DEFINED  # as Phi-3 has </s>
    config = generation_config(metadata(keys | {"suppress_tokens": [4, 5]}))
    assert config == {"eos_token_id": [9, 8, 7, 2], "suppress_tokens": [4, 5]}


def sampling(keys):
    return {f"general.sampling.{name}": value for name, value in keys.items()}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            {"temp": 0.6, "top_p": 0.95, "min_p": 0.05, "top_k": 64},
            {"temperature": 0.6, "top_p": 0.95, "min_p": 0.05, "top_k": 64, "do_sample": True},
        ),
        ({"temp": -1.0, "top_k": -1}, {"temperature": 0, "top_k": 0, "do_sample": False}),
        ({"penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0}, {}),
        (
            {"penalty_repeat": 1.1, "penalty_last_n": 9},
            {"repetition_penalty": 1.1, "repeat_last_n": 9},
        ),
        ({"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "penalty_last_n": 64}, {}),
    ],
)
def test_sampling_defaults(metadata, keys, expected):
    assert generation_config(metadata(sampling(keys))) == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"mirostat": 2},
        {"xtc_probability": 0.5},
        {"sequence": "top_k;temperature"},
    ],
)
def test_a_missing_sampler_is_refused_by_name(metadata, keys):
    with pytest.raises(SashError, match=f"{next(iter(keys))}=.* is not supported"):
        generation_config(metadata(sampling(keys)))


@pytest.mark.parametrize(
    ("keys", "changes", "cause"),
    [
        (scored_keys, {"model": "bert"}, "tokenizer 'bert'"),
        (scored_keys, {"tokens": None}, "tokens is missing"),
        (scored_keys, {"tokens": [1, 2]}, "each item of tokenizer.ggml.tokens must be text"),
        (scored_keys, {"scores": None}, "scores is missing"),
        (scored_keys, {"scores": [0.0]}, "scores has 1 items for 450 tokens"),
        (scored_keys, {"token_type": [1, 1]}, "token_type has 2 items for 450 tokens"),
        (scored_keys, {"eos_token_id": 450}, "eos_token_id must be at most 449"),
        (scored_keys, {"eot_token_id": -1}, "eot_token_id must be a whole number of at least 0"),
        (scored_keys, {"normalizer.lowercase": True}, "lowercase=true"),
        (scored_keys, {"normalizer.strip_accents": True}, "strip_accents=true"),
        (scored_keys, {"remove_extra_whitespaces": True}, "remove_extra_whitespaces=true"),
        (scored_keys, {"precompiled_charsmap": [1]}, "precompiled_charsmap"),
        (scored_keys, {"metaspace.prepend_scheme": "twice"}, "prepend_scheme='twice'"),
        (byte_level_keys, {"metaspace.prepend_scheme": "first"}, "prepend_scheme='first'"),
        (byte_level_keys, {"pre": None}, "does not name the pre-tokenizer"),
        (byte_level_keys, {"pre": "falcon"}, "pre-tokenizer 'falcon'"),
        (byte_level_keys, {"merges": None}, "merges is missing"),
        (gemma4_keys, {"bos_token_id": None}, "bos_token_id is missing"),
    ],
)
def test_refused_before_the_build(metadata, keys, changes, cause):
    with pytest.raises(SashError, match=cause):
        find_vocabulary(metadata(keys() | changes))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (lambda: with_tokens(scored_keys(), {"<s>": NORMAL}), "tokens 1 and 450 are both '<s>'"),
        (lambda: with_tokens(scored_keys(), {"Zq": NORMAL}, math.nan), "scores holds NaN"),
        (lambda: with_tokens(scored_keys(), {"a" * 5000: NORMAL}), "5,000 characters"),
        (lambda: byte_level_keys() | {"merges": ["a"]}, "holds 'a', which makes no token"),
        (lambda: byte_level_keys() | {"merges": ["Z q"]}, "holds 'Z q', which makes no token"),
        (lambda: byte_level_keys() | {"merges": ["<| endoftext|>"]}, "does not fit the tokens"),
    ],
)
def test_refused_by_the_build(metadata, keys, cause):
    build = find_vocabulary(metadata(keys()))
    with pytest.raises(SashError, match=cause):
        build()


@pytest.mark.parametrize("keys", KINDS)
def test_damaged_metadata_raises_only_sash_errors(metadata, keys):
    rng, refused = random.Random(2), 0
    odd_items = {
        str: ["", " ", "▁", "\n", "a", "a ", "a b c", "<s>", "<0xZZ>", "[PAD1]", "$A", "\x7f\x7f"],
        int: [-1, *range(8)],
        float: [math.nan, math.inf, -math.inf, 0.0],
    }
    odd_values = [None, 0, 300, -1, 0.5, True, "", "gpt2", "llama", ["a"], [1], [0.5], [True]]
    for _ in range(100):
        stored = with_tokens(keys(), {"<|end|>": CONTROL, "  ": USER_DEFINED})
        for name in rng.choices([*stored, "add_bos_token", "unknown_token_id"], k=2):
            if isinstance(items := stored.get(name), list) and len(items) > 1:
                at = rng.choice([0, 1, 2, -1, -2, rng.randrange(len(items))])
                items[at] = rng.choice(odd_items[type(items[0])])
            else:
                stored[name] = rng.choice(odd_values)
        parsed = metadata(stored, rng.choice(["llama", "phi3"]))
        try:
            generation_config(parsed)
            if build := find_vocabulary(parsed):
                tokenizer = Tokenizer(*build(), {})
                for text in [*TEXTS[:5], "<|end|>     \n<s> ▁"]:
                    decoded(tokenizer, tokenizer.encode(text))
        except SashError:
            refused += 1
    assert 10 < refused < 90


def test_a_token_of_invalid_utf8_reads_as_the_replacement_character(load, tmp_path):
    load(with_tokens(scored_keys(), {"<damaged>": USER_DEFINED}))
    data = (tmp_path / "vocabulary.gguf").read_bytes().replace(b"damaged", b"dam\xffged")
    backend, _ = find_vocabulary(parse_header(data, len(data)).metadata)()
    assert backend.id_to_token(450) == "<dam\ufffdged>"


class TestCache:
    @pytest.fixture(autouse=True)
    def derivations(self, monkeypatch):
        calls, derive = [], merges._live_merges
        monkeypatch.setattr(merges, "_FEWEST_CACHED", 0)
        monkeypatch.setattr(merges, "_live_merges", lambda *args: calls.append(1) or derive(*args))
        return calls

    def test_merges_are_derived_once_for_each_vocabulary(self, load, derivations, cache_folder):
        keys, listed = scored_keys(), gemma4_keys()
        listed["merges"] *= 2  # more merges than tokens
        variants = [
            keys,
            keys | {"scores": keys["scores"][::-1]},
            keys | {"tokens": keys["tokens"][:259] + keys["tokens"][:258:-1]},
            keys | {"token_type": keys["token_type"][:259] + [UNUSED] + [NORMAL] * 190},
            listed,
            listed | {"merges": listed["merges"][::-1]},
        ]
        cold, warm = ([load(stored).backend.to_str() for stored in variants] for _ in range(2))
        assert cold == warm
        assert len(set(cold)) == len(derivations) == len([*cache_folder.iterdir()]) == len(variants)

    @pytest.mark.parametrize("end", [0, 33, -8, -1])
    def test_a_damaged_entry_is_replaced(self, load, cache_folder, end):
        expected = load(scored_keys()).backend.to_str()
        (entry,) = cache_folder.iterdir()
        entry.write_bytes((whole := entry.read_bytes())[:end] + b"\1" * (end == -1))
        assert load(scored_keys()).backend.to_str() == expected
        assert entry.read_bytes() == whole

    def test_a_folder_that_cannot_be_written(self, load, derivations, tmp_path):
        (tmp_path / "cache").write_text("a file, which stops even root")
        assert load(scored_keys()).backend.to_str() == load(scored_keys()).backend.to_str()
        assert len(derivations) == 2

    def test_racing_builds_leave_one_entry(self, metadata, cache_folder):
        build = find_vocabulary(metadata(scored_keys()))
        with ThreadPoolExecutor(4) as pool:
            assert len(set(pool.map(lambda _: build()[0].to_str(), range(8)))) == 1
        assert len([*cache_folder.iterdir()]) == 1
