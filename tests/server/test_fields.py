"""No route drops a field, and no grouping of tokens into steps changes a reply."""

import json
import random
import re
from collections import Counter
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

import pytest

import sash
from chatting import NOTE_TOOLS, WEATHER, script, user
from sash.engine.request import merge_updates
from sash.server.body import _UNSUPPORTED, prepare
from sash.server.errors import ApiError
from sash.server.job import Job
from sash.server.protocols import ROUTES
from styles import QWEN, STYLES

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
DOCS = Path(__file__).parents[2] / "docs"
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in NOTE_TOOLS]
ANTHROPIC_TOOLS = [
    {"name": f["name"], "input_schema": f.get("parameters", {"type": "object"})} for f in FUNCTIONS
]
TURNS = [user("a"), {"role": "assistant", "content": "b"}]
BODIES = {
    CHAT: {"messages": TURNS},
    TEXT: {"prompt": "a"},
    RESPONSES: {"input": TURNS},
    MESSAGES: {"messages": TURNS[:1]},
}
TOOLS_OF = {CHAT: NOTE_TOOLS, TEXT: NOTE_TOOLS, RESPONSES: FUNCTIONS, MESSAGES: ANTHROPIC_TOOLS}
SCHEMA = {"type": "json_schema", "schema": WEATHER}
# For each field of any route, values of which one must differ from that route's default.
VALUES = {
    **dict.fromkeys(
        """best_of logprobs max_completion_tokens max_output_tokens max_tokens min_tokens n
        reasoning_budget_tokens repeat_last_n repeat_penalty repetition_penalty seed temperature
        thinking_budget_tokens thinking_token_budget top_k top_logprobs""".split(),
        (3, True),
    ),
    **dict.fromkeys("frequency_penalty min_p presence_penalty top_p".split(), (0.5,)),
    **dict.fromkeys(
        """add_generation_prompt continue_final_message echo enable_thinking ignore_eos
        parallel_tool_calls skip_special_tokens stream""".split(),
        (True, False),
    ),
    **dict.fromkeys(
        """cache_salt input instructions model previous_response_id prompt reasoning_effort stop
        suffix system""".split(),
        ("other",),
    ),
    "chat_template_kwargs": ({"mood": "glad"},),
    "include": (["message.output_text.logprobs"],),
    "logit_bias": ({"5": 1},),
    "messages": ([user("other")],),
    "metadata": ({"a": "b"},),
    "output_config": ({"format": SCHEMA},),
    "output_format": (SCHEMA,),
    "prediction": ({"type": "content", "content": "a"},),
    "reasoning": ({"effort": "high"},),
    "response_format": ({"type": "json_object"},),
    "stop_sequences": (["a"],),
    "stop_token_ids": ([5],),
    "stream_options": ({"include_usage": True},),
    "text": ({"format": SCHEMA},),
    "thinking": ({"type": "enabled", "budget_tokens": 9},),
    "tool_choice": ("required", {"type": "any"}),
    "tools": tuple(TOOLS_OF.values()),
}
TEMPLATE = "{{ [mood, reasoning_effort, enable_thinking] | select('defined') | list }}" + QWEN


def job_of(llm, path, body):
    return prepare(llm.inputs, ROUTES[path].body, json.dumps(body).encode(), ["model"], None)


def meaning(llm, path, body):
    """All that the engine and the reply are told, or else the refusal."""
    try:
        job = job_of(llm, path, body)
    except (sash.SashError, ApiError) as error:
        return error
    if not isinstance(job, Job):
        return job
    grammars = [getattr(request.output_format.grammar, "_lark", "") for request in job.requests]
    requests = [replace(request, id="", output_format=None) for request in job.requests]
    return replace(job, requests=requests), grammars


def ignored_on(path):
    rows = re.findall(r"^\| Ignored(.*?)\|(.*)", (DOCS / "server.md").read_text(), re.MULTILINE)
    applying = (fields for where, fields in rows if "`" not in where or f"`{path}`" in where)
    return set(re.findall(r"`(\w+)`", " ".join(applying)))


@pytest.fixture(scope="module")
def llm(chat_model):
    return sash.LLM(chat_model("qwen"), chat_template=TEMPLATE)


def test_every_field_has_a_value_to_try():
    assert set(VALUES) == {name for path in BODIES for name in ROUTES[path].body.model_fields}


