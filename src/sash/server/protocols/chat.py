"""/v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from sash.engine.inputs import InputProcessor
from sash.engine.request import Update
from sash.errors import SashError
from sash.server.body import Items, Json, Strict, ToolList
from sash.server.job import Job
from sash.server.protocols.choices import ChoicesBody, ChoicesReply, TopLogprobs
from sash.server.protocols.conversation import Conversation, ConversationBody
from sash.server.reply import data_events
from sash.text.reply.output import CallDelta, Channel, ToolCall, calls_of, text_of

_CHANNELS: dict[str, Channel] = {"content": "content", "reasoning_content": "reasoning"}


class Function(Strict):
    name: str
    arguments: str | Json | None = None


class CustomInput(Strict):
    name: str
    input: str


class Call(Strict):
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    function: Function | None = None
    custom: CustomInput | None = None


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[Json] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None
    function_call: Function | None = None
    audio: None = None


class ChatBody(ConversationBody, ChoicesBody):
    messages: Annotated[Items[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: ToolList | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None

    def prepare(self, inputs: InputProcessor, owner: str | None) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise SashError("top_logprobs needs logprobs to be true")
        options = self._choice_options(self.top_logprobs)
        job = self._conversation_job(inputs, owner, options)
        return self._with_choices(job, options, bool(self.logprobs))

    def _translated(self) -> Conversation:
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        names = ("tools", "tool_choice", "parallel_tool_calls")
        return Conversation(messages, {name: getattr(self, name) for name in names})


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    null_logprobs: ClassVar[Json] = {"refusal": None}

    def opening(self) -> str:
        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return data_events([self._chunk([{"index": i, **opening}]) for i in range(self._job.n)])

    def _content(self, index: int, update: Update) -> Json:
        texts = {key: text_of(update.deltas, channel) for key, channel in _CHANNELS.items()}
        message: Json = {key: text for key, text in texts.items() if text}
        if self._job.stream:
            deltas = (delta for delta in update.deltas if isinstance(delta, CallDelta))
            calls = [{"index": call.index, **_tool_call(call)} for call in deltas]
            return {"delta": message | ({"tool_calls": calls} if calls else {})}
        if calls := list(map(_tool_call, calls_of(update.deltas))):
            message["tool_calls"] = calls
        empty = {"role": "assistant", "content": None if calls else "", "refusal": None}
        return {"message": empty | message}

    def _logprobs(self, index: int, update: Update) -> dict[str, list[Any]]:
        def entry(token: int, logprob: float) -> Json:
            spelling = list(self._tokenizer.token_bytes(token))
            return {"token": self._token_name(token), "logprob": logprob, "bytes": spelling}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
            for token, logprob, top in update.tokens
            if token not in self._job.requests[index].end_tokens  # clients want the text's tokens
        ]
        return {"content": content}


def _tool_call(call: ToolCall | CallDelta) -> Json:
    if not call.id:  # clients append every string of a delta, so a name must come only once
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
