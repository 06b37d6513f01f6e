"""A GGUF file's list of tokens: their types, their roles, and which of them end a reply."""

import re
from dataclasses import dataclass

from sash.checkpoint.gguf.converters import SPECIAL_TOKENS, TEXT_TOKENS
from sash.checkpoint.gguf.metadata import Metadata, PackedList
from sash.errors import SashError, shown, whole_number

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5

# transformers' name for each role, and the format's, whose misspelling is part of it.
_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "sep_token": "seperator",
    "pad_token": "padding",
    "mask_token": "mask",
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_END_ROLES = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"]

# llama.cpp writes one eos_token_id where the model had a list, so the rest go by spelling.
_ENDS = {
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),  # Llama and Muse
    *("<|endoftext|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
}
# These may also be text: to Gemma and Qwen, `</s>` is a tag of HTML.
_ENDS_IF_CONTROL = {
    *("</s>", "<PAD>"),
    *("<fim_pad>", "<reponame>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),  # after code
}

_PADDING = re.compile(r"\[PAD\d+\]")
_TAG = re.compile(r"<.+>|\[.+\]")
# No training merges letters with the brackets around them, so such a token was added, whatever
# its type. Only Gemma 4 has HTML's tags among its ordinary tokens.
_MARKER = re.compile(r"<\|[^<>\s]*[A-Za-z][^<>\s]*>|<\w+\|>|\[/?[A-Z_]{3,}\]|\[multimodal\]")
_HTML_TAG = re.compile(r"</?[a-z]\w*>")


@dataclass(frozen=True)
class Tokens:
    """Checked as far as can be without unpacking the spellings."""

    spellings: PackedList
    types: list[int]
    named: dict[str, int]  # by role
    ends: list[int]
    model: str  # the kind of tokenizer

    def unpack(self) -> tuple[list[str], dict[str, int]]:
        """The spellings by id, and the ids by spelling."""
        texts: list[str] = self.spellings.unpack()
        if "" in texts:
            texts = [text or f"[PAD{token}]" for token, text in enumerate(texts)]
        # Converters make up tokens for the model's spare rows, which should have no text.
        least = max([0, *self.named.values()]) + 1
        while len(texts) > least and _PADDING.fullmatch(texts[-1]):
            texts.pop()
        ids = dict(zip(texts, range(len(texts)), strict=True))
        if len(ids) < len(texts):
            token, text = next(pair for pair in enumerate(texts) if ids[pair[1]] != pair[0])
            raise SashError(f"the tokens {token} and {ids[text]} are both {shown(text)}")
        return texts, ids

    def added(self, texts: list[str]) -> dict[str, bool]:
        """The tokens that are found in a text before it is split, and whether each is special."""
        types = self.types[: len(texts)]
        marked = [t for t, kind in enumerate(types) if kind != NORMAL or texts[t][-1] in ">]"]
        with_role, added = {*self.named.values(), *self.ends}, {}
        for token in sorted({*marked, *(token for token in with_role if token < len(texts))}):
            text, kind = texts[token], types[token]
            # Some files mistype an end token, and some give a role to a token as plain as ",".
            mistyped = (token in with_role or kind == UNUSED) and bool(_TAG.fullmatch(text))
            if mistyped or text in SPECIAL_TOKENS:
                added[text] = True
            elif kind in (CONTROL, UNKNOWN):
                added[text] = not TEXT_TOKENS.fullmatch(text)
            elif kind == USER_DEFINED or (kind == NORMAL and self._is_marker(text)):
                added[text] = False
        return added

    def _is_marker(self, text: str) -> bool:
        return bool(
            _MARKER.fullmatch(text) or (self.model != "gemma4" and _HTML_TAG.fullmatch(text))
        )


def read_tokens(metadata: Metadata) -> Tokens | None:
    """None if the file has no vocabulary."""
    model = metadata.get(f"{PREFIX}model", str, "none")
    if model in ("none", "no_vocab"):
        return None
    spellings = metadata.packed(f"{PREFIX}tokens", str)
    if spellings is None or not (count := spellings.count):
        raise SashError(f"{PREFIX}tokens is missing or empty")
    stored_types = for_each_token(metadata, "token_type", int, count)
    types = stored_types.unpack() if stored_types else [NORMAL] * count

    ids: dict[str, int] = {}
    for role in [*_ROLES.values(), *_END_ROLES]:
        key = f"{PREFIX}{role}_token_id"
        token = metadata.get(key, int, _SENTENCEPIECE_IDS.get(role) if model == "llama" else None)
        if token is not None:
            ids[role] = whole_number(key, token, 0, count - 1)

    found = spellings.find(_ENDS | _ENDS_IF_CONTROL)
    ends = [ids[role] for role in _END_ROLES if role in ids]
    ends += metadata.items(f"{PREFIX}eos_token_ids", int) or []  # only Ollama keeps the list
    ends += sorted(t for text, t in found.items() if text in _ENDS or types[t] == CONTROL)
    if model == "llama" and found.get("</s>") == _SENTENCEPIECE_IDS["eos"]:  # Phi-3 retypes it
        ends.append(found["</s>"])
    if "<|return|>" in found and "<|call|>" in found:  # Harmony: a reply has several messages
        ends = [token for token in ends if token != found.get("<|end|>")]
    named = {role: ids[stored] for role, stored in _ROLES.items() if stored in ids}
    return Tokens(spellings, types, named, list(dict.fromkeys(ends)), model)


def for_each_token(metadata: Metadata, name: str, kind: type, count: int) -> PackedList | None:
    items = metadata.packed(PREFIX + name, kind)
    if items and items.count != count:
        raise SashError(f"{PREFIX}{name} has {items.count:,} items for {count:,} tokens")
    return items
