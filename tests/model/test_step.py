"""The decoder on flat batches, and on layouts that no supported family has."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

import sash
from sash.cache.paged import PagedCache
from sash.engine.runner import Runner
from sash.model.checkpoint import Checkpoint
from sash.model.load import load_decoder
from sash.model.source import Source
from sash.model.step import Piece
from support import token_ids


def test_sequences_that_share_steps_get_the_bits_they_get_alone(native_path, tiny):
    runner = sash.LLM(tiny("gemma3_text"))._runner
    prompts = [token_ids(length, seed=length) for length in (1, 3, 8, 9, 17, 300)]
    alone = []
    for prompt in prompts:
        with runner.open(len(prompt), len(prompt) - 1, len(prompt)) as run:
            alone += run.prefill(prompt, None)

    together = {}
    with ExitStack() as stack:
        cones = [runner.decoder.spec.topology.cone(len(p), len(p) - 1) for p in prompts]
        leases = [stack.enter_context(runner.cache.lease(cone, [0, 0])) for cone in cones]
        for step in range(60):
            # Each joins at its own step and goes at its own pace.
            pieces = {}
            for i, (prompt, cone, lease) in enumerate(zip(prompts, cones, leases, strict=True)):
                start = (step - i) * (i + 1)
                if 0 <= start < len(prompt):
                    pieces[i] = Piece(prompt[start : start + i + 1], start, cone, lease.tables)
                    lease.grow(pieces[i].stop)
            if pieces:
                step = runner.steps.build(list(pieces.values()))
                rows = runner.forward(step)
                done = [i for i, piece in pieces.items() if piece.stop == len(prompts[i])]
                together |= zip(done, [] if rows is None else rows, strict=True)
    assert torch.equal(torch.stack([together[i] for i in range(6)]), torch.cat(alone))


@pytest.mark.long
def test_a_layer_may_read_a_lower_layers_keys(path, tiny):
    folder = tiny("mistral")
    plain = sash.LLM(folder)
    layers = (*plain.spec.layers[:2], replace(plain.spec.layers[2], keys_from=0))
    spec, kernels = replace(plain.spec, layers=layers), plain._runner.decoder.kernels
    checkpoint = Checkpoint(Source(folder), ignored=r"layers\.2\.self_attn\.[kv]_proj")
    cache = PagedCache(kernels, spec.topology, torch.float32, 1 << 20)
    runner = Runner(load_decoder(spec, checkpoint, kernels, torch.float32), cache, 16)
    assert cache.pool.page_bytes[0] * 3 == plain.cache.pool.page_bytes[0] * 2

    def last_row(tokens, wanted):
        with runner.open(len(tokens), wanted, len(tokens)) as run:
            return torch.cat(list(run.prefill(tokens, None)))[-1]

    tokens = token_ids(200)
    torch.testing.assert_close(last_row(tokens, 199), last_row(tokens, 0))
    for back, reaches in ((14, True), (15, False)):
        changed = tokens.copy()
        changed[-1 - back] ^= 1
        assert torch.equal(last_row(changed, 0), last_row(tokens, 0)) != reaches
