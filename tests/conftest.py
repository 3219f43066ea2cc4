import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import NO_GPU

from seqbatch._native import host

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("SEQBATCH_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# From Python 3.14, workers come from a fork server, and each would import torch for itself.
multiprocessing.set_forkserver_preload(["torch"])


def pytest_addoption(parser):
    parser.addoption("--vector-width", type=int, help="compile the kernel for this many floats")
    parser.addoption("--without-numba", action="store_true", help="as if it were not installed")


def pytest_configure(config):
    if width := config.getoption("vector_width"):
        host.vector_width = lambda: width
    if config.getoption("without_numba"):
        sys.modules["numba"] = None


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("SEQBATCH_DATA")
    if not folder:
        pytest.skip("SEQBATCH_DATA does not name the folder of real data")
    return Path(folder).resolve()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["auto", "native", "dense", "packed"])
def route(request):
    if request.param == "native" and request.config.getoption("without_numba"):
        pytest.skip("needs Numba")
    return request.param


@pytest.fixture(params=[1, 2])
def threads(request, monkeypatch):
    """Even the smallest batch is then shared among them."""
    for name in ("_LEAST_ROWS", "_LEAST_STEPS", "_LEAST_PRODUCTS"):
        monkeypatch.setattr(f"seqbatch._nn.rnn.native.sizes.{name}", 1)
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_warned_of_yet(monkeypatch):
    monkeypatch.setattr("seqbatch._messages._warned_of", set())


@pytest.fixture(autouse=True)
def no_worker_unless_slow(request, monkeypatch):
    def refuse(_):
        pytest.fail("This test starts a process. Mark it with pytest.mark.slow.")

    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
