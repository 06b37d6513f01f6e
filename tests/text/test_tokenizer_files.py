"""Sash reads a tokenizer's files as transformers does, on small ones in each family's style."""

import base64
import io
import json
import os
import random
import subprocess
import sys
from importlib import import_module

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

import sash
import support
from chatting import user
from sash.checkpoint.open import open_checkpoint
from sash.text.chat import ChatFormat
from sash.text.detokenizer import Detokenizer
from sash.text.load import find_tokenizer
from sash.text.prompt.messages import read_messages

PIECES = ["the", "The", "in", "theThe", " ", "  ", "\n", "12", "é", "e\u0301", "😀", "'s", ".", "/"]
MERGES = [("t", "h"), ("th", "e"), ("i", "n"), (" ", "the"), (" ", " "), ("e", "T"), ("1", "2")]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ unk_token }}{{ pad_token }}{{ mask_token }}{{ boi_token }}{{ additional_special_tokens }}"
)
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
END = "<|endoftext|>"


def bpe(letters, space, special, plain="", start=None, normalized=False, **options):
    merges = [(a.replace(" ", space), b.replace(" ", space)) for a, b in MERGES]
    pieces = [*special.split(), *letters, *map("".join, merges)]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, **options))
    backend.add_special_tokens([AddedToken(t, normalized=normalized) for t in special.split()])
    backend.add_tokens([AddedToken(text, normalized=False) for text in plain.split()])
    if start:
        pair = (start, backend.token_to_id(start))
        backend.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=[pair])
    return backend


def byte_level(special, *splits, normalizer=None, reserved=0, **options):
    letters = [*sorted(pre.ByteLevel.alphabet()), *(f"r{n}" for n in range(reserved))]
    backend = bpe(letters, "Ġ", special, **options)
    has_pattern = any(isinstance(split, pre.Split) for split in splits)
    last = pre.ByteLevel(add_prefix_space=False, use_regex=not has_pattern)
    backend.pre_tokenizer = pre.Sequence([*splits, last]) if splits else last
    backend.normalizer, backend.decoder = normalizer, decoders.ByteLevel()
    return backend


def word_marks(special="<unk> <s> </s>", start="<s>", prepend=True, **options):
    letters = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁theinT12"]
    backend = bpe(letters, "▁", special, start=start, byte_fallback=True, **options)
    marks = normalizers.Replace(" ", "▁")
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prepend + [marks])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * prepend)
    return backend


def as_dict(text, **fields):
    return {"content": text, "lstrip": False, "normalized": False, "rstrip": False, **fields}


