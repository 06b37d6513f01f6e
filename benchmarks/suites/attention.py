"""Attention alone."""

from itertools import product
from typing import NamedTuple

from benchmarks.race import Race
from benchmarks.suites.common import VLLM_ENVIRONMENT, VLLM_PYTHON, reader
from benchmarks.worker import Contender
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
# With the number of queries.
SHORT_CALLS = [
    (1, Shape(1, 1, 16, None, 1)),
    (1, Shape(4, 4, 64, None, 16)),
    (1, Shape(8, 8, 64, None, 256)),
    (1, Shape(32, 8, 128, None, 4096)),
    (16, Shape(8, 2, 64, 4, 16)),
    (128, Shape(12, 12, 64, None, 128)),
]


def run(race: Race) -> None:
    for part in (_prefill, _decode):
        with race.heat():
            part(race)


def _prefill(race: Race) -> None:
    kinds = {"Sash": "sash", "FlexAttention": "flex", "SDPA": "sdpa"}
    contenders = [Contender(who, "attention:prefill", {"kind": k}) for who, k in kinds.items()]
    if VLLM_PYTHON:
        vllm = "vLLM", "attention:prefill", {"kind": "vllm"}, VLLM_PYTHON, VLLM_ENVIRONMENT
        contenders.append(Contender(*vllm))
    rows: list[dict[str, object]] = []
    for name, shape in race.chosen(SHAPES.items()):
        medians = race.run(contenders[:1] if race.alone else contenders, shape._asdict())
        times = {who: 1e3 * figures["seconds"] for who, figures in medians.items() if figures}
        rows.append({"Shape": f"{name} ({shape})", **times})
        if peers := [ms for who, ms in times.items() if who != "Sash"]:
            rows[-1]["Lead"] = min(peers) / times["Sash"]
    race.table("Prefill attention in bfloat16, ms", rows)

    rows, contender = [], Contender("short", "attention:short_calls")
    for (queries, shape), dtype in product(race.chosen(SHORT_CALLS), ("float32", "bfloat16")):
        case = shape._asdict() | {"queries": queries, "dtype": dtype}
        row = {"Shape": str(shape), "Queries": queries, "Keys": shape.tokens, "Type": dtype}
        rows.append(row | race.once([contender], case)["short"])
    race.table("Short calls, in microseconds", rows)


def _decode(race: Race) -> None:
    cases = {
        f"{dtype}, {count}": (count, dtype) for dtype in ("bfloat16", "int8") for count in (1, 8)
    }
    contenders = [
        reader(name, "attention_share", sequences=n, dtype=d) for name, (n, d) in cases.items()
    ]
    rows: list[dict[str, object]] = []
    for name, shape in race.chosen(SHAPES.items()):
        shares = race.once(contenders, shape._replace(tokens=16_400)._asdict())
        rows.append({"Shape": name} | {case: f"{x['share']:.0%}" for case, x in shares.items()})
    race.table("Decode attention's share of the bandwidth, by the cache's type and the batch", rows)
