"""The vocabularies that only encoders have, and the special tokens around an encoder's text."""

import base64
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from sash.checkpoint.gguf.metadata import STRING, Metadata, PackedList
from sash.checkpoint.gguf.tokens import CONTROL, PREFIX, UNKNOWN, Tokens, for_each_token
from sash.errors import SashError

# The start, the end, and what follows the first text's end in a pair. Files do not agree on the
# keys for these, so they go by spelling. Gemma also has `<s>`, as a tag of HTML.
_FRAMES = (
    ("[CLS]", "[SEP]", "$B:1 [SEP]:1"),
    ("<bos>", "<eos>", "<bos> $B <eos>"),
    ("<s>", "</s>", "</s> $B </s>"),
)


def word_pieces(metadata: Metadata, tokens: Tokens) -> Any:
    """BERT's. The converter marks where words start, and the original where they go on."""
    texts = tokens.spellings.unpack()
    special = [t for t, kind in zip(texts, tokens.types, strict=True) if kind in (CONTROL, UNKNOWN)]
    pieces = [t[1:] if t[:1] == "▁" else t if t in special else f"##{t}" for t in texts]
    backend: Any = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}))
    # Older files do not say whether they are cased, but their words show it.
    is_lower = not {"▁The", "▁A"} & {*texts}
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=metadata.get(f"{PREFIX}normalizer.lowercase", bool, is_lower),
        strip_accents=metadata.get(f"{PREFIX}normalizer.strip_accents", bool, None),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.add_special_tokens(special)
    return backend


def unigrams(metadata: Metadata, tokens: Tokens) -> Any:
    """XLM-R's."""
    texts = tokens.spellings.unpack()
    if (scores := for_each_token(metadata, "scores", float, len(texts))) is None:
        raise SashError(f"the key {PREFIX}scores is missing")
    unknown = (
        tokens.types.index(UNKNOWN) if UNKNOWN in tokens.types else tokens.named.get("unk_token")
    )
    backend: Any = Tokenizer(models.Unigram([*zip(texts, scores.unpack(), strict=True)], unknown))
    if isinstance(charsmap := metadata.raw(f"{PREFIX}precompiled_charsmap"), PackedList):
        is_spelt = charsmap.code == STRING  # some of Ollama's files have it in base64
        data = base64.b64decode("".join(charsmap.unpack())) if is_spelt else charsmap.data
        backend.normalizer = normalizers.Precompiled(data) if data else None
    scheme = "always" if metadata.get(f"{PREFIX}add_space_prefix", bool, True) else "never"
    marks = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks])
    marked = zip(texts, tokens.types, strict=True)
    backend.add_special_tokens([text for text, kind in marked if kind in (CONTROL, UNKNOWN)])
    return backend


def add_frame(backend: Any) -> None:
    for start, end, second in _FRAMES:
        ids: Mapping[str, int | None] = {text: backend.token_to_id(text) for text in (start, end)}
        if None not in ids.values():
            single = f"{start} $A {end}"
            backend.post_processor = processors.TemplateProcessing(
                single, f"{single} {second}", [*ids.items()]
            )
            return
    raise SashError("the vocabulary has none of the tokens that start and end an encoder's text")
