"""A server in a child process on loopback, under clients that hold conversations."""

import asyncio
import base64
import io
import json
import random
import re
import socket
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, pairwise
from pathlib import Path

import httpx
from PIL import Image

from benchmarks.worker import Figures

_ACTION_WEIGHTS = {"continue": 7, "regenerate": 1, "edit": 1, "hang up": 1}
_TOKENS_BEFORE_HANGING_UP = 4


def start(command: list[str]) -> tuple[subprocess.Popen[bytes], str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)])
    url = f"http://127.0.0.1:{port}"
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return process, url
        time.sleep(0.5)
    raise RuntimeError(f"{command} did not start")


@dataclass
class _Tally:
    first: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    tokens: int = 0
    lost: int = 0
    prompt: int = 0
    cached: int = 0


def conversations(command: list[str]) -> Callable[..., Figures]:
    _, url = start(command)

    def measure(seed: int, **load: int) -> Figures:
        started, tally = time.perf_counter(), _Tally()
        asyncio.run(_wave(url, tally, seed, **load))
        figures = {
            "throughput": tally.tokens / (time.perf_counter() - started),
            "lost": tally.lost,
            "cached": tally.cached / tally.prompt,
        }
        for name, times in (("first", tally.first), ("gap", tally.gaps)):
            percentiles = statistics.quantiles(times, n=100, method="inclusive")
            figures |= {f"{name}_median": percentiles[49], f"{name}_p99": percentiles[98]}
        return figures

    measure(seed=-1, clients=2, documents=1, document_tokens=200, turns=2, reply_tokens=8)
    return measure


def photos(command: list[str]) -> Callable[..., Figures]:
    process, url = start(command)
    seeds = count()

    def ask(photo: bytes, question: str) -> float:
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"}
        parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        started = time.perf_counter()
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None, trust_env=False)
        if reply.raise_for_status().json()["usage"]["prompt_tokens"] < 256:
            raise AssertionError("the image was left out")
        return time.perf_counter() - started

    def measure() -> Figures:
        noise = Image.frombytes("RGB", (504, 378), random.Random(next(seeds)).randbytes(571_536))
        noise.resize((4032, 3024)).save(photo := io.BytesIO(), "JPEG", quality=90)
        first, second = (ask(photo.getvalue(), text) for text in ("What is it?", "Where is it?"))
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        return {"first": first, "second": second, "peak_bytes": 1024 * int(peak[0])}

    return measure


async def _wave(
    url: str,
    tally: _Tally,
    seed: int,
    clients: int,
    documents: int,
    document_tokens: int,
    turns: int,
    reply_tokens: int,
) -> None:
    def words(rng: random.Random, count: int) -> str:
        return " ".join(f"w{rng.randrange(10, 30_000)}" for _ in range(count))

    async def converse(client: int) -> None:
        rng = random.Random(f"{seed} {client}")
        document = words(random.Random(f"{seed}.{client % documents}"), document_tokens)
        messages = [{"role": "system", "content": document}]
        for action in [
            "continue",
            *rng.choices(list(_ACTION_WEIGHTS), list(_ACTION_WEIGHTS.values()), k=turns - 1),
        ]:
            if action in ("regenerate", "edit"):
                del messages[-1 if action == "regenerate" else -2 :]
            if action != "regenerate":
                messages.append({"role": "user", "content": words(rng, rng.randint(16, 32))})
            hang_up_after = _TOKENS_BEFORE_HANGING_UP if action == "hang up" else None
            reply = await _ask(http, tally, messages, reply_tokens, hang_up_after)
            messages.append({"role": "assistant", "content": reply})

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        await asyncio.gather(*map(converse, range(clients)))


async def _ask(
    http: httpx.AsyncClient, tally: _Tally, messages: object, count: int, hang_up_after: int | None
) -> str:
    body = {"messages": messages, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    times, words, usage = [time.perf_counter()], list[str](), None
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        async for line in response.aiter_lines():
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            usage = chunk.get("usage")
            for choice in chunk.get("choices", ()):
                new = (choice["delta"].get("content") or "").split()
                words += new
                times += [time.perf_counter()] * len(new)
            if hang_up_after and len(words) >= hang_up_after:
                break
    waits = [later - earlier for earlier, later in pairwise(times)]
    tally.first += waits[:1]
    tally.gaps += waits[1:]
    tally.tokens += len(words)
    if usage:
        tally.prompt += usage["prompt_tokens"]
        tally.cached += (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    hung_up = hang_up_after is not None and len(words) >= hang_up_after
    tally.lost += not hung_up and (not usage or usage["completion_tokens"] != count)
    return " ".join(words)
