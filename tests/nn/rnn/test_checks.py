from types import SimpleNamespace

import pytest
import torch

from seqbatch._nn.rnn.checks import _check_data


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_autocast_on_the_datas_device_allows_another_dtype(kind, monkeypatch):
    data = SimpleNamespace(ndim=3, shape=(1, 1, 3), dtype=torch.half, device=torch.device(kind))
    with pytest.raises(ValueError, match="Convert the field"):
        _check_data(data, 3, torch.ones(1))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: device == kind)
    _check_data(data, 3, torch.ones(1))


@pytest.mark.parametrize(("shape", "cure"), [((2, 5), "Embed tokens"), ((2, 3, 5), "transpose")])
def test_data_of_another_shape_gets_the_cure_for_its_rank(shape, cure):
    with pytest.raises(ValueError, match=cure):
        _check_data(torch.ones(shape), 3, torch.ones(1))
