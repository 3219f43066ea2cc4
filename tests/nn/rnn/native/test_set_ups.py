"""The kernel in other processes and threads, on other CPUs, and with a cache that fails."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from recurrent import batch_of
from support import ROOT, python
from torch import nn

from seqbatch import run_rnn
from seqbatch._kernels import host

FOLDER = ROOT / "tests" / "nn" / "rnn"
PYTEST = ("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider")
INFER = """
import os, sys, torch
os.environ["NUMBA_CACHE_DIR"] = sys.argv[1]
os.environ["NUMBA_OPT"] = "0"  # compiles sooner, and this cache is the test's own
from seqbatch import Pad, run_rnn
batch = Pad()([torch.randn(5, 3), torch.randn(2, 3)])
for name in sys.argv[2:]:
    rnn = torch.nn.RNN(3, 4, nonlinearity=name).requires_grad_(False)
    torch.testing.assert_close(*(run_rnn(rnn, batch, route=r) for r in ("native", "packed")))
"""
FORK = """
import multiprocessing, torch
from torch.utils.data import DataLoader
from seqbatch import Pad, run_rnn
torch.set_num_threads(2)
rnn, rows = torch.nn.GRU(8, 32, bidirectional=True), [torch.randn(n, 8) for n in range(20, 28)]
run = torch.no_grad()(lambda rows: run_rnn(rnn, Pad()(rows), route="native")[1])
expected = run(rows)
[found] = DataLoader(rows, 8, collate_fn=run, num_workers=1, multiprocessing_context="fork")
assert torch.equal(found, expected) and torch.equal(run(rows), expected)
child = multiprocessing.get_context("fork").Process(  # which keeps both threads
    target=lambda: exit(not torch.equal(run(rows), expected)), daemon=True
)
child.start()
child.join(60)
assert child.exitcode == 0
"""


def infer(cache, *cells):
    """Compiling says once why the program has paused, however many kernels it takes."""
    notices = python("-c", INFER, cache, *cells).stderr.count("seqbatch is compiling")
    return {0: "loaded", 1: "compiled"}[notices]


@pytest.mark.slow
@pytest.mark.parametrize(("width", "cell"), [(4, "gru"), (8, "lstm"), (16, "lstm")])
def test_every_vector_width(width, cell):
    """One cell each, as compiling is slow, and all cells stand on the same vector and product."""
    if width == host.vector_width():
        pytest.skip("test_kernel.py has run at this CPU's own width")
    tests = FOLDER / "native" / "test_kernel.py"
    python(*PYTEST, tests, "-k", cell, f"--vector-width={width}", cwd=ROOT)


@pytest.mark.slow
def test_everything_works_without_numba():
    files = [FOLDER / name for name in ("test_run.py", "test_modules.py", "test_choose.py")]
    python(*PYTEST, *files, "--without-numba", cwd=ROOT)


@pytest.mark.slow
def test_processes_share_a_cache_and_mend_it(tmp_path):
    with ThreadPoolExecutor() as pool:
        first = [*pool.map(lambda cell: infer(tmp_path, cell), ["tanh", "tanh", "relu"])]
    assert first.count("compiled") >= 2
    assert infer(tmp_path, "tanh", "relu") == "loaded"
    cut, changed = tmp_path.glob("seqbatch/*")
    cut.write_bytes(cut.read_bytes()[:1000])
    with changed.open("r+b") as file:
        file.seek(1000)
        file.write(bytes(4000))
    assert infer(tmp_path, "tanh", "relu") == "compiled"
    assert infer(tmp_path, "tanh", "relu") == "loaded"


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()  # unlike a folder's mode, this stops root too
    assert infer(tmp_path / "file" / "cache", "relu") == "compiled"


@pytest.mark.slow
def test_a_forked_child_runs_it_too():
    python("-c", FORK)


def test_python_threads_share_a_module(threads):
    rnn, batches = nn.LSTM(3, 20, bidirectional=True), [batch_of([n, 40, 9]) for n in range(24)]

    def gradient(batch):
        output = run_rnn(rnn, batch, route="native")[0].data
        return torch.autograd.grad(output.square().sum(), rnn.weight_hh_l0)

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close([*pool.map(gradient, batches)], [*map(gradient, batches)])