def save(folder, model_type, backend, files=None, decoder=True, **config):
    """`decoder` lists the added tokens in the config too, as most checkpoints do."""
    if backend:
        backend.save(str(folder / "tokenizer.json"))
    if backend and decoder:
        added = json.loads(backend.to_str())["added_tokens"]
        listed = {str(token.pop("id")): token for token in added}
        config["added_tokens_decoder"] = listed | config.get("added_tokens_decoder", {})
    files = {
        "config.json": {"model_type": model_type},
        "tokenizer_config.json": {"chat_template": TEMPLATE, **config},
        **(files or {}),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def load(model):
    return find_tokenizer(open_checkpoint(model)).load()


def assert_same(tokenizer, stock):
    assert tokenizer.named_tokens == stock.special_tokens_map
    assert tokenizer.backend.get_added_tokens_decoder() == stock.added_tokens_decoder
    assert tokenizer.end_token == stock.eos_token_id
    rng, added = random.Random(0), [token.content for token in stock.added_tokens_decoder.values()]
    for _ in range(200):
        text = "".join(rng.choices(PIECES + added[:8], k=rng.randint(1, 8)))
        expected = stock.encode(text)
        twice = expected[:2] == [stock.bos_token_id] * 2 and stock.encode("")
        assert tokenizer.encode(text) == expected[bool(twice) :], text
        assert tokenizer.backend.decode(expected, False) == stock.decode(expected), text
    detokenizer, tokens = Detokenizer(tokenizer), stock.encode("the é  in😀")
    assert tokenizer.visible_text("".join(map(detokenizer.add, tokens))) == "the é  in😀"
    if stock.chat_template:
        messages = [user("the 12"), {"role": "assistant", "content": " in"}, user("é\n")]
        expected = stock.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ChatFormat(tokenizer).prompt(read_messages(messages))[0].tokens == expected


SPLIT, DIGITS = pre.Split(Regex(QWEN_PATTERN), "isolated"), pre.Digits(individual_digits=True)
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
COHERE = "<PAD> <UNK> <CLS> <SEP> <MASK_TOKEN> <BOS_TOKEN> <|END_OF_TURN_TOKEN|>"


def gemma():
    return word_marks("<pad> <eos> <bos> <unk> <boi>", "<bos>", False, plain="<mask> <table>")


def qwen():
    return byte_level(f"{END} <|im_end|>", SPLIT, normalizer=normalizers.NFC(), plain="<a> <b>")


# The model_type, the vocabulary, and the arguments of `save`.
FAMILIES = {
    "gemma3": ("gemma3_text", gemma(), {"extra_special_tokens": {"boi_token": "<boi>"}}),
    "gemma4": (
        "gemma4",
        gemma(),
        {
            "tokenizer_class": "GemmaTokenizer",
            "decoder": False,
            "boi_token": "<boi>",
            "extra_special_tokens": ["<video>"],
            "model_specific_special_tokens": {"boi_token": "<boi>"},
        },
    ),
    "llama2": ("llama", word_marks(), LLAMA | {"legacy": False}),
    "llama2 legacy": ("llama", word_marks(), LLAMA | {"legacy": True}),
    "llama2 no space": ("llama", word_marks(), LLAMA | {"add_prefix_space": False}),
    "llama2 normalized": (
        "llama",
        word_marks(normalized=True),
        {
            "tokenizer_class": "LlamaTokenizerFast",
            "decoder": False,
            "bos_token": as_dict("<s>", __type="AddedToken"),
            "pad_token": None,
        },
    ),
    "llama3": ("llama", byte_level("<s> </s>", SPLIT, start="<s>"), GENERIC),
    "llama distill": ("llama", byte_level("<s> </s>", SPLIT), LLAMA | {"add_bos_token": True}),
    "mistral": ("mistral", word_marks(), LLAMA | {"legacy": False, "add_bos_token": False}),
    "mistral regex": (
        "mistral",
        byte_level("<s> </s>", SPLIT, start="<s>", reserved=100_000),
        GENERIC | {"fix_mistral_regex": True},
    ),
    "phi3": (
        "phi3",
        word_marks(start=None, plain="<end>"),
        LLAMA
        | {
            "pad_token": "<end>",
            "added_tokens_decoder": {
                "2": as_dict("</s>", rstrip=True, special=False),
                "1000": as_dict("<late>", special=True),
                "999": as_dict("<early>", special=False),
            },
        },
    ),
    "qwen2": (
        "qwen2",
        qwen(),
        {"tokenizer_class": "LlamaTokenizerFast", "additional_special_tokens": ["<a>"]},
    ),
    "qwen3": (
        "qwen3",
        qwen(),
        {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "unk_token": None,
            "files": {"special_tokens_map.json": {"eos_token": END}},
        },
    ),
    "cohere2": (
        "cohere2",
        byte_level(COHERE, DIGITS, normalizer=normalizers.NFC(), start="<BOS_TOKEN>", plain="<a>"),
        {"tokenizer_class": "CohereTokenizerFast", "additional_special_tokens": ["<a>"]},
    ),
    "olmo3": ("olmo3", qwen(), {"tokenizer_class": "GPT2Tokenizer", "eos_token": END}),
    "neox": (
        "llama",
        byte_level(f"{END} <|padding|>", normalizer=normalizers.NFC()),
        {"tokenizer_class": "GPTNeoXTokenizer"},
    ),
    "gpt_neo": ("gpt_neo", byte_level(END), {"decoder": False}),
    "older files": (
        "gpt_neo",
        byte_level(END),
        {
            "decoder": False,
            "eos_token": END,
            "files": {
                "special_tokens_map.json": {
                    "eos_token": as_dict("<stop>"),
                    "pad_token": "<pad>",
                    "additional_special_tokens": ["<extra>"],
                },
                "added_tokens.json": {"<word>": 265, "<pad>": 264},
            },
        },
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_s_files_mean_what_they_do_to_transformers(tmp_path, family):
    model_type, backend, config = FAMILIES[family]
    save(tmp_path, model_type, backend, **config)
    assert_same(load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path))


def with_published_splits(folder):
    """transformers' tokenizer, but with the pre-tokenizer that its class has replaced."""
    stock = transformers.AutoTokenizer.from_pretrained(folder)
    published = Tokenizer.from_file(str(folder / "tokenizer.json"))
    stock.backend_tokenizer.pre_tokenizer = published.pre_tokenizer
    return stock


@pytest.mark.parametrize(("model_type", "split"), [("starcoder2", DIGITS), ("exaone4", SPLIT)])
def test_a_borrowed_class_keeps_the_published_pre_tokenizer(tmp_path, model_type, split):
    save(tmp_path, model_type, byte_level(END, split), tokenizer_class="GPT2Tokenizer")
    assert_same(tokenizer := load(tmp_path), with_published_splits(tmp_path))
    assert len(tokenizer.encode("12")) == 2


@pytest.mark.hub
@pytest.mark.parametrize("model", [support.GPT_NEO, support.SMOL])
def test_published_tokenizers(model):
    tokenizer, folder = load(model), open_checkpoint(model).source.folder
    assert_same(tokenizer, with_published_splits(folder))
    text = "The year 1859 isn't far off.\n\n\tdef f(x): return x  # é😀"
    assert tokenizer.encode(text) == transformers.AutoTokenizer.from_pretrained(folder).encode(text)


@pytest.mark.parametrize("config", [{}, LLAMA | {"add_bos_token": True, "pad_token": "<pad>"}])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_sentencepiece_is_converted(tmp_path, model_type, config):
    sentencepiece, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the thin thing in The inn"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=275,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    added = {"2": as_dict("</s>", normalized=True, special=True)}
    save(tmp_path, model_type, None, added_tokens_decoder=added, **config)
    assert_same(load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path))


def test_vocab_and_merges_are_converted(tmp_path):
    byte_level(END).model.save(str(tmp_path))
    save(tmp_path, "gpt_neo", None, {"added_tokens.json": {"<word>": 264}}, add_bos_token=True)
    assert_same(load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path))


