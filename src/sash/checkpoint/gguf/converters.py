"""What the common converters leave out of a GGUF file, or spell differently.

`corrected` rewrites a header as if one complete converter had written it, with llama.cpp's names.
The rest of the package reads only that form.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sash.checkpoint.gguf.header import Header
from sash.checkpoint.gguf.metadata import STRING, Metadata, PackedList
from sash.errors import SashError

_ARCHITECTURE, _TEMPLATE = "general.architecture", "tokenizer.chat_template"
_EPSILON, _WINDOW = "attention.layer_norm_rms_epsilon", "attention.sliding_window"
_MODEL, _PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"
_ANY = object()

# Gemma's special tokens that converters type as text, and its text that they type as special.
SPECIAL_TOKENS = {
    *("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", '<|"|>'),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>"),
}
TEXT_TOKENS = re.compile(r"<unused\d+>")


class _File:
    """A header under correction. A key without one of the format's prefixes is the model's own."""

    def __init__(self, header: Header) -> None:
        self.values = header.metadata.copy()
        self.tensors = dict(header.tensors)

    def full(self, key: str) -> str:
        is_shared = key.startswith(("general.", "tokenizer."))
        return key if is_shared else f"{self.values.get(_ARCHITECTURE)}.{key}"

    def __getitem__(self, key: str) -> object:
        return self.values.get(self.full(key))

    def pop(self, key: str) -> object:
        return self.values.pop(self.full(key), None)

    def size(self, tensor: str, axis: int) -> int:
        if tensor not in self.tensors or axis >= len(self.tensors[tensor].shape):
            raise SashError(f"the tensor {tensor} is missing")
        return self.tensors[tensor].shape[axis]


@dataclass(frozen=True)
class _Correction:
    """The steps apply in this order. A value may be a function of the file."""

    architectures: str
    when: Callable[[_File], object] = lambda _: True
    architecture: str = ""  # llama.cpp's name for it
    renamed: Mapping[str, str] = field(default_factory=dict)
    dropped: Mapping[str, object] = field(default_factory=dict)  # if they have this value
    defaults: Mapping[str, object] = field(default_factory=dict)
    tensors: Mapping[str, str] = field(default_factory=dict)  # patterns in their names
    single_rows: tuple[str, ...] = ()  # matrices that may have been stored as vectors

    def apply(self, file: _File) -> None:
        if self.architecture:
            old, new = file.full(""), f"{self.architecture}."
            file.values = {
                new + key.removeprefix(old) if key.startswith(old) else key: value
                for key, value in file.values.items()
            } | {_ARCHITECTURE: self.architecture}
        for old, new in self.renamed.items():
            if (value := file.pop(old)) is not None:
                file.values.setdefault(file.full(new), value)
        for key, value in self.dropped.items():
            if value is _ANY or file[key] == value:
                file.pop(key)
        for key, value in self.defaults.items():
            if file[key] is None:
                file.values[file.full(key)] = value(file) if callable(value) else value
        for old, new in self.tensors.items():
            file.tensors = {re.sub(old, new, name): x for name, x in file.tensors.items()}
        for name in self.single_rows:
            if (tensor := file.tensors.get(name)) and len(tensor.shape) == 1:
                file.tensors[name] = tensor._replace(shape=(1, *tensor.shape))


def _shaped(hidden: int, mlp: int, heads: int, key_heads: int, base: float) -> Callable[..., bool]:
    """Fine-tunes have any name, but keep their base model's shape and RoPE."""
    keys = ("embedding_length", "feed_forward_length", "attention.head_count")

    def matches(file: _File) -> bool:
        found = [*map(file.__getitem__, keys), file["attention.head_count_kv"] or heads]
        scales = file["rope.scaling.factor"] not in (None, 0, 1) or file["expert_count"]
        has_base = (file["rope.freq_base"] or 1e4) == base
        return found == [hidden, mlp, heads, key_heads] and has_base and not scales

    return matches


