"""The server under load, beside vLLM's."""

from benchmarks.checkpoints import with_words
from benchmarks.race import Race
from benchmarks.suites.common import SASH, TORCH_DTYPE, VLLM_ENVIRONMENT, VLLM_PYTHON
from benchmarks.worker import Contender

LOAD = {"clients": 32, "documents": 4, "document_tokens": 2048, "turns": 4, "reply_tokens": 32}


def run(race: Race) -> None:
    model = str(with_words("gemma-3-270m"))
    commands = {"Sash": [SASH, "serve", model, "--device", "cpu", "--no-speculate"]}
    if VLLM_PYTHON and not race.alone:
        commands["vLLM"] = [
            *(VLLM_PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", model),
            *("--max-model-len", "4096", "--enable-prompt-tokens-details", "--dtype", TORCH_DTYPE),
        ]
    contenders = [
        Contender(name, "server:conversations", {"command": words}, environment=VLLM_ENVIRONMENT)
        for name, words in commands.items()
    ]
    rows: list[dict[str, object]] = [
        {
            "Server": name,
            "Tokens/s": figures["throughput"],
            "First token, s": figures["first_median"],
            "p99": figures["first_p99"],
            "Between tokens, ms": 1e3 * figures["gap_median"],
            "p99, ms": 1e3 * figures["gap_p99"],
            "Cached": f"{figures['cached']:.0%}",
            "Lost": figures["lost"],
        }
        for name, figures in race.once(contenders, LOAD | {"seed": 0}).items()
    ]
    race.table(f"{LOAD['clients']} clients in conversation", rows)
