"""What the window buys: one set of weights under four layouts."""

from benchmarks.checkpoints import with_layout
from benchmarks.race import Race
from benchmarks.worker import Contender

LAYOUTS = {"Full": "G", "1:1": "LG", "5:1": "LLLLLG", "All local": "L"}


def run(race: Race) -> None:
    contenders = [
        Contender(name, "request:request", {"model": str(with_layout("gemma-3-270m", pattern))})
        for name, pattern in LAYOUTS.items()
    ]
    rows: list[dict[str, object]] = []
    for length in (2048, 8192, 32_700):
        for name, figures in race.run(
            contenders, {"prompt_tokens": length, "new_tokens": 48}
        ).items():
            rows.append(
                {
                    "Tokens": length,
                    "Layout": name,
                    "Prefill, tokens/s": length / figures["prefill_seconds"],
                    "Decode, tokens/s": 47 / figures["decode_seconds"],
                    "Cache, MB": figures["kv_bytes"] / 1e6,
                }
            )
    race.table("gemma-3-270m's shape under four layouts, W = 512", rows)
