"""An encoder's routes: OpenAI's embeddings, and reranking as Cohere, Jina and llama.cpp have it."""

import base64
import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from sash.engine.encoder.inputs import EncoderInputs, EncoderRequest
from sash.engine.request import Update
from sash.errors import SashError
from sash.server.body import Body, Items, Json, List, Strict, one_of
from sash.server.job import Job
from sash.server.reply import Reply
from sash.text.tokenizer import Tokenizer

# The prompts that Cohere's, Voyage's and NVIDIA's values of `input_type` stand for.
_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}


class _EncoderBody(Body):
    takes: ClassVar[type] = EncoderInputs

    truncate: bool | None = None
    truncation: bool | None = None  # Voyage's and Jina's name

    @abstractmethod
    def _request(self, inputs: EncoderInputs, truncate: bool) -> tuple[EncoderRequest, Json]:
        """With the fields that the response needs."""

    def prepare(self, inputs: EncoderInputs, owner: str | None) -> Job:
        truncate = bool(one_of("truncate", self.truncate, self.truncation))
        request, repeated = self._request(inputs, truncate)
        return Job([request], stream=False, affinity=request.id, repeated=repeated)


class EmbeddingsBody(_EncoderBody):
    input: str | Annotated[Items[str], Field(min_length=1)] | List[int] | List[List[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None

    def _request(self, inputs: EncoderInputs, truncate: bool) -> tuple[EncoderRequest, Json]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        if not texts:
            raise SashError("input is empty")
        if not isinstance(texts[0], str):
            raise SashError(
                "input must be text. Token ids are almost always those of another vocabulary, and "
                "would give wrong vectors. In LangChain, give OpenAIEmbeddings the setting "
                "check_embedding_ctx_length=False"
            )
        kind = self.input_type and _INPUT_TYPES.get(self.input_type, self.input_type)
        name, size = (
            one_of("prompt_name", self.prompt_name, kind),
            inputs.dimensions(self.dimensions),
        )
        encoded = list(inputs.to_embed(_named("input", texts), name, truncate))
        return EncoderRequest(encoded, size), {"base64": self.encoding_format == "base64"}


class _Document(Strict):
    text: str


class RerankBody(_EncoderBody):
    query: str
    documents: Items[str | _Document]
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool | None = None

    def _request(self, inputs: EncoderInputs, truncate: bool) -> tuple[EncoderRequest, Json]:
        texts = [item if isinstance(item, str) else item.text for item in self.documents]
        encoded = list(inputs.to_rerank(self.query, _named("document", texts), truncate))
        shown = None if self.return_documents is False else texts
        return EncoderRequest(encoded), {"top_n": self.top_n or None, "documents": shown}


def _named(noun: str, texts: list[Any]) -> Iterator[tuple[str, str]]:
    return ((f"{noun} {index}", text) for index, text in enumerate(texts))


class _VectorsReply(Reply):
    def __init__(self, job: Job, model: str, tokenizer: Tokenizer, counts: Counter[str]) -> None:
        super().__init__(job, model, tokenizer, counts)
        self._items: list[Any] = []

    def _fields(self) -> Json:
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], self._counts["prompt"])
        return {"object": "list", "model": self._model, "usage": usage, **self._not_exact}


class EmbeddingsReply(_VectorsReply):
    def _add(self, index: int, update: Update) -> str:
        """Floats are spelt step by step, since all at once they would hold up the event loop."""
        for vector in update.vectors:
            if self._job.repeated["base64"]:
                embedding: object = base64.b64encode(vector).decode()
            else:
                embedding = memoryview(vector).cast("f").tolist()
            item = {"object": "embedding", "index": len(self._items), "embedding": embedding}
            self._items.append(json.dumps(item, separators=(",", ":")))
        return ""

    def whole(self) -> str:
        return f'{json.dumps(self._fields())[:-1]}, "data": [{",".join(self._items)}]}}'


class RerankReply(_VectorsReply):
    def _add(self, index: int, update: Update) -> str:
        self._items += (memoryview(vector).cast("f")[0] for vector in update.vectors)
        return ""

    def whole(self) -> str:
        scores, texts = self._items, self._job.repeated["documents"]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if texts else {})
            for index in best[: self._job.repeated["top_n"]]
        ]
        return json.dumps({"id": self._job.requests[0].id, **self._fields(), "results": results})
