"""`continue_final_message`."""

import pytest
import transformers

import sash
from chatting import TOOLS, prompt_text, reply_to, user
from styles import STYLES


@pytest.mark.parametrize("content", ["It is", "It is \n", ""])
@pytest.mark.parametrize("name", ["gemma3", "phi", "qwen", "harmony", "gemma4", "command", "llama"])
def test_the_prompt_ends_where_transformers_ends_it(load, chat_model, name, content):
    llm, messages = load(name), [user("a"), {"role": "assistant", "content": content}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model(name))
    expected = tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert prompt_text(llm, messages, continue_final_message=True) == expected
    reply = reply_to(llm, messages, "\n so." + STYLES[name].end, continue_final_message=True)
    assert (reply.text, reply.finish_reason) == ("\n so.", "stop")


@pytest.mark.parametrize("options", [{"tools": TOOLS}, {"json_schema": {}}])
def test_it_cannot_go_with_a_grammar(load, options):
    messages = [user("a"), {"role": "assistant", "content": "{"}]
    with pytest.raises(sash.SashError, match="cannot be continued"):
        load("qwen").chat(messages, continue_final_message=True, **options)


def test_it_cannot_end_inside_reasoning(load):
    llm, messages = load("qwen"), [user("a"), {"role": "assistant", "content": "<think>\nLet me"}]
    with pytest.raises(sash.SashError, match="inside its reasoning"):
        llm.chat(messages, continue_final_message=True)
