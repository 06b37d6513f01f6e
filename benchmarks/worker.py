"""A contender in a process of its own, since the peers live in other environments.

Requests and answers are lines of JSON. Between its turns a worker is stopped, so that its idle
threads cannot take a core from the one being timed.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

HOME = Path(os.environ.get("SASH_BENCH_HOME", "~/.cache/sash-bench")).expanduser()
RESULTS = Path(os.environ.get("SASH_BENCH_RESULTS", HOME / "results"))
LLAMA, OPENVINO = HOME / "llama", HOME / "openvino/bin"
CORES = len(os.sched_getaffinity(0))

Figures = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    name: str
    setup: str  # module:function under benchmarks.contenders
    arguments: Figures = field(default_factory=dict)
    python: str = sys.executable
    environment: dict[str, str] = field(default_factory=dict)


class Worker:
    def __init__(self, contender: Contender) -> None:
        self._name = contender.name
        arguments = contender.setup, json.dumps(contender.arguments)
        with (RESULTS / "workers.log").open("a") as log:
            self._process = subprocess.Popen(
                [contender.python, "-m", __name__, *arguments],
                cwd=Path(__file__).parent.parent,
                env=os.environ | contender.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self._answer("to start")

    def ask(self, request: Figures) -> Figures:
        os.killpg(self._process.pid, signal.SIGCONT)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer(f"on {request}")

    def _answer(self, occasion: str) -> Figures:
        assert self._process.stdout
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"{self._name} failed {occasion}; see {RESULTS / 'workers.log'}")
        os.killpg(self._process.pid, signal.SIGSTOP)
        figures: Figures = json.loads(answer)
        return figures

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def serve(setup: str, arguments: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the contender prints goes to the log
    measure = resolve_name(f"benchmarks.contenders.{setup}")(**json.loads(arguments))
    print("{}", file=answers, flush=True)
    for request in sys.stdin:
        print(json.dumps(measure(**json.loads(request))), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