def _is_mistral_v1(file: _File) -> bool:
    """Later versions have a RoPE base of 1e6 and no window. Merges of it have more layers, and so
    does SOLAR, which has 4,096 positions and no window."""
    is_own = file["block_count"] == 32 or file["context_length"] == 32768
    return is_own and _shaped(4096, 14336, 32, 8, 1e4)(file)


def _is_phi3_4k(file: _File) -> bool:
    sizes = (_shaped(3072, 8192, 32, 32, 1e4), _shaped(5120, 17920, 40, 10, 1e4))
    return file["context_length"] == 4096 and any(matches(file) for matches in sizes)


def _is_ollamas_gemma3(file: _File) -> bool:
    marks = ("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base")
    marks_in_tokenizer = ("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token")
    return (
        file[_EPSILON] is None
        or any(file[key] is not None for key in (*marks, *marks_in_tokenizer))
        or any(name.startswith(("v.", "mm.")) for name in file.tensors)
    )


def _template(name: str) -> str:
    return (Path(__file__).parent / "templates" / f"{name}.jinja").read_text()


def _gemma4_template(file: _File) -> str:
    """Only E2B and E4B have embeddings for each layer."""
    is_large = not file["embedding_length_per_layer_input"]
    return f"{{% set skips_thought = {is_large} %}}{_template('gemma4')}"


def _has_tokens(file: _File, *spellings: str) -> bool:
    tokens = file["tokenizer.ggml.tokens"]
    if not (isinstance(tokens, PackedList) and tokens.code == STRING):
        return False
    return len(tokens.find(spellings)) == len(spellings)


