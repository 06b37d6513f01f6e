"""Checks, tunes and races the GPU path: python3 benchmarks/gpu_check.py [STAGE ...]

It runs from the source with the Python at hand, and needs no build, install or network. Each stage
has its own process and time limit, writes its file as it goes, and runs even if another failed.
"""

import argparse
import os
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen, run

ROOT = Path(__file__).resolve().parent.parent
STAGES = ("correctness", "sweep", "race")
STAGE_SECONDS = 470

# Those that need no more than torch, Triton, transformers and the test runner.
_TESTS = """kernels/test_tiles.py engine/test_gpu.py kernels/test_layer.py kernels/test_sampling.py
    kernels/test_attention.py kernels/test_pages.py kernels/test_patterns.py model/test_families.py
    engine/test_batching.py engine/test_reuse.py engine/test_sampling.py engine/test_streaming.py
    encoder/test_encoder_families.py vision/test_towers.py cache hf""".split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--small", action="store_true", help="tiny cases on the CPU, to try it")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}")

    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1")
    if options.small:
        os.environ.update(SASH_KERNEL="triton", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    else:
        probe = "import sash.kernels.devices as p; p.engine_kernels(p.choose_device('cuda'))"
        if (done := run([sys.executable, "-c", probe], capture_output=True)).returncode:
            sys.exit(done.stderr.decode().splitlines()[-1])
    options.results.mkdir(parents=True, exist_ok=True)
    failed = [
        stage
        for stage in options.stages or STAGES
        if not _passes(_command(stage, options.small), options.results / f"{stage}.txt")
    ]
    print(f"The results are in {options.results}.")
    sys.exit(f"Failed or ran out of time: {', '.join(failed)}" if failed else 0)


def _command(stage: str, small: bool) -> list[str]:
    if stage != "correctness":
        return ["-m", f"benchmarks.gpu.{stage}", *["--small"] * small]
    # Many at a time, since they mostly wait for the compiler.
    workers = 0 if small else min(12, len(os.sched_getaffinity(0)))
    chosen = "triton and decode-64" if small else "triton"
    flags = ["-q", "--tb=short", "-p", "xdist.plugin", "-n", str(workers), "-k", chosen]
    return ["-m", "pytest", *flags, "-p", "no:cacheprovider", *(f"tests/{t}" for t in _TESTS)]


def _passes(arguments: list[str], results: Path) -> bool:
    # Interrupted before it is killed, so that pytest reports the failures so far.
    limit = ["timeout", "--signal=INT", "--kill-after=15", str(STAGE_SECONDS - 15)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with Popen(["tee", results], stdin=PIPE) as tee:
        command = [*limit, sys.executable, *arguments]
        stage = Popen(command, cwd=ROOT, env=environment, stdout=tee.stdin, stderr=STDOUT)
        try:
            return stage.wait() == 0
        finally:
            stage.terminate()  # after Ctrl-C. `timeout` passes it on to the stage's processes


if __name__ == "__main__":
    main()
