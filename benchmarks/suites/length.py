"""A model with only local layers, far past its receptive field."""

from benchmarks.checkpoints import with_layout
from benchmarks.race import Race
from benchmarks.worker import Contender


def run(race: Race) -> None:
    model = str(with_layout("gemma-3-270m", "L"))
    contenders = [
        Contender(name, "request:request", {"model": model, "reuse": reuse})
        for name, reuse in (("on", True), ("off", False))
    ]
    rows: list[dict[str, object]] = []
    for length in (10_000, 20_000, 100_000):
        with race.heat():  # a new process, so that its peak memory is this length's alone
            case = {"prompt_tokens": length, "new_tokens": 128}
            medians = race.run(contenders, case)
        rows.extend(
            {
                "Prompt": length,
                "Reuse": name,
                "First token, s": figures["prefill_seconds"],
                "Cache, MB": figures["kv_bytes"] / 1e6,
                "Process peak, MB": figures["peak_bytes"] / 1e6,
            }
            for name, figures in medians.items()
        )
    race.table("gemma-3-270m's shape with only local layers; its receptive field is 9,199", rows)
