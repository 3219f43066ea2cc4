"""The installed torch keeps a module's state where we look for it."""

import inspect

import torch
from torch import nn

from seqbatch._frameworks import torch_modules


def test_a_modules_containers():
    module = nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.other = torch.ones(1)
    assert "running_mean" in vars(module)[torch_modules.BUFFERS]
    assert len(vars(nn.Module()).keys() - torch_modules.FIXED_CONTAINERS) == 4
    saved = [torch_modules.is_saved_buffer(module, n) for n in ("running_mean", "cache", "other")]
    assert saved == [True, False, False]
    weights = [module.weight, module.bias, module.other]
    assert [*map(id, torch_modules.own_weights(module))] == [*map(id, weights)]
    assert not torch_modules.is_sharded(module)


def test_a_copy_on_write_notices_even_a_write_through_data():
    tensor = torch.ones(3)
    copy = torch_modules.copy_on_write(tensor)
    assert (copy[:2] * 2).tolist() == [2, 2]
    assert torch_modules.is_unwritten(copy)
    copy.data.add_(1)
    assert not torch_modules.is_unwritten(copy)
    assert tensor.tolist() == [1, 1, 1]


def test_the_method_by_which_ddp_calls_its_module():
    source = inspect.getsource(nn.parallel.DistributedDataParallel.forward)
    assert "self._run_ddp_forward(" in source
