"""Attention alone."""

import math
import statistics
from typing import NamedTuple

from benchmarks.race import Race
from benchmarks.suites.common import VLLM_ENVIRONMENT
from benchmarks.suites.rates import between_limits, limits, share_of_limit, with_spread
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


def against_peers(race: Race) -> None:
    vllm = Contender("vLLM", "attention:prefill", {"kind": "vllm"}, PEER_PYTHON, VLLM_ENVIRONMENT)
    flex = Contender("FlexAttention", "attention:prefill", {"kind": "flex"})
    sdpa = Contender("SDPA", "attention:prefill", {"kind": "sdpa"})
    prefill(race, "Prefill attention, ms", SHAPES, SASH, [vllm, flex, sdpa], repeats=1)
    prefill(race, "Other lengths, head sizes and groups, ms", OTHER_SHAPES, SASH, [vllm], repeats=1)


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
        turns = race.turns(between_limits(*contenders), shape._replace(tokens=16_400)._asdict())
        row: dict[str, object] = {"Shape": name}
        for who in (contender.name for contender in contenders):
            rates = [turn["bytes_per_second"] for turn in turns[who]]
            share = share_of_limit(turns, rates, "bytes_per_second")
            row[who] = f"{with_spread([rate / 1e9 for rate in rates])} ({share})"
        # Each query head of a group spends two operations on every two bytes.
        flops = statistics.median(limits(turns, "flops_per_second"))
        rows.append(row | {"Arithmetic allows": flops / 1e9 * shape.key_heads / shape.heads})
    race.table("Decode attention at 16,400 tokens, GB/s of visible keys and values", rows)
