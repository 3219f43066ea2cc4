"""`UnbiasedLoss` inside DDP on two ranks, with accumulation and the manual's clipping."""

import contextlib
import copy

import numpy as np
import torch
import torch.distributed as distributed
from torch import nn
from toy import Copier, make_dataset

from seqbatch import BucketSampler, PadCollator, UnbiasedLoss

ACCUMULATE = 2
THRESHOLD = 0.01


class WithLoss(Copier):
    def __init__(self):
        super().__init__()
        self.criterion = UnbiasedLoss(nn.MSELoss())
        self.register_buffer("other", torch.zeros(1))  # so that DDP broadcasts its buffers

    def forward(self, batch):
        return self.criterion(super().forward(batch), batch["steps"])


def train(model, batches):
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=10)
    scales = []
    for number, batch in enumerate(batches, 1):
        is_last = number % ACCUMULATE == 0
        with contextlib.nullcontext() if is_last else wrapped.no_sync():
            (wrapped(batch) / ACCUMULATE).backward()
        scales.append(model.criterion.scale)
        if is_last:
            scale = torch.as_tensor(sum(scales) / len(scales))
            distributed.all_reduce(scale)
            scale /= distributed.get_world_size()
            norm = nn.utils.clip_grad_norm_(model.parameters(), THRESHOLD * scale)
            assert norm > THRESHOLD * scale
            optimizer.step()
            optimizer.zero_grad()
            scales.clear()


def train_alone(model, by_rank):
    """Each rank's batch gets its sum of errors over that rank's mean count so far."""
    counts = np.array([[batch["steps"].lengths.sum() for batch in own] for own in by_rank])
    means = counts.cumsum(axis=1) / np.arange(1, counts.shape[1] + 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=10)
    for step in np.arange(counts.shape[1]).reshape(-1, ACCUMULATE):
        for rank, own in enumerate(by_rank):
            for number in step:
                steps = own[number]["steps"]
                errors = (Copier.forward(model, own[number]).data - steps.data)[steps.mask]
                total = errors.square().mean(dim=1).sum()
                (total / means[rank, number] / ACCUMULATE / len(by_rank)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), THRESHOLD * (counts / means)[:, step].mean())
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    dataset = make_dataset()
    samplers = [
        BucketSampler.from_dataset(dataset, 4, seed=rank, world_size=1) for rank in range(2)
    ]
    by_rank = [[PadCollator()([dataset[at] for at in some]) for some in one] for one in samplers]
    model = WithLoss()
    twin = copy.deepcopy(model)
    train(model, by_rank[distributed.get_rank()])
    train_alone(twin, by_rank)
    replicas = [None, None]
    distributed.all_gather_object(replicas, list(model.parameters()))
    torch.testing.assert_close(*replicas, rtol=0, atol=0)
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()), atol=1e-4, rtol=0)
    distributed.barrier()
    distributed.destroy_process_group()
