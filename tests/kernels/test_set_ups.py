"""The CTC and feature kernels on other CPUs, without Numba, and in workers that start cold."""

import pytest
from support import ENVIRONMENT, ROOT, python, write_noise

from seqbatch._kernels import host

pytestmark = pytest.mark.slow

PYTEST = ("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider")
TESTS = ("tests/nn/losses/ctc/test_loss.py", "tests/audio/test_features.py")
IN_COLD_WORKERS = """
import sys
import numpy as np, python_speech_features, torch
from torch.utils.data import DataLoader
from seqbatch import Pad, masked_loss, run_rnn
from seqbatch.audio import mfcc

def use_every_kernel(seed):
    signal = np.random.default_rng(seed).normal(size=3000)
    features = mfcc(signal)
    np.testing.assert_allclose(features, python_speech_features.mfcc(signal), atol=2e-3)
    batch, labels = Pad()([features / 50]), Pad()([[1, 2]])
    rnn = torch.nn.RNN(13, 4).requires_grad_(False)
    output, _ = run_rnn(rnn, batch, route="native")
    log_probs = output.with_data(output.data.log_softmax(dim=-1))
    loss_fn = torch.nn.CTCLoss()
    in_float64 = masked_loss(loss_fn, log_probs.to(torch.float64), labels)
    torch.testing.assert_close(masked_loss(loss_fn, log_probs, labels), in_float64.float())
    return seed

if __name__ == "__main__":
    options = {"num_workers": 2, "multiprocessing_context": sys.argv[1]}
    print(*DataLoader(range(4), None, collate_fn=use_every_kernel, **options))
"""
WITHOUT_TORCH = """
import sys, numpy
from seqbatch._audio import features
features.mfcc(numpy.ones(900))
print(features._KERNEL.why_not(), "torch" in sys.modules)
"""


@pytest.mark.parametrize("width", [4, 8, 16])
def test_every_vector_width(width):
    if width == host.vector_width():
        pytest.skip("these tests have run at this CPU's own width")
    python(*PYTEST, *TESTS, "-k", "not compile", f"--vector-width={width}", cwd=ROOT)


def test_everything_works_without_numba():
    python(*PYTEST, *TESTS, "-k", "not compile", "--without-numba", cwd=ROOT)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_that_all_start_cold(start, tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "NUMBA_CACHE_DIR", str(tmp_path))
    (tmp_path / "script.py").write_text(IN_COLD_WORKERS)
    done = python(tmp_path / "script.py", start)
    assert done.stdout.split() == ["0", "1", "2", "3"]
    assert "could not be built" not in done.stderr
    assert len(list(tmp_path.glob("seqbatch/*"))) == 3


def test_one_job_needs_no_torch():
    assert python("-c", WITHOUT_TORCH).stdout.split() == ["None", "False"]


def test_a_dataset_readies_its_kernel_for_forked_workers(tmp_path):
    write_noise(tmp_path / "one.wav", 900)
    code = (
        "import sys, seqbatch.audio; seqbatch.audio.MFCCDataset(sys.argv[1]); "
        "print(seqbatch._audio.features._KERNEL._worker is not None)"
    )
    assert python("-c", code, tmp_path).stdout.strip() == "True"
