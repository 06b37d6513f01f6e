"""The one request that every route with messages becomes: chat messages, and the engine's options.

A protocol translates only what it spells in its own way. All else is here, and so on every route.
"""

from abc import abstractmethod
from typing import NamedTuple

from sash.engine.inputs import InputProcessor
from sash.errors import SashError
from sash.server.body import MAX_ITEMS, MAX_TOOLS, Body, GenerationBody, Json, Strict, one_of
from sash.server.job import Job

_OPENING_CHARACTERS = 256  # of each message up to the first question, which choose the replica


class Conversation(NamedTuple):
    messages: list[Json]
    options: Json


class Reasoning(Strict):
    """OpenAI's, with the two keys that OpenRouter adds."""

    effort: str | int | None = None  # Codex may send a number, which no template reads
    enabled: bool | None = None
    max_tokens: int | None = None


class Thinking(Strict):
    """Anthropic's."""

    type: str
    budget_tokens: int | None = None


class TemplateBody(Body):
    """The fields that decide a conversation's prompt."""

    reasoning_effort: str | None = None
    reasoning: Reasoning | bool | None = None
    thinking: Thinking | bool | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @abstractmethod
    def _translated(self) -> Conversation:
        """An option that it gives is a default, under the fields above."""

    def conversation(self) -> Conversation:
        messages, options = self._translated()
        for noun, count, limit in (
            ("messages", len(messages), MAX_ITEMS),
            ("tools", len(options.get("tools") or ()), MAX_TOOLS),
        ):
            if count > limit:
                raise SashError(f"the request has {count:,} {noun}; the limit is {limit:,}")
        shared = self._reasoning_options() | {
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
        }
        options |= {name: value for name, value in shared.items() if value is not None}
        if self.add_generation_prompt is False and not options.get("continue_final_message"):
            raise SashError("add_generation_prompt may be false only with continue_final_message")
        return Conversation(messages, options)

    def _reasoning_options(self) -> Json:
        reasoning, thinking, budget = self.reasoning, self.thinking, None
        if not isinstance(reasoning, Reasoning):
            reasoning = Reasoning(enabled=reasoning)
        if isinstance(thinking, Thinking):
            budget, thinking = thinking.budget_tokens, thinking.type != "disabled"
        named = reasoning.effort if isinstance(reasoning.effort, str) else None
        effort = one_of("reasoning_effort", self.reasoning_effort, named)
        thinks = one_of("enable_thinking", self.enable_thinking, reasoning.enabled, thinking)
        asked = (self.chat_template_kwargs or {}).get("reasoning_effort") or effort
        if thinks is None and (asked := asked or reasoning.effort or reasoning.max_tokens):
            thinks = asked != "none"
        return {
            "reasoning_effort": effort,
            "enable_thinking": thinks,
            "thinking_token_budget": one_of("thinking_token_budget", budget, reasoning.max_tokens),
        }


class ConversationBody(TemplateBody, GenerationBody):
    def _conversation_job(self, inputs: InputProcessor, owner: str | None, sampling: Json) -> Job:
        messages, options = self.conversation()
        budget = "thinking_token_budget"
        options[budget] = one_of(budget, options.get(budget), sampling[budget])
        request = inputs.chat(messages, sampling | options)
        question = next((i for i, m in enumerate(messages) if m["role"] == "user"), 0)
        opening = [str(m.get("content"))[:_OPENING_CHARACTERS] for m in messages[: question + 1]]
        return self._job([request], owner, opening)
