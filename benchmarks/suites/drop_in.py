"""Sash's kernel in other people's models: transformers, training and Longformer."""

from benchmarks.checkpoints import checkpoint
from benchmarks.race import Race
from benchmarks.suites.attention import SHAPES
from benchmarks.suites.common import LONG, peer_engine
from benchmarks.worker import Contender


def transformers(race: Race) -> None:
    rows: list[dict[str, object]] = []
    for dtype in ("float32", "bfloat16"):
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
    kinds = {"Sash": "sash", "Sliced SDPA": "sliced", "Masked SDPA": "sdpa", "Flex": "flex"}
    rows: list[dict[str, object]] = []
    for dtype in ("bfloat16", "float32"):
        contenders = [_trainer(name, kind, dtype) for name, kind in kinds.items()]
        for name, shape in SHAPES.items():
            if not shape.window:
                continue
            with race.heat():
                # The dense mask is far behind, and would take minutes more.
                run = race.run if dtype == "float32" else race.once
                medians = run(contenders[: 1 if race.alone else 2], shape._asdict())
                if not race.alone and name == next(iter(SHAPES)) and dtype == "float32":
                    medians |= race.once(contenders[2:], shape._asdict())
            times = {who: 1e3 * figures["seconds"] for who, figures in medians.items() if figures}
            peers = [time for who, time in times.items() if who != "Sash"]
            lead = {"Lead": min(peers) / times["Sash"]} if peers else {}
            rate = 3.5 * shape.flops / times["Sash"] / 1e6
            rows.append({"Shape": f"{name}, {dtype}", **times, **lead, "Sash GFLOP/s": rate})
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
