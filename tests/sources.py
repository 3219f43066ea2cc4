"""A source for streams, which shards and shuffles itself or not."""

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


class Source(IterableDataset):
    def __init__(self, lengths, shards=True, shuffles=False):
        self.lengths, self.shards, self.shuffles = lengths, shards, shuffles
        self.epoch, self.read = None, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker, indices = get_worker_info(), np.arange(len(self.lengths))
        if worker and self.shards:
            indices = indices[worker.id :: worker.num_workers]
        if self.shuffles:  # anew in each pass and each worker
            indices = indices[torch.randperm(len(indices)).numpy()]
        for index in indices.tolist():
            self.read += 1
            yield {"index": index, "epoch": self.epoch, "x": np.ones(self.lengths[index])}


class Seekable:
    """It has a state, and goes on from a loaded one in one of the ways that real sources do.

    "once" uses it for one pass, and "always" for every pass of its epoch. "cursor" has one position
    that its passes advance. A source that `lies` says that it is that many samples further on.
    """

    def __init__(self, lengths, way="once", lies=0):
        self.lengths = lengths
        self.way = way
        self.lies = lies
        self.epoch = 0
        self.read = 0
        self.position = 0
        self.loaded = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        lead = self.lies if self.position else 0
        return {"epoch": self.epoch, "at": (self.position + lead, torch.tensor([1, 2]))}

    def load_state_dict(self, state):
        assert isinstance(state["at"], tuple)
        assert state["at"][1].dtype == torch.int64
        self.loaded = state
        self.position = state["at"][0]

    def __iter__(self):
        if self.way != "cursor":
            is_loaded = self.loaded and self.loaded["epoch"] == self.epoch
            self.position = self.loaded["at"][0] if is_loaded else 0
        if self.way == "once":
            self.loaded = None
        order = np.random.default_rng(self.epoch).permutation(len(self.lengths)).tolist()
        while self.position < len(order):
            index = order[self.position]
            self.position += 1
            self.read += 1
            yield {"index": index, "x": np.arange(self.lengths[index])}
        if self.way != "once":
            self.position = 0
