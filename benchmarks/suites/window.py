"""What the window buys: one set of weights under four layouts."""

from benchmarks.checkpoints import checkpoint
from benchmarks.race import Race
from benchmarks.suites.common import LONG, engine

LAYOUTS = {"Full": "G", "1:1": "LG", "5:1": "LLLLLG", "All local": "L"}


def run(race: Race) -> None:
    model, rows = checkpoint("gemma-3-270m"), list[dict[str, object]]()
    contenders = [engine(name, "sash", model, pattern=p) for name, p in LAYOUTS.items()]
    for length in (2048, 8192, LONG):
        results = race.once(contenders, {"prompt_tokens": length, "new_tokens": 48})
        for name, figures in results.items():
            rows.append({"Tokens": length, "Layout": name})
            rows[-1] |= {f"{p.title()}, tokens/s": figures[p] for p in ("prefill", "decode")}
            rows[-1]["Cache, MB"] = figures["kv_bytes"] / 1e6
    race.table("gemma-3-270m's shape under four layouts, W = 512", rows)
