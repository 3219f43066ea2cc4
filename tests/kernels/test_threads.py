"""Jobs run in the pool of threads that torch really uses."""

import re
from pathlib import Path

import pytest
import torch
from support import ENVIRONMENT, python

COUNT_THREADS = """
import os, torch
from seqbatch import Pad, run_rnn
rnn, batch = torch.nn.GRU(8, 64), Pad()([torch.randn(50, 8)] * 8)
torch.set_num_threads(1)
run_rnn(rnn, batch, route="native")
torch.set_num_threads(2)
torch.ones(1_000_000).cos()
before = len(os.listdir("/proc/self/task"))
found = run_rnn(rnn, batch, route="native")
print(len(os.listdir("/proc/self/task")) - before)
torch.testing.assert_close(found, run_rnn(rnn, batch, route="packed"))
"""


@pytest.fixture
def second_runtime(tmp_path, monkeypatch):
    """A copy of torch's OpenMP library, which the loader takes for another."""
    monkeypatch.setitem(ENVIRONMENT, "OMP_NUM_THREADS", "2")
    found = list(Path(torch.__file__).parent.glob("lib/libgomp*"))
    if not found:
        pytest.skip("this torch brings no GNU OpenMP")
    copy = tmp_path / "libcopy.so"
    copy.write_bytes(re.sub(rb"libgomp(?=[-.\w]*\.so)", b"libcopy", found[0].read_bytes()))
    return copy


@pytest.mark.slow
def test_no_second_pool_starts_beside_a_preloaded_runtime(second_runtime, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "LD_PRELOAD", str(second_runtime))
    assert int(python("-c", COUNT_THREADS).stdout) <= 0
