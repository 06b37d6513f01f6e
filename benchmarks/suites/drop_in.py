"""Sash's kernel in other people's models: transformers, training and Longformer."""

from statistics import median

from benchmarks.checkpoints import checkpoint
from benchmarks.race import Race
from benchmarks.suites.attention import SHAPES
from benchmarks.suites.common import LONG, peer_engine
from benchmarks.suites.rates import between_limits, share_of_limit, with_spread
from benchmarks.worker import Contender


def transformers(race: Race) -> None:
    rows: list[dict[str, object]] = []
    for dtype in race.chosen(["float32", "bfloat16"]):
        contenders = [
            peer_engine(
                name,
                "transformers",
                checkpoint("gemma-3-270m"),
                dtype=dtype,
                chunked=False,
                drop_in=enabled,
            )
            for name, enabled in (("With Sash", True), ("Stock", False))[: 1 if race.alone else 2]
        ]
        with race.heat():
            medians = race.once(contenders, {"prompt_tokens": LONG, "new_tokens": 32})
        rows += [
            {
                "Model": f"{name}, {dtype}",
                "Prefill": figures["prefill"],
                "Decode": figures["decode"],
                "Peak, MB": figures["peak_bytes"] / 1e6,
            }
            for name, figures in medians.items()
        ]
    race.table(f"gemma-3-270m in transformers at {LONG:,} tokens, tokens a second", rows)


def training(race: Race) -> None:
    """In float32. In bfloat16, a lead would mostly show how slow torch's backward pass is."""
    contenders = between_limits(_trainer("Sash", "sash", "float32"))
    if not race.alone:
        contenders.append(_trainer("Sliced SDPA", "sliced", "float32"))
    rows: list[dict[str, object]] = []
    for name, shape in race.chosen(SHAPES.items()):
        if shape.window:
            turns = race.turns(contenders, shape._asdict())
            times = {
                who: [1e3 * turn["seconds"] for turn in turns[who]]
                for who in turns
                if "seconds" in turns[who][0]
            }
            rows.append({"Shape": name} | {who: with_spread(ms) for who, ms in times.items()})
            if not race.alone:
                rows[-1]["Lead"] = median(times["Sliced SDPA"]) / median(times["Sash"])
            # Forward and backward are seven products, where forward alone is two.
            rates = [3.5e3 * shape.flops / ms for ms in times["Sash"]]
            rows[-1]["Share of limit"] = share_of_limit(turns, rates, "float32_flops_per_second")
    race.table("Forward and backward at 8,192 tokens, ms", rows)


def training_memory(race: Race) -> None:
    rows: list[dict[str, object]] = []
    for tokens in (8192, 16_384, 32_768, 65_536):
        with race.heat():
            shape = SHAPES["Gemma 3 1B local"]._replace(tokens=tokens)
            figures = race.once([_trainer("Sash", "sash", "bfloat16")], shape._asdict())["Sash"]
        rows.append({"Tokens": tokens, "Peak, MB": figures["peak_bytes"] / 1e6})
    race.table("Gemma 3 1B local, forward and backward, with its tensors", rows)


def _trainer(name: str, kind: str, dtype: str) -> Contender:
    return Contender(name, "training:step", {"kind": kind, "dtype": dtype})


def longformer(race: Race) -> None:
    contenders = [
        Contender(name, "training:longformer", {"kind": name.lower()})
        for name in ("Sash", "transformers")
    ]
    medians = race.run(contenders, {"tokens": 4096, "global_tokens": 16})
    row: dict[str, object] = {name: 1e3 * figures["seconds"] for name, figures in medians.items()}
    row["Lead"] = medians["transformers"]["seconds"] / medians["Sash"]["seconds"]
    row["Projections, in both"] = 1e3 * medians["Sash"]["projections"]
    race.table("Longformer-base's self-attention at 4,096 tokens, 16 of them global, ms", [row])
