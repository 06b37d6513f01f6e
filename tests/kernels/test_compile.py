"""What the interpreter cannot show: that the Triton kernels compile, and fit each GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sash.kernels.triton.tiles import TILES

# Shared memory for one block. An A100 has 163 KB, but the cards that run the same tiles have 99.
TARGETS = {80: 99 << 10, 90: 227 << 10}


def compiled_for(capability):
    script = Path(__file__).with_name("compile_ahead.py")
    done = subprocess.run(
        [sys.executable, script, str(capability), str(TARGETS[capability])],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_every_tile_compiles_and_fits():
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(compiled_for, TARGETS))
    for column, (kernels, limit) in enumerate(zip(reports, TARGETS.values(), strict=True)):
        # The smallest tile that there can be is too much for this case.
        usual = [kernel for kernel in kernels if kernel["case"] != ["float32 gradients", 512]]
        assert [
            kernel for kernel in (kernels if column else usual) if kernel["shared"] > limit
        ] == []
        assert [kernel for kernel in usual if kernel["stack"] > 256] == []  # no heavy spills
        assert {kernel["kernel"] for kernel in kernels} == {
            "_attend",
            "_merge_splits",
            "_prepare_heads",
            "_add_and_normalize",
            "_activate",
            "_grouped_product",
            "_choose",
            "_query_gradients",
            "_key_gradients",
        }
        assert {tuple(kernel["case"]) for kernel in kernels if kernel["case"]} == TILES.keys()
        for kernel in (kernel for kernel in kernels if kernel["case"]):
            regime, size = kernel["case"]
            assert tuple(kernel["tile"]) == TILES[regime, size][column][:3]
            # Float32 must not be rounded for the tensor cores, and 16 bits must use them.
            assert ("mma" in kernel["uses"]) == ("float32" not in regime), kernel
            main = "float32" not in regime and size <= 256
            assert ("wgmma" in kernel["uses"]) == (main and column == 1 and regime != "decode")
            if main and (column == 1 or regime not in ("dq", "dkv")):
                assert kernel["buffers"] >= 2, kernel
