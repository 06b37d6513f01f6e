import pytest
import torch
from hypothesis import HealthCheck, settings

import support
from sash.kernels.paths import available_paths

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=available_paths())
def path(request, monkeypatch):
    """Runs the test on every kernel path that this machine has."""
    monkeypatch.setenv("SASH_KERNEL", request.param)
    return request.param


@pytest.fixture(params=[name for name in available_paths() if name != "reference"])
def native_path(request, monkeypatch):
    monkeypatch.setenv("SASH_KERNEL", request.param)
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a seeded checkpoint, once for each set of arguments."""
    made = {}

    def make(family, **overrides):
        key = repr((family, sorted(overrides.items())))
        if key not in made:
            made[key] = support.save_tiny(tmp_path_factory.mktemp(family), family, **overrides)
        return made[key]

    return make