def test_tekken_is_converted(tmp_path, monkeypatch):
    """With mistral-common installed, transformers would take it for another kind of tokenizer."""
    auto = import_module("transformers.models.auto.tokenization_auto")
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]
    tekken = {
        "config": {
            "pattern": QWEN_PATTERN,
            "default_vocab_size": len(pieces) + 3,
            "default_num_special_tokens": 3,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    save(tmp_path, "mistral", None, {"tekken.json": tekken}, **GENERIC)
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path, mistral_format=False)
    assert_same(load(tmp_path), stock)


@pytest.mark.parametrize("file", ["tokenizer.model", "tekken.json", "vocab.json"])
def test_an_older_vocabulary_names_its_extra(tmp_path, monkeypatch, file):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(sash.SashError, match=rf"only as {file}.*pip install '\.\[hf\]'"):
        find_tokenizer(open_checkpoint(save(tmp_path, "mistral", None, {file: ""})))


@pytest.mark.parametrize(
    "files",
    [
        [],
        ["chat_template.jinja"],
        ["additional_chat_templates/rag.jinja"],
        ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"],
    ],
)
def test_template_files_supersede_the_config(tmp_path, files):
    listed = [{"name": "default", "template": "a"}, {"name": "other", "template": "b"}]
    texts = {name: f"{name}\r\n" for name in files}
    save(tmp_path, "gpt_neo", byte_level(END), texts, chat_template=listed)
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
    assert load(tmp_path).templates == (stock if isinstance(stock, dict) else {"default": stock})


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer_config.json", "{", "as JSON"),
        ("tokenizer_config.json", {"tokenizer_class": 1}, "tokenizer_class"),
        ("tokenizer_config.json", {"eos_token": 1}, "eos_token"),
        ("tokenizer_config.json", {"eos_token": "\ud800"}, "eos_token"),
        ("tokenizer_config.json", {"eos_token": as_dict("a", lstrip="no")}, "eos_token"),
        ("tokenizer_config.json", {"extra_special_tokens": "a"}, "extra_special_tokens"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"a": {}}}, "added_tokens_decoder"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"1": {}}}, "added_tokens_decoder"),
        ("tokenizer_config.json", {"chat_template": [{"template": "a"}]}, "chat_template"),
        ("special_tokens_map.json", {"additional_special_tokens": [None]}, "additional_special"),
        ("added_tokens.json", {"a": "1"}, "ids"),
    ],
)
def test_a_malformed_file_is_named_before_the_vocabulary_is_parsed(
    tmp_path, file, content, message
):
    save(tmp_path, "gpt_neo", None, {"tokenizer.json": "", file: content})
    with pytest.raises(sash.SashError, match=f"{file}.*{message}"):
        find_tokenizer(open_checkpoint(tmp_path))


FORKS = """
import os, signal, sys
from sash.checkpoint.open import open_checkpoint
from sash.text.load import find_tokenizer

tokenizer = find_tokenizer(open_checkpoint(sys.argv[1])).load()
tokens = tokenizer.encode("the 12")
assert not {"torch", "transformers"} & sys.modules.keys()
if not os.fork():
    signal.alarm(10)
    os._exit(tokenizer.encode("the 12") != tokens)
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize("setting", [{}, {"TOKENIZERS_PARALLELISM": "true"}])
def test_a_fresh_process_imports_no_transformers_and_may_fork(tmp_path, setting):
    folder = save(tmp_path, "gemma3_text", gemma())
    # From 3.12 on, Python itself warns of any fork in a process that has threads.
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKS, folder]
    environment = {k: v for k, v in os.environ.items() if k != "TOKENIZERS_PARALLELISM"} | setting
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
