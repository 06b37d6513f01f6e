import functools

import pytest
import torch

from seeing import save_seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    @functools.cache
    def make(name, dtype=torch.float32, tokens=70):
        with torch.device("cpu"):
            return save_seeing(tmp_path_factory.mktemp(name), name, dtype, tokens)

    return make
