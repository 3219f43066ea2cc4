import math
import multiprocessing
import os
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import simulated_device
import torch
from hypothesis import HealthCheck, settings
from support import NO_GPU

from seqbatch._kernels import arrays, host
from seqbatch._nn.precision import full_precision
from seqbatch._nn.rnn.native import buffers
from seqbatch._nn.rnn.native.sizes import Sizes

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
    parser.addoption(
        "--simulated-device", action="store_true", help="run the tests that take a device on it"
    )


def pytest_configure(config):
    if config.getoption("simulated_device"):
        simulated_device.install()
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


def pytest_generate_tests(metafunc):
    """A test's `device` is each that there is, and its `accelerator` each but the CPU."""
    cuda = pytest.param("cuda", marks=[NO_GPU, pytest.mark.gpu])
    for name, kinds in {"device": ["cpu", cuda], "accelerator": [cuda]}.items():
        if name in metafunc.fixturenames:
            is_simulated = metafunc.config.getoption("simulated_device")
            kinds = [simulated_device.NAME] if is_simulated else kinds
            metafunc.parametrize(name, kinds, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("simulated_device"):
        items[:] = [item for item in items if {"device", "accelerator"} & set(item.fixturenames)]


@pytest.fixture
def device(request):
    """Without TF32, so that one tolerance serves them all."""
    with full_precision():
        yield torch.device(request.param)


@pytest.fixture
def accelerator(request):
    with full_precision():
        yield torch.device(request.param)


@pytest.fixture
def waits(accelerator):
    """`with waits(most):` fails if the host waits for the accelerator more often than that."""

    @contextmanager
    def when_simulated(most):
        with simulated_device.watch() as log:
            yield
        assert len(log.waits) <= most, f"It waits: {log.waits}"

    @contextmanager
    def on_cuda(most):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn" if most else "error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        found = [one for one in caught if "called a synchronizing" in str(one.message)]
        assert len(found) <= most, f"It waits: {[(one.filename, one.lineno) for one in found]}"

    return on_cuda if accelerator.type == "cuda" else when_simulated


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
    monkeypatch.setattr("seqbatch._nn.rnn.native.route._sizes", Sizes)  # without its cache
    monkeypatch.setattr("seqbatch._nn.losses.ctc.native._LEAST_CELLS", 1)
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(1)


@pytest.fixture
def guards(monkeypatch):
    """Each buffer of a kernel's starts as NaN, between values that must stay as they are.

    The fixture is a function that checks them, and gives the number of buffers since its last call.
    """
    guard, margin = -12345.0, 64
    blocks = []

    def allocate(floats):
        blocks.append(np.full(floats + 2 * margin, guard, np.float32))
        inside = blocks[-1][margin:-margin]
        inside.fill(math.nan)
        return inside, blocks[-1].ctypes.data // 4 + margin

    def new_result(*shape):
        inside, _ = allocate(math.prod(shape))
        return inside.reshape(shape)

    def scratch(floats):
        return SimpleNamespace(addresses={name: allocate(n)[1] for name, n in floats.items()})

    def check():
        for block in blocks:
            assert (block[:margin] == guard).all()
            assert (block[-margin:] == guard).all()
        count = len(blocks)
        blocks.clear()
        return count

    monkeypatch.setattr(arrays, "allocate", allocate)
    monkeypatch.setattr(arrays, "Scratch", scratch)
    monkeypatch.setattr(arrays, "new_result", new_result)
    monkeypatch.setattr(buffers, "allocate", lambda *shape: torch.from_numpy(new_result(*shape)))
    return check


@pytest.fixture
def needs_numba(request):
    if request.config.getoption("without_numba"):
        pytest.skip("needs Numba")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_warned_of_yet(monkeypatch):
    monkeypatch.setattr("seqbatch._base.messages._warned_of", set())


@pytest.fixture(autouse=True)
def no_worker_unless_slow(request, monkeypatch):
    def refuse(_):
        pytest.fail("This test starts a process. Mark it with pytest.mark.slow.")

    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
