"""The data and model that the framework examples share."""

import torch
from torch import nn

from seqbatch import masked_mean, run_rnn


def make_dataset(count=96):
    """Dicts of an index and a sequence of 5 to 59 steps. The same in every process."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(5, 60, (count,), generator=generator).tolist()
    return [
        {"index": index, "steps": torch.randn(length, 4, generator=generator)}
        for index, length in enumerate(lengths)
    ]


def count_steps(batch):
    return batch["steps"].lengths.sum()


class Copier(nn.Module):
    """Learns to repeat its input."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, batch):
        output, _ = run_rnn(self.lstm, batch["steps"])
        return output.with_data(self.head(output.data))

    def each_loss(self, batch):
        output = self(batch)
        errors = (output.data - batch["steps"].data).square().mean(dim=-1)
        return masked_mean(output.with_data(errors))
