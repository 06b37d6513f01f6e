"""Requests in OpenAI's batch format, answered as the server would answer them."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from sash.engine.core import Engine
from sash.engine.loading import AnyEngine, AnyInputs
from sash.engine.scheduler import MAX_RUNNING
from sash.errors import SashError, shown
from sash.server.body import Json, prepare_body, read_body
from sash.server.errors import ApiError, Refusal, openai_error, status_of
from sash.server.job import Job
from sash.server.protocols import ROUTES
from sash.server.reply import Reply

ID_PREFIX = "batch_req_sash_"
_IMAGE = re.compile('"type": "(image|image_url|input_image)"')
_IN_ENGINE = 2 * MAX_RUNNING  # requests, so that those that wait can share the others' prefixes


@dataclass(frozen=True)
class Line:
    number: int
    meaning: str  # its JSON in one spelling
    custom_id: str | None
    text: str
    fault: str
    id: str = ""


def read_lines(text: str) -> list[Line]:
    lines, first_with = [], dict[str | None, int]()
    for number, written in enumerate(text.split("\n"), 1):
        # Files that were joined have a byte-order mark at each seam.
        if written := written.removeprefix("\ufeff").strip():
            custom_id, meaning, fault = _checked(written)
            if not fault and (first := first_with.setdefault(custom_id, number)) != number:
                fault = f"line {first} has the same custom_id"
            lines.append(Line(number, meaning, custom_id, written, fault))
    if not lines:
        raise SashError("the file has no requests")
    return lines


def with_ids(lines: Sequence[Line], engine: AnyEngine) -> list[Line]:
    """A later run knows a line's answer by its id, a hash of all that the answer depends on."""
    setting = engine.setting()

    @cache
    def tower() -> list[object]:
        with suppress(SashError):  # which is then each line's own answer
            return [isinstance(engine, Engine) and engine.image_setting()]
        return []

    def id_of(line: Line) -> str:
        parts = [setting, line.meaning, line.fault and line.number]
        described = json.dumps(
            parts + tower() if _IMAGE.search(line.meaning) else parts, sort_keys=True
        )
        return ID_PREFIX + hashlib.sha256(described.encode()).hexdigest()[:32]

    return [replace(line, id=id_of(line)) for line in lines]


def _checked(text: str) -> tuple[str | None, str, str]:
    """The line's custom_id, its JSON in one spelling, and what is wrong with it."""
    try:
        meaning = json.dumps(request := json.loads(text), sort_keys=True)
    except (ValueError, RecursionError) as error:
        return None, text, f"it is not JSON: {getattr(error, 'msg', error)}"
    match request:
        case {"custom_id": str(custom_id), "url": str(url), "body": dict()}:
            if url not in ROUTES:
                return (
                    custom_id,
                    meaning,
                    f"its url is {shown(url)}, not one of {', '.join(ROUTES)}",
                )
            is_post = str(request.get("method", "POST")).upper() == "POST"
            return custom_id, meaning, "" if is_post else "its method must be POST"
        case {"custom_id": str(custom_id)}:
            return custom_id, meaning, "it needs a url, and a body that is an object"
    return None, meaning, "it must be an object whose custom_id is a string"


def answer(engine: AnyEngine, lines: Sequence[Line], model: str) -> Iterator[Json]:
    """Yields each line's result as it finishes."""
    inputs, waiting = engine.inputs.for_server(), iter(lines)
    tokenizer = inputs.require_tokenizer("a batch")
    running: dict[str, tuple[Line, Reply, list[Any]]] = {}  # by request
    while True:
        while len(running) < _IN_ENGINE and (line := next(waiting, None)):
            try:
                prepared, reply_type = _prepared(inputs, line)
                if isinstance(prepared, str) or not reply_type:
                    yield _answered(line, str(prepared))
                    continue
                requests: list[Any] = list(map(engine.validated, prepared.requests))
            except (SashError, ApiError) as error:
                yield _failed(line, error)
                continue
            reply = reply_type(prepared, model, tokenizer, Counter())
            for request in requests:
                engine.add(request)
                running[request.id] = line, reply, requests
        if not running:
            return
        for update in engine.step():
            if update.request_id not in running:  # another choice of its line has failed
                continue
            line, reply, requests = running[update.request_id]
            reply.add(update)
            if update.error or not reply.unfinished:
                for request in requests:
                    engine.abort(request.id)
                    del running[request.id]
                if update.error:
                    yield _failed(line, SashError(str(update.error)))
                else:
                    yield _answered(line, reply.whole())


def _prepared(inputs: AnyInputs, line: Line) -> tuple[Job | str, type[Reply] | None]:
    """The body's `model` is not checked, since files are written for other services' models."""
    if line.fault:
        raise SashError(line.fault)
    request = json.loads(line.text)
    route = ROUTES[request["url"]]
    prepared = prepare_body(read_body(route.body, request["body"] | {"stream": None}), inputs, None)
    if isinstance(prepared, Job) and prepared.overlong:
        raise prepared.overlong
    return prepared, route.reply


def _answered(line: Line, body: str) -> Json:
    return _result(line, 200, json.loads(body), None)


def _failed(line: Line, cause: Refusal) -> Json:
    error = (body := openai_error(cause))["error"]
    brief = {
        "code": error["code"] or "invalid_request",
        "message": f"line {line.number}: {error['message']}",
    }
    return _result(line, status_of(cause), body, brief)


def _result(line: Line, status: int, body: Json, error: Json | None) -> Json:
    response = {"status_code": status, "request_id": line.id, "body": body}
    return {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
