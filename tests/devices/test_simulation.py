import re

import pytest
import simulated_device
import torch
from support import ROOT, python


@pytest.mark.slow
@pytest.mark.skipif(not simulated_device.is_supported(), reason="this torch has no Python backends")
def test_every_test_that_takes_a_device_passes_on_the_simulated_one():
    options = ["--simulated-device", "-q", "-p", "no:cacheprovider", "tests"]
    done = python("-m", "pytest", *options, cwd=ROOT, check=False, timeout=1200)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: x[[0, 1]]]
)
def test_a_wait_is_noticed(accelerator, waits, read):
    values = torch.ones(3, device=accelerator)
    with pytest.raises((AssertionError, RuntimeError), match=r"waits|synchronizing"), waits(0):
        read(values)


def test_devices_do_not_mix(accelerator):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device=accelerator) + torch.ones(3)
