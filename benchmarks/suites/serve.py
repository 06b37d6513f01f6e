"""The server: under load beside vLLM's, and under an evaluation harness beside transformers."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.checkpoints import with_words
from benchmarks.race import Race
from benchmarks.suites.common import VLLM_ENVIRONMENT
from benchmarks.worker import PEER_PYTHON, Contender
from sash.checkpoint.open import open_checkpoint
from sash.kernels.paths import available_paths

LOAD = {"clients": 32, "documents": 4, "document_tokens": 2048, "turns": 4, "reply_tokens": 32}
WAVES = 7
CACHE_BYTES = 640 << 20  # under a third of vLLM's, so that it fills within the run
SASH = [str(Path(sys.executable).with_name("sash")), "serve"]


def load(race: Race) -> None:
    model = str(with_words("gemma-3-270m"))
    command = [*SASH, model, "--device", "cpu", "--no-speculate", "--kv-budget", str(CACHE_BYTES)]
    sash = Contender("Sash", "server:conversations", {"command": command, "sash": True})
    dtypes = ["bfloat16"] if "avx512_bf16" in available_paths() else ["float32", "bfloat16"]
    vllm = [PEER_PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    vllm += ["--max-model-len", "4096", "--enable-prompt-tokens-details", "--dtype"]
    peers = [
        Contender(
            f"vLLM, {dtype}",
            "server:conversations",
            {"command": [*vllm, dtype], "sash": False},
            environment=VLLM_ENVIRONMENT,
        )
        for dtype in ([] if race.alone else dtypes)
    ]
    # Each wave has new documents. Sash goes on alone, until its cache has long been full.
    waves = [race.once([sash, *peers], LOAD | {"seed": 0})]
    waves += [race.once([sash], LOAD | {"seed": seed}) for seed in range(1, WAVES)]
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
        for name, figures in waves[0].items()
    ]
    race.table(f"{LOAD['clients']} clients in conversation", rows)
    rows = [
        {
            "Wave": index + 1,
            "Tokens/s": figures["throughput"],
            "Resident, MB": figures["resident"] / 1e6,
            "Cache, MB": figures["cache"] / 1e6,
            "Unaccounted bytes": int(figures["unaccounted"]),
            "Left open": int(figures["open"]),
            "Lost": figures["lost"],
        }
        for index, figures in enumerate(wave["Sash"] for wave in waves)
    ]
    race.table("Sash after each wave", rows)


def harness(race: Race) -> None:
    """lm-evaluation-harness on tasks cut from the example text, one for each kind of request."""
    # Imported late: a GPU machine may lack its dependencies.
    from benchmarks.contenders.server import start

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    server, url = start([*SASH, name, "--dtype", "float32"])
    model = open_checkpoint(name).source.folder
    runs = {
        "Sash": [
            "local-completions",
            f"model={name},tokenizer={model},base_url={url}/v1/completions,max_length=2049",
        ],
        "transformers": ["hf", f"pretrained={model},dtype=float32,max_length=2048"],
    }
    rows: dict[str, dict[str, object]] = {}
    try:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            tasks = _write_tasks(folder)
            for who, (kind, arguments) in runs.items():
                command = [PEER_PYTHON, "-m", "lm_eval", "--model", kind, "--model_args", arguments]
                command += ["--include_path", temporary, "--tasks", ",".join(tasks)]
                command += [
                    "--batch_size",
                    "4",
                    "--device",
                    "cpu",
                    "--output_path",
                    f"{folder}/{who}",
                ]
                environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": temporary}
                subprocess.run(command, check=True, env=environment, stdout=sys.stderr)
                (saved,) = (folder / who).rglob("results*.json")
                for task, scores in json.loads(saved.read_text())["results"].items():
                    for key, score in scores.items():
                        if key.endswith(",none") and "stderr" not in key:
                            label = f"{task}: {key.removesuffix(',none')}"
                            rows.setdefault(label, {"Score": label})[who] = f"{score:.7g}"
    finally:
        server.terminate()
        server.wait()
    race.table("lm-evaluation-harness, SmolLM2-135M-Instruct in float32", list(rows.values()))


def _write_tasks(folder: Path) -> list[str]:
    text = (Path(__file__).parents[2] / "examples" / "sash-windows.txt").read_text()
    rng, words = random.Random(0), text.split()
    spots = [at for at in range(30, len(words) - 3) if words[at].isalpha()]
    with (folder / "cases.jsonl").open("w") as file:
        for at in rng.sample(spots, 40):
            endings = [" ".join(words[start : start + 2]) for start in (at, *rng.sample(spots, 3))]
            case = {"context": " ".join(words[at - 30 : at]), "word": words[at], "endings": endings}
            print(json.dumps(case), file=file)
    kinds = {
        "choice": (
            "multiple_choice",
            ["acc", "acc_norm"],
            {"doc_to_target": 0, "doc_to_choice": "endings"},
        ),
        "word": ("loglikelihood", ["perplexity", "acc"], {"doc_to_target": " {{word}}"}),
        "text": ("loglikelihood_rolling", ["bits_per_byte"], {"doc_to_target": "context"}),
        "write": (
            "generate_until",
            ["exact_match"],
            {
                "doc_to_target": " {{word}}",
                "generation_kwargs": {"until": ["\n"], "max_gen_toks": 1, "do_sample": False},
            },
        ),
    }
    for name, (output_type, metrics, rest) in kinds.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "cases.jsonl")}},
            "test_split": "test",
            "output_type": output_type,
            "doc_to_text": "context",
            "metric_list": [{"metric": metric} for metric in metrics],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | rest))
    return list(kinds)
