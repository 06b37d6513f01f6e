"""How a text is prepared for BPE and restored. A GGUF file only names these rules."""

from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from sash.checkpoint.gguf.metadata import Metadata
from sash.checkpoint.gguf.tokens import PREFIX
from sash.errors import SashError, shown
from sash.text import split_patterns as patterns
from sash.text.word_marks import use_word_marks


@dataclass(frozen=True)
class Rules:
    splits: tuple[str, ...] = ()  # of a byte-level vocabulary; SentencePiece has none
    nfc: bool = False
    ignore_merges: bool = False  # a word that is a token is taken whole
    add_bos: bool = False
    leading_space: str = "never"  # a prepend_scheme of Metaspace, or "legacy"

    def apply(self, backend: Any) -> None:
        normalizing: list[Any] = [normalizers.NFC()] if self.nfc else []
        if self.splits:
            splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.splits]
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
            backend.decoder = decoders.ByteLevel()
        else:
            scheme = self.leading_space
            if scheme == "legacy":  # unlike "always", also before a space
                normalizing, scheme = [*normalizing, normalizers.Prepend("▁")], "never"
            use_word_marks(backend, scheme, strips_leading_space=self.leading_space != "never")
        backend.normalizer = normalizers.Sequence(normalizing) if normalizing else None


# By tokenizer.ggml.pre. Older files do not record NFC, so it is set where the original has it.
_BYTE_LEVEL = {
    name: rules
    for names, rules in {
        "gpt-2 phi-2 exaone4 roberta-bpe": Rules((patterns.GPT2,)),
        "olmo mpt modern-bert": Rules((patterns.GPT2,), nfc=True),
        "starcoder smollm refact exaone": Rules((patterns.DIGIT, patterns.GPT2)),
        "command-r": Rules((patterns.DIGIT, patterns.GPT2), nfc=True),
        "cohere2moe tiny_aya": Rules((patterns.THOUSANDS, patterns.O200K)),
        "llama-bpe llama3 llama-v3 falcon3": Rules(
            (patterns.CL100K,), ignore_merges=True, add_bos=True
        ),
        "dbrx smaug-bpe": Rules((patterns.CL100K,)),  # also OLMo 2 and 3, and Phi-4
        "qwen2 deepseek-r1-qwen": Rules((patterns.QWEN2,), nfc=True),
        "stablelm2 megrez": Rules((patterns.QWEN2,)),
        "laguna": Rules((patterns.LINE_BREAKS, patterns.QWEN2)),
        "gpt-4o llama4": Rules((patterns.O200K,)),  # also gpt-oss, Phi-4 mini and Muse
        "tekken pixtral": Rules((patterns.TEKKEN,), ignore_merges=True, add_bos=True),
        "tekken-num3": Rules((patterns.TEKKEN_THOUSANDS,), ignore_merges=True, add_bos=True),
    }.items()
    for name in names.split()
}


def read_rules(metadata: Metadata, model: str) -> Rules:
    """Keys that append a token (`add_eos_token`) are not read: a prompt is to be continued."""
    for name in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
        if metadata.get(PREFIX + name, bool, False):
            raise SashError(f"{PREFIX}{name}=true is not supported")
    if (charsmap := metadata.packed(f"{PREFIX}precompiled_charsmap", int)) and charsmap.count:
        raise SashError(f"{PREFIX}precompiled_charsmap is not supported")

    key = f"{PREFIX}metaspace.prepend_scheme"
    scheme = metadata.get(key, str, None)
    if scheme not in (None, "never", *(() if model == "gpt2" else ("first", "always"))):
        raise SashError(f"{key}={shown(scheme)} is not supported in a {model} vocabulary")
    if model == "gpt2":
        rules = _byte_level(metadata.get(f"{PREFIX}pre", str, "default"))
    else:
        spaced = metadata.get(f"{PREFIX}add_space_prefix", bool, model == "llama")
        rules = Rules(add_bos=True, leading_space=(scheme or "legacy") if spaced else "never")
    return replace(
        rules,
        nfc=metadata.get(f"{PREFIX}normalizer.nfc", bool, rules.nfc),
        # Gemma 4 needs its start token, although its first files say otherwise.
        add_bos=metadata.get(f"{PREFIX}add_bos_token", bool, rules.add_bos) or model == "gemma4",
    )


def _byte_level(name: str) -> Rules:
    if name == "default":
        raise SashError(
            f"{PREFIX}pre does not name the pre-tokenizer, so text cannot be split as in "
            "training; convert the model again with a recent llama.cpp"
        )
    if name not in _BYTE_LEVEL:
        raise SashError(
            f"the pre-tokenizer {shown(name)} ({PREFIX}pre) is not supported; "
            f"Sash knows {', '.join(sorted(_BYTE_LEVEL))}"
        )
    return _BYTE_LEVEL[name]
