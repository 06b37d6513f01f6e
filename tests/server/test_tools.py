"""Tools through the official client, on a model whose weights spell out its reply."""

import json
from contextlib import contextmanager

import openai
import openai.lib.streaming.chat
import pytest
import torch
import transformers

import sash
from chatting import TOOLS, VOCABULARY, prompt_tokens, result, save_chat_model, user
from serving import serving
from styles import STYLES

CALLS = [("weather", {"days": 2, "city": "Liège"}), ("clock", {})]


def save_reciter(folder, prompt_length, tokens):
    """A GPT-Neo whose layers are zero, so that each position's embedding is the next token."""
    config = transformers.GPTNeoConfig(
        vocab_size=VOCABULARY,
        hidden_size=VOCABULARY,
        num_layers=1,
        num_heads=1,
        attention_types=[[["local"], 1]],
        window_size=8,
        intermediate_size=8,
        bos_token_id=1,
        eos_token_id=2,
    )
    model = transformers.GPTNeoForCausalLM(config).requires_grad_(False)
    for weight in model.transformer.h.parameters():
        weight.zero_()
    model.transformer.wte.weight.copy_(torch.eye(VOCABULARY))
    positions = model.transformer.wpe.weight.zero_()
    positions[range(prompt_length - 1, prompt_length - 1 + len(tokens)), tokens] = 10
    model.save_pretrained(folder)
    return folder


@contextmanager
def served(llm):
    with serving(llm) as http:
        yield openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize("name", ["qwen", "harmony", "gemma4"])
def test_a_reply_streams_and_goes_back_as_it_came(load, tmp_path, name):
    style, messages, draft = STYLES[name], [user("a")], load(name)
    reply = style.write("Ask.", "One moment.", CALLS) + (style.call_end or style.end)
    tokens = draft.tokenizer.encode_piece(reply)
    weights = save_reciter(tmp_path / "a", len(prompt_tokens(draft, messages, tools=TOOLS)), tokens)
    folder = save_chat_model(weights, tmp_path / "b", style)
    with served(sash.LLM(folder, speculate=False)) as client:  # a chunk a token, to count them
        request = {"model": "", "messages": messages, "tools": TOOLS, "temperature": 0}
        state, parts = openai.lib.streaming.chat.ChatCompletionStreamState(), 0
        for chunk in client.chat.completions.create(**request, stream=True):
            state.handle_chunk(chunk)
            parts += bool(chunk.choices[0].delta.tool_calls)
        assert parts > 10
        whole = client.chat.completions.create(**request)
        for choice in (state.current_completion_snapshot.choices[0], whole.choices[0]):
            message = choice.message
            functions = [call.function for call in message.tool_calls]
            assert [
                (function.name, json.loads(function.arguments)) for function in functions
            ] == CALLS
            assert (message.reasoning_content, message.content) == ("Ask.", "One moment.")
            assert choice.finish_reason == "tool_calls"

        cut = client.chat.completions.create(**request, max_tokens=len(tokens) * 2 // 3).choices[0]
        assert cut.finish_reason == "length"
        for message in (whole.choices[0].message, cut.message):
            history = [*messages, message, *(result(call.id, "b") for call in message.tool_calls)]
            again = client.chat.completions.create(**request | {"messages": history}, max_tokens=1)
            assert again.usage.prompt_tokens > whole.usage.prompt_tokens + 50


def test_a_response_format_is_strict_only_if_it_says_so(load):
    def ask(**strict):
        schema = {"name": "a", "schema": {"type": "array", "uniqueItems": True}, **strict}
        form = {"type": "json_schema", "json_schema": schema}
        switches = {"chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "low"}}
        options = {"response_format": form, "max_tokens": 300, "extra_body": switches, "seed": 0}
        reply = client.chat.completions.create(model="", messages=[user("a")], **options)
        return reply.choices[0].message.content

    with served(load("phi")) as client:
        assert ask().lstrip()[0] == ask(strict=False).lstrip()[0] == "["
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            ask(strict=True)
