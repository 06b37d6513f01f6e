"""An edited prompt, and many sequences at once."""

from benchmarks.checkpoints import SHAPES, checkpoint
from benchmarks.gguf_files import ensure_gguf
from benchmarks.race import Race
from benchmarks.suites.common import LONG, peer_engine, peers, sash_engine
from benchmarks.suites.rates import rates_row
from sash.model.config import read_spec

MODEL = "gemma-3-270m"
EDIT, SEQUENCES = 300, 16


def edit(race: Race) -> None:
    kinds = {"Sash": "sash"} if race.alone else {"Sash": "sash", "vLLM": "vllm"}
    field = [peer_engine(name, kind, checkpoint(MODEL), reuse=True) for name, kind in kinds.items()]
    medians = race.run(field, {"prompt_tokens": LONG, "new_tokens": 2, "edit": EDIT})
    rows: list[dict[str, object]] = [
        {"Engine": name, "Cold, s": LONG / figures["prefill"], "Edited, s": figures["edit_seconds"]}
        for name, figures in medians.items()
    ]
    layers = read_spec(SHAPES[MODEL]).layers
    rows[0]["Retained, MB"] = medians["Sash"]["retained_bytes"] / 1e6
    rows[0]["Full length, MB"] = sum(4 * LONG * n.key_heads * n.head_size for n in layers) / 1e6
    race.table(f"First token of a {LONG:,}-token prompt, edited {EDIT} before its end", rows)


def batch(race: Race) -> None:
    field = [sash_engine(checkpoint(MODEL))]
    if not race.alone:
        ensure_gguf(MODEL)
        field += peers(checkpoint(MODEL), SEQUENCES)
    case = {"prompt_tokens": 32, "new_tokens": 48, "sequences": SEQUENCES}
    row = rates_row("decode", race.turns(field, case))
    race.table(f"Decode of {SEQUENCES} sequences together, tokens a second", [row])