@pytest.mark.parametrize("path", BODIES)
def test_each_field_has_its_effect_or_is_refused_or_is_documented_as_ignored(llm, path):
    dropped = set()
    for name, values in VALUES.items():
        body = BODIES[path] | (
            {"tools": TOOLS_OF[path]} if "tool_" in name and path != TEXT else {}
        )
        if name == "continue_final_message":
            body |= {"messages": TURNS} if path == MESSAGES else {}
        plain = meaning(llm, path, body)
        assert not isinstance(plain, Exception)
        results = [meaning(llm, path, body | {name: value}) for value in values]
        taken = [result for result in results if not isinstance(result, Exception)]
        if taken == [plain] * len(results):
            dropped.add(name)
    assert dropped <= ignored_on(path)


@pytest.mark.parametrize("path", ROUTES)
def test_a_field_that_no_route_supports_is_refused_on_each(llm, path):
    needed = {"tokens": [1], "input": "a", "query": "a", "documents": [], "messages": TURNS}
    needed |= {"input_prefix": "a", "input_suffix": "b"}
    body = BODIES.get(path) or {
        k: needed[k] for k in needed.keys() & ROUTES[path].body.model_fields
    }
    for name in set(_UNSUPPORTED) - set(ROUTES[path].body.model_fields):
        with pytest.raises(sash.SashError, match="is not supported here"):
            job_of(llm, path, body | {name: 7})


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"reasoning_effort": "low"}, "['low', True]"),
        ({"reasoning": {"effort": "low"}}, "['low', True]"),
        ({"reasoning": {"effort": "none"}}, "['none', False]"),
        ({"reasoning": {"effort": 3}}, "[True]"),
        ({"reasoning_effort": "low", "enable_thinking": False}, "['low', False]"),
        ({"thinking": {"type": "adaptive"}}, "[True]"),
        ({"chat_template_kwargs": {"mood": "<eot>", "enable_thinking": True}}, "['<eot>', True]"),
    ],
)
def test_every_route_gives_the_template_the_same(llm, fields, shown):
    body = {"messages": [user("a")]} | fields
    (prompt,) = {
        tuple(job_of(llm, path, given).requests[0].prompt)
        for path, given in ((CHAT, body), (MESSAGES, body), (RESPONSES, {"input": "a"} | fields))
    }
    assert llm.tokenizer.backend.decode(prompt, False).startswith(shown)
    assert prompt.count(llm.tokenizer.backend.token_to_id("<eot>")) == 1
    assert tuple(json.loads(job_of(llm, "/tokenize", body))["tokens"]) == prompt
    assert json.loads(job_of(llm, f"{MESSAGES}/count_tokens", body))["input_tokens"] == len(prompt)


@pytest.mark.parametrize("path", BODIES)
def test_repeat_penalty_covers_what_it_does_in_llama_cpp(llm, path):
    def span(**fields):
        return job_of(llm, path, BODIES[path] | fields).requests[0].params.repeat_last_n

    assert (span(repeat_penalty=1.1), span(repetition_penalty=1.1)) == (64, None)
    assert span(repeat_penalty=1.1, repeat_last_n=9) == 9
    assert span(repeat_penalty=1.1, repeat_last_n=-1) > 1 << 40


def nested(depth):
    return [nested(depth - 1)] if depth else []


