"""A training script as data, and the parts that people write by hand."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from seqbatch import BucketSampler, PadCollator, to_device, unpack


@dataclass
class Script:
    """A batch is (inputs, targets), and its loss is `loss_fn(model(inputs), targets)`."""

    model: nn.Module
    loss_fn: Callable
    dataset: Any
    sampler: Iterable
    collate_fn: Callable
    device: str = "cpu"

    def __post_init__(self):
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def loader(self):
        return DataLoader(self.dataset, batch_sampler=self.sampler, collate_fn=self.collate_fn)

    def move_to(self, device):
        self.device = device
        self.model.to(device)

    def loss_on(self, batch):
        inputs, targets = batch if self.device == "cpu" else moved(batch, self.device)
        return self.loss_fn(self.model(inputs), targets)

    def loss_of(self, indices):
        return self.loss_on(self.collate_fn([self.dataset[index] for index in indices]))

    def epoch(self):
        for batch in self.loader():
            self.optimizer.zero_grad()
            loss = self.loss_on(batch)
            loss.backward()
            self.optimizer.step()
        return loss.item()  # which waits for the device


class ByHand(NamedTuple):
    data: torch.Tensor
    lengths: torch.Tensor  # they stay on the host, where packing wants them


def moved(value, device):
    if isinstance(value, ByHand):
        return ByHand(to_device(value.data, device), value.lengths)
    if type(value) in (tuple, list):
        return [moved(part, device) for part in value]
    return to_device(value, device)


@dataclass
class Job:
    name: str
    usual: Script
    changed: dict[str, Script]  # by what was changed; the last has all that seqbatch offers


def pad_by_hand(rows, pad_value=0):
    rows = [torch.as_tensor(row) for row in rows]
    lengths = torch.tensor([len(row) for row in rows])
    return ByHand(pad_sequence(rows, batch_first=True, padding_value=pad_value), lengths)


def pad_both_by_hand(samples):
    return [pad_by_hand(column) for column in zip(*samples, strict=True)]


def usual_loading(dataset, batch_size, collate_fn=pad_both_by_hand):
    """A script's last three fields."""
    return dataset, BatchSampler(RandomSampler(dataset), batch_size, drop_last=False), collate_fn


def our_loading(dataset, batch_size):
    return dataset, BucketSampler.from_dataset(dataset, batch_size=batch_size), PadCollator()


def run_packed(rnn, data, lengths, with_unpack=False):
    """The output and its lengths, as a model that packs by itself gets them."""
    packed = pack_padded_sequence(data, lengths.cpu(), batch_first=True, enforce_sorted=False)
    output, _ = rnn(packed)
    return unpack(output) if with_unpack else pad_packed_sequence(output, batch_first=True)


def mask_by_hand(lengths, data):
    return (
        torch.arange(data.shape[1], device=data.device) < to_device(lengths, data.device)[:, None]
    )
