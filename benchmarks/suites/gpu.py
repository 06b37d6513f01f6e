"""The GPU path beside the kernels that torch has, and beside transformers."""

from benchmarks.checkpoints import checkpoint
from benchmarks.race import Race
from benchmarks.suites.attention import SHAPES, prefill
from benchmarks.worker import Contender

DEVICE = {"device": "cuda"}
TOKENS = 16_384
MODEL, PROMPT = "mistral-7b", 32_700


def attention(race: Race) -> None:
    kinds = {"Sash": "sash", "FlexAttention": "flex", "FlashAttention": "flash", "cuDNN": "cudnn"}
    sash, *peers = (
        Contender(name, "attention:prefill", {"kind": kind, **DEVICE})
        for name, kind in kinds.items()
    )
    shapes = {name: shape._replace(tokens=TOKENS) for name, shape in SHAPES.items()}
    prefill(race, "Prefill attention on the GPU, ms", shapes, sash, peers, repeats=2)


def decode(race: Race) -> None:
    contenders = [
        Contender("Sash", "attention:decode", {"sequences": 64, **DEVICE}),
        Contender("Memory", "limits:gpu"),
    ]
    rows: list[dict[str, object]] = []
    for name, shape in SHAPES.items():
        medians = race.run(contenders, shape._replace(tokens=TOKENS + 16)._asdict(), repeats=2)
        rate, limit = (medians[who.name]["bytes_per_second"] / 1e9 for who in contenders)
        rows.append({"Shape": name, "Sash": rate, "Memory": limit, "Share": f"{rate / limit:.0%}"})
    race.table("Decode attention on the GPU at batch 64, GB/s of visible keys and values", rows)


def model(race: Race) -> None:
    arguments = {"model": str(checkpoint(MODEL)), "positions": 0, **DEVICE}
    contenders = [Contender("Sash", "engines:engine", {"kind": "sash", **arguments})]
    if not race.alone:
        peer = {"kind": "transformers", **arguments}
        contenders.append(Contender("transformers", "engines:engine", peer))
    medians = race.run(contenders, {"prompt_tokens": PROMPT, "new_tokens": 64})
    rows: list[dict[str, object]] = [
        {"Engine": name, "Prefill": figures["prefill"], "Decode": figures["decode"]}
        for name, figures in medians.items()
    ]
    rows[0]["Cache, MB"] = medians["Sash"]["kv_bytes"] / 1e6
    race.table(f"{MODEL}'s shape on the GPU with {PROMPT:,} prompt tokens, tokens a second", rows)
