"""The decoder on layouts that no supported family has."""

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


@pytest.mark.long
def test_a_layer_may_read_a_lower_layers_keys(path, tiny):
    folder = tiny("mistral")
    plain = sash.LLM(folder)
    layers = (*plain.spec.layers[:2], replace(plain.spec.layers[2], keys_from=0))
    spec, kernels = replace(plain.spec, layers=layers), plain.runner.decoder.kernels
    checkpoint = Checkpoint(Source(folder), ignored=r"layers\.2\.self_attn\.[kv]_proj")
    cache = PagedCache(kernels, spec.topology, torch.float32, 1 << 20)
    runner = Runner(load_decoder(spec, checkpoint, kernels, torch.float32), cache, 16)
    assert cache.pool.page_bytes[0] * 3 == plain.cache.pool.page_bytes[0] * 2

    def last_row(tokens, wanted):
        lease = runner.cold_lease(len(tokens), len(tokens), all_rows=wanted == 0)
        lease.grow(len(tokens))
        piece = Piece(tokens[lease.start :], lease.start, lease.cone, lease.tables)
        return runner.forward([piece])[0][-1]

    tokens = token_ids(200)
    torch.testing.assert_close(last_row(tokens, 199), last_row(tokens, 0))
    for back, reaches in ((14, True), (15, False)):
        changed = tokens.copy()
        changed[-1 - back] ^= 1
        assert torch.equal(last_row(changed, 0), last_row(tokens, 0)) != reaches
