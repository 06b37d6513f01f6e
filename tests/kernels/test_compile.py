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
        assert [kernel for kernel in kernels if kernel["shared"] > limit] == []
        assert [kernel for kernel in kernels if kernel["stack"] > 256] == []  # no heavy spills
        names = {kernel["kernel"] for kernel in kernels}
        assert names == {
            "_attend",
            "_merge_splits",
            "_norm_rope_store",
            "_normalize",
            "_activate",
            "_query_gradients",
            "_key_gradients",
        }
        by_row = {tuple(kernel["case"]): kernel for kernel in kernels if kernel["case"]}
        assert by_row.keys() == TILES.keys()
        for (regime, size), kernel in by_row.items():
            tile = TILES[regime, size][column]
            assert tuple(kernel["tile"]) == tile
            # Float32 must not be rounded for the tensor cores, and 16 bits must use them.
            assert ("mma" in kernel["uses"]) == (regime != "float32")
            assert ("wgmma" in kernel["uses"]) == (
                column == 1 and regime != "float32" and tile.rows >= 64
            )