RESULTS = [{"type": "tool_result", "tool_use_id": "a"}] * 9000


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (RESPONSES, {"input": [user("a")] * 16_385}, "at most 16384 items"),
        (MESSAGES, {"messages": [user([{"type": "text"}] * 16_385)]}, "at most 16384 items"),
        (MESSAGES, {"messages": [user(RESULTS)] * 2}, "18,000 messages; the limit is 16,384"),
        (
            RESPONSES,
            {"tools": [{"type": "namespace", "name": "a", "tools": FUNCTIONS[3:] * 100_000}]},
            "100,000 tools; the limit is 1,024",
        ),
        (
            RESPONSES,
            {"tools": [{"type": "namespace", "name": "a", "tools": FUNCTIONS[3:] * 1000}] * 2},
            "2,000 tools; the limit is 1,024",
        ),
        *((path, {"tools": [{"extra": nested(600)}]}, "more than 128 deep") for path in BODIES),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        (CHAT, {"max_tokens": 1, "max_output_tokens": 2}, "given under two names"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_named(llm, path, fields, message):
    with pytest.raises((sash.SashError, ApiError), match=message):
        job_of(llm, path, BODIES[path] | fields)


def random_reply(rng, style):
    """Its text, and its blocks. Each text ends with the start of the stop string."""
    spec, kinds = STYLES[style], [rng.choice(["reasoning", "content", "call"]) for _ in range(7)]
    written, blocks = [], []
    for index, kind in enumerate(kind for kind, _ in groupby(kinds)):
        word = f"{kind}é{index}ST"
        parts = (word * (kind == "reasoning"), word * (kind == "content"))
        written.append(spec.write(*parts, [("note", {"title": word})] * (kind == "call")))
        blocks.append((kind, word))
    joint = "<|end|><|start|>assistant" if style == "harmony" else ""
    end = spec.call_end if blocks[-1][0] == "call" else spec.end
    return joint.join(written).replace("|>final", "|>commentary") + end, blocks


def blocks_of(path, events):
    """From a stream's events: the kind and the text of each run."""
    deltas = []
    for event in map(json.loads, re.findall(r"^data: (\{.*)", events, re.MULTILINE)):
        if path == RESPONSES and event["type"].endswith(".delta"):
            kind = {"reasoning_text": "reasoning", "output_text": "content"}
            deltas.append((kind.get(event["type"].split(".")[1], "call"), event["delta"]))
        elif path == MESSAGES and event["type"] == "content_block_delta":
            kinds = {"thinking": "reasoning", "text": "content", "partial_json": "call"}
            deltas += [(kinds[key], text) for key, text in event["delta"].items() if key in kinds]
        elif path == CHAT:
            delta = event["choices"][0]["delta"]
            texts = {"reasoning": delta.get("reasoning_content"), "content": delta.get("content")}
            texts["call"] = "".join(c["function"]["arguments"] for c in delta.get("tool_calls", ()))
            assert sum(map(bool, texts.values())) <= 1
            deltas += [pair for pair in texts.items() if pair[1]]
    runs = groupby(deltas, lambda pair: pair[0])
    return [(kind, "".join(text for _, text in run)) for kind, run in runs]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("style", ["gemma4", "harmony"])
def test_however_tokens_are_grouped_the_blocks_come_as_written(load, monkeypatch, style, path):
    llm = load(style, speculate=False)
    body = BODIES[path] | {"tools": TOOLS_OF[path], "stop": "STOP", "enable_thinking": True}
    for rng in map(random.Random, range(6)):
        reply, expected = random_reply(rng, style)
        script(monkeypatch, llm, reply)
        job, updates = job_of(llm, path, body | {"stream": True}), []
        llm.engine.add(job.requests[0])
        while not (updates and updates[-1].is_last):
            updates += llm.engine.step()
        assert not updates[-1].error
        results = set()
        for count in (len(updates) - 1, 0, *rng.choices(range(20), k=4)):
            cuts = [0, *sorted(rng.sample(range(1, len(updates)), count)), len(updates)]
            steps = [merge_updates(updates[start:stop]) for start, stop in pairwise(cuts)]
            streamed, whole = (
                ROUTES[path].reply(replace(job, stream=stream), "model", llm.tokenizer, Counter())
                for stream in (True, False)
            )
            events = "".join(map(streamed.add, steps)) + streamed.closing()
            blocks = blocks_of(path, events)
            assert [(kind, re.search(r"\w+ST", text)[0]) for kind, text in blocks] == expected
            assert not any(map(whole.add, steps))
            outline = [name for name, _ in groupby(re.findall("^event: .*", events, re.MULTILINE))]
            results.add(repr((blocks, outline, re.sub(r"[0-9a-f]{10,}", "", whole.whole()))))
        assert len(results) == 1


def test_the_library_s_stream_keeps_the_order_too(load, monkeypatch):
    reply, expected = random_reply(random.Random(1), "gemma4")
    script(monkeypatch, llm := load("gemma4"), reply)
    stream, seen = llm.stream_chat([user("a")], tools=NOTE_TOOLS, stop="STOP", prediction=reply), []
    stream.on_reasoning = lambda _: seen.append("reasoning")
    stream.on_tool_call = lambda _: seen.append("call")
    seen += ("content" for _ in stream)
    assert stream.finish().stats.accepted_tokens > 20
    assert [kind for kind, _ in groupby(seen)] == [kind for kind, _ in expected]
