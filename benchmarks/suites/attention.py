"""Attention alone."""

import math
import statistics
from typing import NamedTuple

from benchmarks.race import Race
from benchmarks.suites.common import LIMITS, VLLM_ENVIRONMENT
from benchmarks.worker import PEER_PYTHON, Contender
from sash import Window


class Shape(NamedTuple):
    heads: int
    key_heads: int
    size: int
    window: int | None
    tokens: int = 8192

    def __str__(self) -> str:
        return f"{self.heads}/{self.key_heads} x {self.size}, {self.window or 'none'}"

    @property
    def flops(self) -> int:
        """Counts only the query-key pairs inside the window."""
        return 4 * self.size * self.heads * Window.of(self.window).pairs(self.tokens)


SHAPES = {
    "Gemma 3 1B local": Shape(4, 1, 256, 512),
    "Gemma 3 4B local": Shape(8, 4, 256, 1024),
    "Mistral 7B": Shape(32, 8, 128, 4096),
    "gpt-oss local": Shape(64, 8, 64, 128),
    "Gemma 3 1B global": Shape(4, 1, 256, None),
}
OTHER_SHAPES = {
    "Gemma 3 1B local, short": Shape(4, 1, 256, 512, 700),
    "Gemma 3 1B local, long": Shape(4, 1, 256, 512, 32_768),
    "GPT-Neo local": Shape(12, 12, 64, 256, 2048),
    "SmolLM2": Shape(9, 3, 64, None, 3000),
    "Phi-3 mini": Shape(32, 32, 96, 2047, 4096),
    "StarCoder2 3B": Shape(24, 2, 128, 4096, 5000),
    "Gemma 4 E2B global": Shape(8, 1, 512, None, 4096),
}

SASH = Contender("Sash", "attention:prefill", {"kind": "sash"})


def against_torch(race: Race) -> None:
    peers = [
        Contender("FlexAttention", "attention:prefill", {"kind": "flex"}),
        Contender("SDPA", "attention:prefill", {"kind": "sdpa"}),
    ]
    prefill(race, "Prefill attention beside PyTorch, ms", SHAPES, SASH, peers, repeats=1)


def against_vllm(race: Race) -> None:
    peers = [
        Contender("vLLM", "attention:prefill", {"kind": "vllm"}, PEER_PYTHON, VLLM_ENVIRONMENT)
    ]
    prefill(race, "Prefill attention beside vLLM's kernel, ms", SHAPES, SASH, peers, repeats=3)
    prefill(race, "Other lengths, head sizes and groups, ms", OTHER_SHAPES, SASH, peers, repeats=3)


def prefill(
    race: Race,
    title: str,
    shapes: dict[str, Shape],
    sash: Contender,
    peers: list[Contender],
    repeats: int,
) -> None:
    peers = [] if race.alone else peers
    rows: list[dict[str, object]] = []
    leads = []
    for name, shape in shapes.items():
        medians = race.run([sash, *peers], shape._asdict(), repeats)
        times = {who: 1e3 * figures["seconds"] for who, figures in medians.items() if figures}
        row = {"Shape": f"{name} ({shape})", "Tokens": shape.tokens, **times}
        row["Sash GFLOP/s"] = shape.flops / times["Sash"] / 1e6
        if peers:
            leads.append(min(times.get(peer.name, math.inf) for peer in peers) / times["Sash"])
            row["Lead"] = leads[-1]
        rows.append(row)
    if leads:
        rows.append({"Shape": "Geometric mean", "Lead": statistics.geometric_mean(leads)})
    race.table(title, rows)


def growth(race: Race) -> None:
    rows: list[dict[str, object]] = []
    for name, shape in SHAPES.items():
        if shape.window:
            longer = shape._replace(tokens=10 * shape.tokens)
            short, long = (
                race.run([SASH], s._asdict())["Sash"]["seconds"] for s in (shape, longer)
            )
            rows.append(
                {
                    "Shape": name,
                    "8,192 tokens": 1e3 * short,
                    "81,920 tokens": 1e3 * long,
                    "Time grows": long / short,
                    "Pairs grow": longer.flops / shape.flops,
                }
            )
    race.table("Ten times the tokens, ms", rows)


def decode(race: Race) -> None:
    contenders = [
        Contender("One sequence", "attention:decode", {"sequences": 1}),
        Contender("Eight", "attention:decode", {"sequences": 8}),
    ]
    rows: list[dict[str, object]] = []
    for name, shape in SHAPES.items():
        medians = race.run(
            [*contenders, LIMITS], shape._replace(tokens=16_400)._asdict(), repeats=2
        )
        machine = medians.pop("machine")
        memory = machine["bytes_per_second"] / 1e9
        row: dict[str, object] = {"Shape": name}
        for who, figures in medians.items():
            rate = figures["bytes_per_second"] / 1e9
            row[who] = f"{rate:.1f} ({rate / memory:.0%})"
        # Each query head of a group spends two operations on every two bytes.
        arithmetic = machine["flops_per_second"] / 1e9 * shape.key_heads / shape.heads
        rows.append(row | {"Memory allows": memory, "Arithmetic allows": arithmetic})
    race.table("Decode attention at 16,400 tokens, GB/s of visible keys and values", rows)
