"""A transformers model with Sash's kernel and cache, beside the stock one."""

from benchmarks.checkpoints import checkpoint
from benchmarks.race import Race
from benchmarks.suites.common import TORCH_DTYPE, engine

PROMPT = 8192


def run(race: Race) -> None:
    model, options = checkpoint("gemma-3-270m"), {"dtype": TORCH_DTYPE, "chunked": False}
    contenders = [engine("With Sash", "transformers", model, drop_in=True, **options)]
    contenders += [] if race.alone else [engine("Stock", "transformers", model, **options)]
    results = race.run(contenders, {"prompt_tokens": PROMPT, "new_tokens": 32})
    rows: list[dict[str, object]] = [
        {"Model": name, "Prefill": x["prefill"], "Decode": x["decode"], "MB": x["peak_bytes"] / 1e6}
        for name, x in results.items()
    ]
    race.table(f"gemma-3-270m in transformers at {PROMPT:,} tokens, tokens a second", rows)
