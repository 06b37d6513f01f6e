"""/tokenize and /detokenize, with llama.cpp's fields and with vLLM's."""

import json
from typing import Annotated

from pydantic import Field

from sash.engine.inputs import InputProcessor
from sash.errors import SashError
from sash.server.body import Body, Items, Json, List, ToolList
from sash.server.protocols.chat import Message
from sash.server.protocols.conversation import Conversation, TemplateBody
from sash.text.detokenizer import Detokenizer
from sash.text.tokenizer import Tokenizer


class TokenizeBody(TemplateBody):
    # llama.cpp's, which by default adds no start token.
    content: str | None = None
    add_special: bool | None = None
    with_pieces: bool | None = None
    parse_special: bool | None = None
    # vLLM's, which by default does.
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Annotated[Items[Message], Field(min_length=1)] | None = None
    tools: ToolList | None = None
    tool_choice: str | Json | None = None

    def prepare(self, inputs: InputProcessor, owner: str | None) -> str:
        tokenizer = inputs.require_tokenizer("tokenizing")
        if self.parse_special is False:
            raise SashError("parse_special is not supported here, unless it is true")
        match self.content, self.prompt, self.messages:
            case str(text), None, None:
                tokens = tokenizer.encode(text, with_start=bool(self.add_special))
            case None, str(text), None:
                tokens = tokenizer.encode(text, with_start=self.add_special_tokens is not False)
            case None, None, list():
                tokens = inputs.chat_tokens(*self.conversation())
            case _:
                raise SashError("give one of content, prompt and messages")
        listed = [_with_piece(tokenizer, t) for t in tokens] if self.with_pieces else tokens
        return json.dumps({"tokens": listed, "count": len(tokens)})

    def _translated(self) -> Conversation:
        messages = [message.model_dump(exclude_none=True) for message in self.messages or ()]
        return Conversation(messages, {"tools": self.tools, "tool_choice": self.tool_choice})


def _with_piece(tokenizer: Tokenizer, token: int) -> Json:
    spelling = tokenizer.token_bytes(token)
    try:
        return {"id": token, "piece": spelling.decode()}
    except UnicodeDecodeError:  # it is part of a character
        return {"id": token, "piece": list(spelling)}


class DetokenizeBody(Body):
    tokens: List[int]

    def prepare(self, inputs: InputProcessor, owner: str | None) -> str:
        tokenizer = inputs.require_tokenizer("detokenizing")
        detokenizer = Detokenizer(tokenizer, spells_special=True)
        pieces = map(detokenizer.add, inputs.tokens(self.tokens) if self.tokens else ())
        text = tokenizer.expand_symbols("".join(pieces) + detokenizer.flush())
        return json.dumps({"content": text, "prompt": text})
