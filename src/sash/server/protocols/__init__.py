"""One module a protocol. Each translates its request to a job, and the job's updates back."""

from typing import NamedTuple

from sash.server.body import Body
from sash.server.protocols.chat import ChatBody, ChatReply
from sash.server.protocols.completions import CompletionBody, CompletionReply
from sash.server.protocols.infill import InfillBody, InfillReply
from sash.server.protocols.messages import CountTokensBody, MessagesBody
from sash.server.protocols.messages_reply import MessagesReply
from sash.server.protocols.responses import ResponsesBody
from sash.server.protocols.responses_reply import ResponsesReply
from sash.server.protocols.tokens import DetokenizeBody, TokenizeBody
from sash.server.protocols.vectors import EmbeddingsBody, EmbeddingsReply, RerankBody, RerankReply
from sash.server.reply import Reply


class Route(NamedTuple):
    body: type[Body]
    reply: type[Reply] | None = None  # None if the body is answered without the engine


ROUTES = {
    "/v1/chat/completions": Route(ChatBody, ChatReply),
    "/v1/completions": Route(CompletionBody, CompletionReply),
    "/v1/responses": Route(ResponsesBody, ResponsesReply),
    "/v1/messages": Route(MessagesBody, MessagesReply),
    "/v1/messages/count_tokens": Route(CountTokensBody),
    "/v1/embeddings": Route(EmbeddingsBody, EmbeddingsReply),
    "/v1/rerank": Route(RerankBody, RerankReply),
    "/v2/rerank": Route(RerankBody, RerankReply),  # where Cohere's newer client asks
    "/infill": Route(InfillBody, InfillReply),
    "/tokenize": Route(TokenizeBody),
    "/detokenize": Route(DetokenizeBody),
}
