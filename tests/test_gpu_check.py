import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "benchmarks" / "gpu_check.py"


def test_each_stage_runs_to_its_end_on_the_cpu(tmp_path):
    command = [sys.executable, SCRIPT, "--small", "--results", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    endings = {"correctness": " passed", "sweep": '("dkv", 512): (Tile(', "race": "| Lead |"}
    for stage, ending in endings.items():
        assert ending in (tmp_path / f"{stage}.txt").read_text()
