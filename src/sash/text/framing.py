"""How an encoder takes its texts: alone or in pairs, between special tokens."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from tokenizers import normalizers

from sash.errors import SashError
from sash.text.prompt.template import ChatTemplate
from sash.text.tokenizer import Tokenizer


class Frame(NamedTuple):
    start: list[int]
    between: list[int]
    end: list[int]
    types_second: bool  # the second text and the end have the token type 1

    @classmethod
    def of(cls, tokenizer: Tokenizer, pair: bool) -> Self:
        encoding = tokenizer.backend.encode("a", "b" if pair else None)
        ids, texts = encoding.ids, [i for i, m in enumerate(encoding.special_tokens_mask) if not m]
        if not texts:
            raise SashError("the tokenizer gives no token for a letter")
        start, stop = texts[0], texts[-1] + 1
        between = [ids[i] for i in range(start, stop) if i not in texts]
        return cls(ids[:start], between, ids[stop:], encoding.type_ids[stop - 1] == 1)

    @property
    def length(self) -> int:
        return len(self.start) + len(self.between) + len(self.end)

    def inside(self, tokens: Sequence[int]) -> Sequence[int]:
        """Token ids without the start and the end, where they have them."""
        first = len(self.start) * (list(tokens[: len(self.start)]) == self.start)
        stop = len(tokens) - len(self.end)
        return tokens[first : stop if list(tokens[stop:]) == self.end else None]


def shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths of a pair after truncation, which takes from the longer text first."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def fit_to_encoder(tokenizer: Tokenizer, lowercase: bool, templated: bool) -> None:
    """Follows two settings of sentence-transformers, the second only where it changes nothing."""
    backend = tokenizer.backend
    if lowercase:
        steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
    if templated:
        template = ChatTemplate(tokenizer.templates.get("default", ""), tokenizer.named_tokens)
        messages = [{"role": "system", "content": " a "}, {"role": "user", "content": " b "}]
        if template.render(messages, None, add_generation_prompt=False) != " a  b ":
            raise SashError("this encoder's chat template adds to a text, which is not supported")
