"""What happens when a kernel cannot be built, and what its cache depends on."""

import numba
import numpy as np
import pytest
import torch
from recurrent import batch_of
from torch import nn

from seqbatch import run_rnn
from seqbatch._kernels.arrays import address_of
from seqbatch._kernels.cache import cache_path
from seqbatch._nn.rnn.native import kernels


@pytest.fixture
def cold_kernel(monkeypatch, tmp_path):
    """The forward kernel of a ReLU RNN, as on a new machine."""
    kernel = kernels.FORWARD["RNN_RELU"]
    monkeypatch.setattr(kernel, "_worker", None)
    monkeypatch.setattr(kernel, "_failure", None)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def break_the_compiler(monkeypatch):
    def fail(*_):
        raise RuntimeError("LLVM is upset")

    monkeypatch.setattr("seqbatch._kernels.code.worker.compile_worker", fail)
    return "LLVM is upset"


def remove_a_private_name(monkeypatch):
    monkeypatch.delattr("numba.core.codegen.CPUCodeLibrary.serialize_using_object_code")
    return "serialize_using_object_code"


def make_the_twin_differ(monkeypatch):
    twin = kernels.layer_by_torch
    monkeypatch.setattr(kernels, "layer_by_torch", lambda *case: [x + 0.01 for x in twin(*case)])
    return "its result for a small test is wrong"


@pytest.mark.parametrize("fault", [break_the_compiler, remove_a_private_name, make_the_twin_differ])
def test_a_kernel_that_fails_costs_one_warning(cold_kernel, monkeypatch, tmp_path, recwarn, fault):
    cause = fault(monkeypatch)
    rnn = nn.RNN(3, 4, nonlinearity="relu").requires_grad_(False)
    batch = batch_of([5, 2])
    for _ in range(2):
        torch.testing.assert_close(run_rnn(rnn, batch), run_rnn(rnn, batch, route="packed"))
    [warning] = recwarn
    assert cause in str(warning.message)
    assert numba.__version__ in str(warning.message)
    with pytest.raises(ValueError, match=f'route="native" could not be built .*{cause}'):
        run_rnn(rnn, batch, route="native")
    assert not list(tmp_path.rglob("*.zip"))


@pytest.mark.parametrize("setting", ["OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "CPU_FEATURES"])
def test_a_setting_that_changes_the_code_changes_its_file(monkeypatch, setting):
    before = cache_path("name", [])
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 99)
    assert cache_path("name", []) == before
    monkeypatch.setattr(numba.config, setting, "other")
    assert cache_path("name", []) != before


def test_a_change_of_source_changes_the_file(tmp_path):
    source = tmp_path / "kernel.py"
    source.write_text("one")
    before = cache_path("name", [source])
    source.write_text("two")
    assert cache_path("name", [source]) != before


@pytest.mark.parametrize(
    "array",
    [
        np.zeros((2, 3), np.float64),
        np.zeros((2, 4), np.float32),
        np.zeros((3, 2), np.float32).T,
        np.zeros((2, 3), ">f4"),
        np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3),
    ],
    ids=["dtype", "shape", "strides", "byte order", "alignment"],
)
def test_an_array_is_checked_before_its_address_is_taken(array):
    with pytest.raises(ValueError, match=r"contiguous float32 array of shape \(2, 3\)"):
        address_of(array, np.float32, 2, 3)
