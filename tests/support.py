import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

ROOT = Path(__file__).parent.parent
FROZEN = ROOT / "tests" / "frozen"
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
NO_EXPORT = pytest.mark.skipif(torch.__version__ < "2.7", reason="export needs torch 2.7")
TAKES_WIDTH_AS_NUMBER = torch.__version__ >= "2.13"  # as in arange, under run_layers
NO_WIDTH_AS_NUMBER = pytest.mark.skipif(not TAKES_WIDTH_AS_NUMBER, reason="needs a newer torch")
NEEDS_NUMPY_2 = pytest.mark.skipif(np.__version__ < "1.26", reason="NumPy 2 wrote these arrays")
NO_JIT = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
ENVIRONMENT = {
    **os.environ,
    "OMP_NUM_THREADS": "1",
    "ACCELERATE_USE_CPU": "1",
    "PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in ("src", "examples", "tests")),
    **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
}


def flat(batches):
    return [index for batch in batches for index in batch]


def spread_lengths(count, seed=0):
    return np.random.default_rng(seed).lognormal(4, 0.7, count).astype(int) + 1


def write_noise(path, samples, rate=16000, channels=1, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    signal = np.random.default_rng(samples).uniform(-0.5, 0.5, (samples, channels))
    soundfile.write(path, signal, rate, **options)
    return path


def python(*arguments, cwd=None, check=True, timeout=300):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=ENVIRONMENT, timeout=timeout
    )
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


def torchrun(processes, *arguments, **options):
    launch = ["-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={processes}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(*launch, *loopback, *arguments, **options)
