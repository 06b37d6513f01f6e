"""Chat models that say what a test wants, and made-up conversations with a word in each part."""

import json
import re
import shutil
from itertools import count

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

import sash

VOCABULARY = 400
# Tokens that reach across the edges of markers, keys and values, as real vocabularies have.
_MERGED = ['{"', '":', '",', '"}', ">\n", "\n\n", "</", ' "', "}}", "[{", '("', "in", "><", ")\n"]

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Liège"]}, "days": {"enum": [1, 2, 3]}},
    "required": ["city"],
    "additionalProperties": False,
}
NOTE = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "count": {"type": "integer"},
        "done": {"type": "boolean"},
        "owner": {"type": ["string", "null"]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "place": {"type": "object", "properties": {"y": {"type": "number"}, "x": {}}},
    },
}


def tool(name, parameters=None, **function):
    function |= {"parameters": parameters} if parameters else {}
    return {"type": "function", "function": {"name": name, **function}}


TOOLS = [tool("weather", WEATHER), tool("clock")]
NOTE_TOOLS = [tool("note", NOTE, description="Keeps a note."), tool("note_all", NOTE), *TOOLS]


def user(content):
    return {"role": "user", "content": content}


def calling(*calls, **fields):
    """An assistant's message, from triples of id, name and arguments."""
    listed = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, name, arguments in calls
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed, **fields}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def save_chat_model(weights, target, style):
    """With a byte-level tokenizer. The config and the tokenizer end on `</s>` alone."""
    shutil.copytree(weights, target, dirs_exist_ok=True)
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = [tuple(split.pre_tokenize_str(text)[0][0]) for text in _MERGED]
    pieces = ["<pad>", "<s>", "</s>", *sorted(split.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.add_special_tokens([*pieces[:3], "<turn>", "<eot>", *style.special.split()])
    backend.add_tokens(
        [AddedToken(word, normalized=False) for word in ["<b>", *style.added.split()]]
    )
    backend.pre_tokenizer, backend.decoder = split, decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=style.template
    ).save_pretrained(target)
    return target


class Banned(sash.SashError):
    pass


def script(monkeypatch, llm, text, insist=True):
    """Makes the model want to write `text`. A banned token is an error if it must `insist`, and
    otherwise gives way to the likeliest, as do all after the text."""
    if not insist:
        llm.generate([1], max_tokens=1)  # the sampler checks itself on its first use
    tokens, kernels = iter(llm.tokenizer.encode_piece(text)), llm.engine.runner.kernels

    def sample(logits, draws):
        if not draws:
            return []
        (draw,), token = draws, next(tokens, None)
        if token is not None and (not draw.allowed or draw.allowed[token // 8] >> token % 8 & 1):
            return [token]
        if insist:
            raise Banned("all was written" if token is None else llm.tokenizer.token_bytes(token))
        return unpatched(kernels, logits, draws)

    unpatched = type(kernels).sample
    monkeypatch.setattr(kernels, "sample", sample)
    if llm.engine.speculator:  # the deferred head's guesses would use up the text
        monkeypatch.setattr(llm.engine.speculator, "head", None)


def reply_to(llm, messages, text, **options):
    with pytest.MonkeyPatch.context() as patch:
        script(patch, llm, text)
        return llm.chat(messages, **options)


def called(out):
    return [(call.name, json.loads(call.arguments)) for call in out.tool_calls]


def prompt_tokens(llm, messages, **options):
    return list(llm.inputs.chat(messages, options).prompt)


def prompt_text(llm, messages, **options):
    return llm.tokenizer.backend.decode(prompt_tokens(llm, messages, **options), False)


def random_conversation(rng, noise=""):
    """Its words are `wNx`, numbered in order; those of reasoning are `rNx` and of results `tNx`."""
    numbers, messages = count(), []

    def text(kind="w", empty=0.1):
        return "" if rng.random() < empty else f"{noise}{kind}{next(numbers)}x{noise}"

    def arguments():
        value = text(empty=0)
        whole = json.dumps({"title": value, "place": {"x": [1.5, None]}})
        return rng.choice([whole, whole, json.loads(whole), whole[:-24], json.dumps([value])])

    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "developer", "tool", *["user", "assistant", "calls"] * 3])
        thinks = role in ("assistant", "calls") and rng.random() < 0.4
        fields = {"reasoning_content": text("r")} if thinks else {}
        if role == "calls":
            fields["content"] = text(empty=0.5) or rng.choice(["", None])
            ids = rng.sample(
                ["call_0", "call_1", "a1B2c3D4e", "toolu_" + "x" * 24], rng.randint(1, 3)
            )
            messages.append(calling(*((id, "note", arguments()) for id in ids), **fields))
            answered = rng.sample(ids, len(ids) if rng.random() < 0.7 else rng.randrange(len(ids)))
            messages += [result(id, text("t")) for id in answered]
        elif role == "tool":
            messages.append(result("unknown", text()))
        else:
            content = text()
            content = rng.choice([content, [{"type": "text", "text": content}]])
            messages.append({"role": role, "content": content, **fields})
    return messages


def words_of(value, kinds="wrt"):
    return re.findall(f"[{kinds}][0-9]+x", value if isinstance(value, str) else json.dumps(value))


def assert_holds(prompt, messages, keeps_reasoning=True):
    """All words are there, in order. A result need only follow its word call and precede the next
    message; a template may move the system message, and drop reasoning that is old."""
    found = list(dict.fromkeys(words_of(prompt)))
    assert set(words_of(messages, "wt")) <= set(found), prompt
    leading = 0
    while leading < len(messages) and messages[leading]["role"] in ("system", "developer"):
        leading += 1
    expected = [word for word in words_of(messages[leading:], "wr") if word in found]
    expected.sort(key=lambda word: int(word[1:-1]))
    assert [word for word in found if word in expected] == expected, prompt

    calls = {}
    for index, message in enumerate(messages):
        calls |= {call["id"]: words_of(call) for call in message.get("tool_calls", ())}
        for word in words_of(message, "t"):
            assert found.index(calls[message["tool_call_id"]][0]) < found.index(word), prompt
            later = words_of(messages[index:], "w")
            assert all(found.index(word) < found.index(other) for other in later), prompt

    has_question = any(message["role"] == "user" for message in messages)
    for message in reversed(messages) if keeps_reasoning and has_question else ():
        if "tool_calls" not in message and message.get("tool_call_id", "unknown") == "unknown":
            break  # the open tool loop starts here
        assert set(words_of(message, "r")) <= set(found), prompt


def assert_round_trip(llm, style, rng, keeps_reasoning=True, **options):
    """Replies come back as they were written, and reach the next prompt."""
    numbers = count()
    hard = [' "é" \\ {a: [1]}', "\n  line\n", "<b>, </b>)", " 12", "€😀", ""]

    def text(kind="w"):
        return f"{kind}{next(numbers)}x{rng.choice(hard)}."

    def arguments():
        values = {
            "title": rng.choice(hard) + text() + rng.choice(hard),
            "count": -12,
            "done": False,
            "owner": rng.choice([None, "12"]),
            "tags": ["a, b", ""],
            "place": {"x": {"any key": [True]}, "y": 0.5},
        }
        return {key: values[key] for key in ["title", *rng.sample(list(values), 3)][::-1]}

    messages = [user(text())]
    options |= {"tools": NOTE_TOOLS} if style.calls else {}
    for _ in range(3):
        opened = llm.inputs.chat(messages, options).output_format.in_reasoning
        reasoning = text("r") if opened or (style.reasons and rng.random() < 0.6) else ""
        calls_made = rng.randint(0, style.calls)
        content = (
            text() if not calls_made or (style.text_before_calls and rng.random() < 0.5) else ""
        )
        calls = [(rng.choice(["note", "note_all"]), arguments()) for _ in range(calls_made)]
        end = style.call_end if calls and style.call_end else style.end
        written = style.write(reasoning, content, calls)
        if style.reasons and not opened and reasoning and "think>" in written and written[0] == "r":
            written = "<think>" + written  # after a result, some templates open no reasoning
        out = reply_to(llm, messages, written + end, **options)
        assert (out.reasoning, out.text, called(out)) == (reasoning, content, calls), written
        assert out.finish_reason == ("tool_calls" if calls else "stop")
        fields = {"content": out.text, "reasoning": out.reasoning, "tool_calls": out.tool_calls}
        as_sent = [(call.id, call.name, call.arguments) for call in out.tool_calls]
        answer = [
            {"role": "assistant", **fields},
            *(result(sent[0], text("t")) for sent in as_sent),
        ]
        prompt = prompt_text(llm, messages + answer + [user(text())] * (not calls), **options)
        answer[0] = calling(*as_sent, content=out.text, reasoning=out.reasoning)
        messages += answer if calls else [answer[0], user(f"w{next(numbers) - 1}x")]
        assert_holds(prompt, messages, keeps_reasoning)
