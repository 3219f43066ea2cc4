"""Two ranks with different numbers of rows. Each checks its own results."""

import copy
from datetime import timedelta

import pytest
import torch
from blocks import Block, convolution
from each_alone import by_rows, rows_of
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel

from seqbatch import Pad, run_layers

LENGTHS = [[5, 4], [2, 6, 3]]  # the padded route takes the first, and has doubts about the second


def shared_norm(self, x):
    """torch's own SyncBatchNorm needs a GPU, so this stands in for its collectives."""
    values = x.transpose(0, 1).flatten(1)
    sums = torch.stack([values.sum(1), torch.full_like(values[:, 0], values.shape[1])])
    sums = all_reduce(sums) if self.is_shared else sums
    return x - (sums[0] / sums[1]).view(-1, *[1] * (x.ndim - 2))


def branching(self, x):
    y = self.norm(self.first(x))
    return self.second(y) if x.size(2) > 2 else y


def make_model(norm):
    torch.manual_seed(0)
    return Block(branching, first=convolution(), norm=norm, second=convolution()).double()


def loss_of(model, rows):
    return run_layers(model, Pad(axis=1)(rows)).data.sin().sum()


def check_gradients(norm, everyone, rank):
    model = make_model(norm)
    twin = copy.deepcopy(model)
    twin.norm.is_shared = False
    wrapper = DistributedDataParallel(model)
    for _ in range(2):  # the second time, a rank may remember its route
        loss_of(wrapper, everyone[rank]).backward()
        shared = isinstance(norm, nn.SyncBatchNorm)
        for rows in [everyone[0] + everyone[1]] if shared else everyone:
            (loss_of(twin, rows) / 2).backward()
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (model, twin)))
    return wrapper


if __name__ == "__main__":
    distributed.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank = distributed.get_rank()
    torch.manual_seed(0)
    everyone = [rows_of(lengths, 1) for lengths in LENGTHS]
    wrapper = check_gradients(nn.BatchNorm1d(4), everyone, rank)

    nn.SyncBatchNorm.forward = shared_norm
    nn.SyncBatchNorm.is_shared = True
    DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None  # refuses a CPU
    check_gradients(nn.SyncBatchNorm(4, affine=False), everyone, rank)

    batch = Pad(axis=1)(everyone[rank])
    sharded = fully_shard(convolution().double(), mesh=init_device_mesh("cpu", (2,)))
    for model in (nn.Sequential(wrapper), sharded):
        with pytest.raises(ValueError, match="communicates at each call"):
            by_rows(model, batch)
    if torch.__version__ >= "2.13":  # an older torch does not show its collectives to a mode
        with pytest.raises(ValueError, match=r"calls torch\.distributed\.all_reduce"):
            run_layers(Block(lambda _, x: distributed.all_reduce(x.sum()) or x), batch)
    distributed.barrier()
    distributed.destroy_process_group()
