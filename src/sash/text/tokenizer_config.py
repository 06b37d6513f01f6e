"""What the small files beside a vocabulary say of its tokens, read as transformers reads them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken

from sash.checkpoint.source import Source
from sash.errors import SashError, prefixed_errors, shown

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# The named tokens of transformers' tokenizer classes, for roles that the files do not mention.
_CLASS_TOKENS = {
    "Cohere": {
        "bos_token": "<BOS_TOKEN>",
        "eos_token": "<|END_OF_TURN_TOKEN|>",
        "unk_token": "<UNK>",
        "sep_token": "<SEP>",
        "pad_token": "<PAD>",
        "cls_token": "<CLS>",
        "mask_token": "<MASK_TOKEN>",
    },
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
}
_CLASS_TOKENS["GPTNeoX"] = _CLASS_TOKENS["GPT2"] | {"pad_token": "<|padding|>"}
# By model_type. transformers overrules `tokenizer_class` for these; "" is its generic class.
_FORCED_CLASS = {"qwen2": "Qwen2"} | dict.fromkeys(
    ["ministral", "mistral", "mixtral", "olmo3", "phi3"], ""
)
_DEFAULT_CLASS = {"cohere2": "Cohere", "qwen3": "Qwen2", "gpt_neo": "GPT2", "starcoder2": "GPT2"}
_DEFAULT_CLASS |= dict.fromkeys(["gemma2", "gemma3", "gemma3_text"], "Gemma")


@dataclass(frozen=True)
class TokenizerConfig:
    tokenizer_class: str  # as "Llama" for LlamaTokenizerFast
    named: dict[str, AddedToken | None]  # by role; None removes the class's default
    listed: list[AddedToken]  # special tokens that have no role
    added: list[AddedToken]  # whose flags overrule the vocabulary's
    appended: list[str]  # from added_tokens.json, which has no flags
    prepend_scheme: str  # where the class Llama puts SentencePiece's leading space
    fix_mistral_regex: bool

    def add_tokens(self, backend: Any) -> dict[str, str]:
        """Gives the backend the tokens that it lacks, and returns the named ones by role."""
        defaults = _CLASS_TOKENS.get(self.tokenizer_class, {})
        given = {role: _token(role, text) for role, text in defaults.items()} | self.named
        named = {role: token for role in [*_ROLES, *given] if (token := given.get(role))}
        special = [*named.values(), *self.listed]

        present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        wanted = present | {token.content: token for token in self.added}
        spellings = {token.content for token in special}
        for text in self.appended:
            wanted.setdefault(text, AddedToken(text, special=text in spellings))
        for token in special:
            wanted.setdefault(token.content, _as_special(token))
        # Only two classes also make a listed token special where the vocabulary says otherwise.
        for token in special if self.tokenizer_class in ("Cohere", "Qwen2") else named.values():
            wanted[token.content] = _as_special(wanted[token.content])
        backend.add_tokens([token for text, token in wanted.items() if token != present.get(text)])
        return {role: token.content for role, token in named.items()}


def read_tokenizer_config(source: Source, stored: Mapping[str, Any]) -> TokenizerConfig:
    """`stored` is the content of tokenizer_config.json."""
    model = source.read_json("config.json") or {}
    with prefixed_errors("in tokenizer_config.json, "):
        tokenizer_class = _tokenizer_class(stored, model)
        named, listed = _special_tokens(stored)
        added = _added_tokens(stored.get("added_tokens_decoder", {}))
    ids: dict[str, Any] = {}
    if "added_tokens_decoder" not in stored:  # which supersedes both of these files
        ids = source.read_json("added_tokens.json") or {}
        if not all(isinstance(token, int) for token in ids.values()):
            raise SashError("added_tokens.json must map tokens to their ids")
        token_map = source.read_json("special_tokens_map.json") or {}
        with prefixed_errors("in special_tokens_map.json, "):
            more_named, more_listed = _special_tokens(token_map)
        named, listed = named | more_named, listed + more_listed
    scheme = "always" if stored.get("legacy") else "first"
    return TokenizerConfig(
        tokenizer_class,
        named,
        listed,
        added,
        appended=sorted(ids, key=ids.__getitem__),
        prepend_scheme="never" if stored.get("add_prefix_space") is False else scheme,
        fix_mistral_regex=model.get("model_type") in ("ministral", "mistral")
        and bool(stored.get("fix_mistral_regex")),
    )


def _tokenizer_class(stored: Mapping[str, Any], model: Mapping[str, Any]) -> str:
    model_type = str(model.get("model_type"))
    name = stored.get("tokenizer_class") or model.get("tokenizer_class") or ""
    if not isinstance(name, str):
        raise SashError(f"tokenizer_class must be text, not {shown(name)}")
    declared = name.removesuffix("Fast").removesuffix("Tokenizer")
    return _FORCED_CLASS.get(model_type, declared or _DEFAULT_CLASS.get(model_type, ""))


def _special_tokens(
    stored: Mapping[str, Any],
) -> tuple[dict[str, AddedToken | None], list[AddedToken]]:
    """The named ones and the listed ones. A model may have roles of its own, as `boi_token`."""
    named = {
        key: value
        for key, value in stored.items()
        if key in _ROLES or (key.endswith("_token") and isinstance(value, str | dict))
    }
    listed: list[AddedToken] = []
    for key in (
        "model_specific_special_tokens",
        "additional_special_tokens",
        "extra_special_tokens",
    ):
        match stored.get(key) or {}:
            case dict(by_role):
                named |= by_role
            case list(values):
                listed = [_token(key, value) for value in values]
            case value:
                raise SashError(f"{key} must be a list or tokens by name, not {shown(value)}")
    return {key: None if v is None else _token(key, v) for key, v in named.items()}, listed


def _added_tokens(stored: Any) -> list[AddedToken]:
    if not (isinstance(stored, dict) and all(map(str.isdecimal, stored))):
        raise SashError("added_tokens_decoder must map ids to tokens")
    return [_token("added_tokens_decoder", stored[key]) for key in sorted(stored, key=int)]


def _token(key: str, value: Any) -> AddedToken:
    fields = value if isinstance(value, dict) else {"content": value, "special": True}
    try:
        fields["content"].encode()
        flags = {flag: fields[flag] for flag in _FLAGS if flag in fields}
        return AddedToken(fields["content"], **flags)
    except (AttributeError, KeyError, TypeError, UnicodeError) as error:
        raise SashError(f"{key} holds {shown(value)}, which is not a token") from error


def _as_special(token: AddedToken) -> AddedToken:
    flags = {flag: getattr(token, flag) for flag in _FLAGS}
    return AddedToken(token.content, **flags | {"special": True})
