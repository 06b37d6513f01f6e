"""Builds a tokenizer of the tokenizers library from a GGUF file's metadata."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, processors

from sash.checkpoint.gguf.architectures import ARCHITECTURES
from sash.checkpoint.gguf.metadata import Metadata, PackedList
from sash.checkpoint.gguf.tokens import PREFIX, Tokens, for_each_token, read_tokens
from sash.errors import SashError, shown
from sash.text.gguf import encoders
from sash.text.gguf.merges import listed_merges, scored_merges
from sash.text.gguf.rules import Rules, read_rules

_OF_ENCODERS = {"bert": encoders.word_pieces, "t5": encoders.unigrams}
_MODELS = ("llama", "gemma4", "gpt2", *_OF_ENCODERS)
# Phi-3's other added tokens swallow the white space after them, which its files do not record.
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def find_vocabulary(metadata: Metadata) -> Callable[[], tuple[Any, dict[str, str]]] | None:
    """Checks all that is quick to check. None if the file has no vocabulary.

    The result is the slow step, which gives the backend and the named tokens by role.
    """
    if (tokens := read_tokens(metadata)) is None:
        return None
    if (model := metadata.require(f"{PREFIX}model", str)) not in _MODELS:
        raise SashError(
            f"the tokenizer {shown(model)} ({PREFIX}model) is not supported; "
            f"Sash knows {', '.join(_MODELS)}"
        )
    architecture = ARCHITECTURES.get(metadata.get("general.architecture", str, ""))
    if architecture and architecture.is_encoder:
        return partial(_for_encoder, metadata, tokens, model)
    if model in _OF_ENCODERS:
        raise SashError(
            f"the tokenizer {shown(model)} ({PREFIX}model) is not supported in a decoder"
        )
    return _merging(metadata, tokens, model).build


def _for_encoder(metadata: Metadata, tokens: Tokens, model: str) -> tuple[Any, dict[str, str]]:
    try:
        if model in _OF_ENCODERS:
            backend, named = _OF_ENCODERS[model](metadata, tokens), dict[str, str]()
        else:
            backend, named = _merging(metadata, tokens, model).build()
        if model == "gpt2" and "mask_token" in named:  # it takes the space before it
            backend.add_special_tokens(
                [AddedToken(named["mask_token"], lstrip=True, normalized=False)]
            )
        encoders.add_frame(backend)
        backend.encode("a \N{SNOWMAN}")  # some faults show only in use
    except Exception as error:  # the tokenizers library raises plain Exception
        raise SashError(f"cannot use the file's vocabulary: {error}") from error
    return backend, named


def _merging(metadata: Metadata, tokens: Tokens, model: str) -> "_Vocabulary":
    rules = read_rules(metadata, model)
    if rules.add_bos and "bos_token" not in tokens.named:
        raise SashError(f"texts need a start token, but {PREFIX}bos_token_id is missing")
    scores = for_each_token(metadata, "scores", float, tokens.spellings.count)
    scored = model == "llama"
    if (ranking := scores if scored else metadata.packed(f"{PREFIX}merges", str)) is None:
        raise SashError(f"the key {PREFIX}{'scores' if scored else 'merges'} is missing")
    strips = scored and metadata.get("general.architecture", str, "") == "phi3"
    return _Vocabulary(tokens, rules, ranking, scored, strips)


@dataclass(frozen=True)
class _Vocabulary:
    tokens: Tokens
    rules: Rules
    ranking: PackedList  # scores if `scored`, or else merges
    scored: bool
    strips: bool

    def build(self) -> tuple[Any, dict[str, str]]:
        tokens, rules = self.tokens, self.rules
        texts, ids = tokens.unpack()
        named = {role: texts[token] for role, token in tokens.named.items()}
        merges = (scored_merges if self.scored else listed_merges)(self.ranking, tokens, texts, ids)
        options: dict[str, Any] = {"ignore_merges": rules.ignore_merges}
        if not rules.splits:
            options |= {"byte_fallback": True, "fuse_unk": True}
            options |= {"unk_token": named["unk_token"]} if "unk_token" in named else {}
        try:
            backend: Any = Tokenizer(models.BPE(ids, merges, **options))
        except Exception as error:  # the tokenizers library raises plain Exception
            raise SashError(f"{PREFIX}merges does not fit the tokens: {error}") from error
        rules.apply(backend)
        backend.add_tokens([self._added(*token) for token in tokens.added(texts).items()])
        if rules.add_bos:
            start = {"id": "bos", "ids": [ids[named["bos_token"]]], "tokens": [named["bos_token"]]}
            backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[start])
        return backend, named

    def _added(self, text: str, special: bool) -> AddedToken:
        rstrip = self.strips and text not in _PHI3_UNSTRIPPED
        return AddedToken(text, special=special, normalized=False, rstrip=rstrip)