_YARN_NAMES = {
    f"rope.scaling.beta_{end}": f"rope.scaling.yarn_beta_{end}" for end in ("fast", "slow")
}
_CORRECTIONS = (
    # Ollama's own files.
    _Correction(
        "gemma3",
        lambda file: "dense.0.weight" in file.tensors,
        architecture="gemma-embedding",
        dropped={"attention.causal": _ANY, f"{_WINDOW}_pattern": _ANY},
        tensors={r"^dense\.0": "dense_2", r"^dense\.1": "dense_3", r"^norm": "output_norm"},
    ),
    _Correction(
        "gemma3",
        lambda file: (
            _is_ollamas_gemma3(file)
            and (file["block_count"] in (34, 48, 62) or file["context_length"] == 131_072)
        ),
        defaults={"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},  # 4B and larger
    ),
    _Correction(
        "gemma3",
        lambda file: _is_ollamas_gemma3(file) and file["rope.scaling.type"] != "yarn",
        renamed={
            "rope.global.freq_base": "rope.freq_base",
            "rope.local.freq_base": "rope.freq_base_swa",
        },
        dropped={"final_logit_softcapping": 30.0},  # Gemma 2's, which Ollama no longer applies
        defaults={_EPSILON: 1e-6, _TEMPLATE: lambda _: _template("gemma3")},
    ),
    _Correction(
        "gemma4",
        lambda file: file[_MODEL] == "llama" and file["tokenizer.ggml.merges"],
        dropped={_MODEL: "llama"},  # its scores are the tokens' ids, and only its merges are real
        defaults={_MODEL: "gemma4", _TEMPLATE: _gemma4_template},
    ),
    _Correction(
        "gemma4",
        tensors={
            r"ffn_gate_inp\.per_expert_scale": "ffn_down_exps.scale",
            r"^model\.vision_tower": "v",
        },
    ),
    _Correction(
        "gptoss",
        architecture="gpt-oss",
        dropped={_PRE: _ANY},
        defaults={
            _PRE: "gpt-4o",
            "rope.scaling.type": "yarn",
            "expert_feed_forward_length": lambda file: file.size("blk.0.ffn_gate_exps.weight", 1),
        },
        tensors={
            r"\.attn_out\.": ".attn_output.",
            r"\.attn_sinks$": ".attn_sinks.weight",
            r"\.ffn_norm\.": ".post_attention_norm.",
        },
    ),
    _Correction(
        "gpt-oss",
        lambda file: file[_TEMPLATE] is None and _has_tokens(file, "<|channel|>"),
        defaults={_TEMPLATE: lambda _: _template("gpt-oss")},
    ),
    _Correction("olmo3", architecture="olmo2"),
    _Correction(
        "laguna",
        renamed=_YARN_NAMES
        | {f"rope.swa.{key}": f"rope.{key}_swa" for key in ("dimension_count", "freq_base")},
        dropped={
            "attention.sink_enabled": False,
            "decoder_sparse_step": 1,
            "rope.swa.scaling.factor": 1,
        }
        # Other keys, or the tensors, say the same.
        | dict.fromkeys(
            """attention.gating_type attention.layer_types attention.qk_norm dense_layers
            rope.partial_rotary_factor rope.swa.partial_rotary_factor
            rope.swa.scaling.type""".split(),
            _ANY,
        ),
        tensors={r"\.attn_g\.": ".attn_gate."},
    ),
    _Correction(
        "mistral3",
        renamed=_YARN_NAMES
        | {
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        },
        dropped={
            "rope.scaling.mscale": 1,
            "image_token_index": _ANY,
            "spatial_merge_size": _ANY,
            _PRE: "default",
        },
        defaults={_PRE: "tekken"},
    ),
    _Correction(
        "llama",
        lambda file: file["attention.head_dim"],
        # It counts the hidden size over the heads, which is wrong for Mistral Nemo.
        dropped={"attention.head_dim": _ANY, "rope.dimension_count": _ANY},
    ),
    _Correction(
        "llama",
        lambda file: (
            file[_MODEL] == "gpt2"
            and file[_PRE] in (None, "default")
            and _has_tokens(file, "<|start_header_id|>", "<|eot_id|>")
        ),
        dropped={_PRE: _ANY},
        defaults={_PRE: "llama-bpe"},
    ),
    _Correction(
        "gemma2 gemma3 gemma-embedding", defaults={"tokenizer.ggml.add_space_prefix": False}
    ),
    _Correction("olmo2", defaults={"tokenizer.ggml.add_bos_token": False}),
    # Ollama, and llama.cpp's first files of OLMo 3.
    _Correction(
        "laguna olmo2",
        lambda file: file["rope.scaling.type"] == "yarn",
        renamed={"rope.scaling.attn_factor": "rope.scaling.yarn_attn_factor"},
    ),
    _Correction("bert modern-bert", single_rows=("token_types.weight", "cls.output.weight")),
    # Windows that no converter writes, or that older ones did not.
    _Correction("llama mistral3", _is_mistral_v1, defaults={_WINDOW: 4096}),
    _Correction(
        "llama mistral3",
        lambda file: (
            file[_WINDOW] is None and _shaped(4096, 12288, 32, 8, 1e8)(file)
        ),  # Ministral 8B
        defaults={_WINDOW: 32768, f"{_WINDOW}_pattern": PackedList("?", 36, b"\0\1\1\1" * 9)},
    ),
    _Correction("llama phi3", _is_phi3_4k, defaults={_WINDOW: 2047}),
    _Correction("gemma2 starcoder2", defaults={_WINDOW: 4096}),
    _Correction("exaone4", lambda file: file["block_count"] == 64, defaults={_WINDOW: 4096}),
    # The first files have the keys on one side, with the query's own.
    _Correction("gemma-embedding", dropped={_WINDOW: 257}, defaults={_WINDOW: 512}),
    # Constants that llama.cpp keeps in its own source.
    _Correction(
        "gemma2", defaults={"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    ),
    _Correction(
        "gemma3 gemma4 gemma4-assistant gemma-embedding gemma-embedding2",
        defaults={"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4},
    ),
    _Correction("modern-bert", defaults={"rope.freq_base_swa": 1e4}),
    _Correction("gpt-oss", defaults={"rope.scaling.yarn_truncate": False}),
)


def corrected(header: Header) -> Header:
    """A tensor keeps its place in the order."""
    file = _File(header)
    for correction in _CORRECTIONS:
        if file[_ARCHITECTURE] in correction.architectures.split() and correction.when(file):
            correction.apply(file)
    if len(file.tensors) < len(header.tensors):
        raise SashError("a tensor is there twice, under two converters' names")
    return Header(Metadata(file.values), file.tensors)
