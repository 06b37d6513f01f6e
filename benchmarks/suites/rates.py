"""Rates of whole models: with their spread, the lead, and the share of what the machine allows."""

from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.race import Race, Turns
from benchmarks.suites.common import LIMITS
from benchmarks.worker import Contender
from sash.model.spec import ModelSpec

_LIMITS_AFTER = replace(LIMITS, name="machine, after")


def between_limits(*contenders: Contender) -> list[Contender]:
    """The machine's speed drifts, so it is measured just before these turns and just after."""
    return [LIMITS, *contenders, _LIMITS_AFTER]


def limits(turns: Turns, key: str) -> list[float]:
    """For each round, the higher of its two measurements."""
    pairs = zip(turns[LIMITS.name], turns[_LIMITS_AFTER.name], strict=False)
    return [max(before[key], after[key]) for before, after in pairs]


def share_of_limit(turns: Turns, rates: list[float], key: str) -> str:
    shares = (rate / limit for rate, limit in zip(rates, limits(turns, key), strict=False))
    return f"{median(shares):.0%}"


def with_spread(values: list[float]) -> str:
    """The median, and half the range."""
    middle = median(values)
    text = f"{middle:,.{int(middle < 100)}f}"
    return f"{text} ±{(max(values) - min(values)) / 2 / middle:.0%}" if values[1:] else text


def rates_row(phase: str, turns: Turns) -> dict[str, object]:
    rates = {
        name: [turn[phase] for turn in values]
        for name, values in turns.items()
        if phase in values[0]
    }
    row: dict[str, object] = {name: with_spread(values) for name, values in rates.items()}
    if peers := [median(values) for name, values in rates.items() if name != "Sash"]:
        row["Lead"] = median(rates["Sash"]) / max(peers)
    return row


def share_of_bandwidth(race: Race, model: Path | str, length: int) -> str:
    """Of decode: the median, and half the range between the quartiles."""
    # OpenMP's threads read the memory, and must then leave the cores to Sash's.
    environment = {"OMP_WAIT_POLICY": "passive"}
    name = f"{model}, {length}"
    contender = Contender(
        name, "limits:decode_share", {"model": str(model)}, environment=environment
    )
    figures = race.once([contender], {"prompt_tokens": length, "new_tokens": 60})[name]
    return f"{figures['share']:.0%} ±{figures['spread']:.0%}"


def share_of_arithmetic(turns: Turns, spec: ModelSpec, length: int) -> str:
    """Counts only the operations that the cone leaves."""
    products = spec.vocabulary * spec.hidden_size
    for index, rows in enumerate(spec.topology.cone(length, length - 1)):
        layer, (for_queries, for_keys) = spec.layers[index], spec.layer_weights(index)
        pairs = layer.window.pairs(length) - layer.window.pairs(rows.queries)
        products += for_queries * (length - rows.queries) + for_keys * (length - rows.writes)
        products += 2 * pairs * layer.heads * layer.head_size
    rates = [2 * products / length * turn["prefill"] for turn in turns["Sash"]]
    return share_of_limit(turns, rates, "flops_per_second")
