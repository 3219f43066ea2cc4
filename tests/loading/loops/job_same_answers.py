"""Train and evaluate on any number of ranks. What it saves must not depend on that number."""

import sys
import warnings
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import seqbatch
from seqbatch import BucketSampler, PadCollator, StepSampler, map_batches, with_loss_weights


def make_samples(count=53):
    """A third have no label that counts."""
    generator, samples = torch.Generator().manual_seed(0), []
    for number in range(count):
        steps = torch.randn(1 + number * 7 % 13, 3, generator=generator, dtype=torch.float64)
        tags = torch.randint(4, (len(steps),), generator=generator)
        samples.append({"x": steps, "tags": tags if number % 3 else torch.full_like(tags, -100)})
    return samples


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gru = torch.nn.GRU(3, 2, bidirectional=True, dtype=torch.float64)

    def forward(self, batch):
        return seqbatch.masked_loss(cross_entropy, self.scores(batch), batch["tags"])

    def scores(self, batch):
        return seqbatch.run_rnn(self.gru, batch["x"])[0]


def labelled(batch):
    return (batch["tags"].data[batch["tags"].mask] != -100).sum()


def train(micro_batches, steps=10, saved=None, samples=None, **options):
    """The weights and the sampler's state after that many steps of SGD."""
    samples, model = samples or make_samples(), Tagger()
    lengths = seqbatch.scan_lengths(samples)
    sampler = StepSampler(lengths, 15, micro_batches=micro_batches, **options)
    if saved:
        model.load_state_dict(saved[0])
        sampler.resume(saved[1])
    shared = (
        torch.nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=PadCollator())
    epoch = sampler.epoch
    while steps:
        sampler.set_epoch(epoch)
        weighted = with_loss_weights(loader, labelled, accumulate=micro_batches)
        batches = list(islice(weighted, steps * micro_batches))
        for batch, weight, last in batches:
            (weight * shared(batch)).backward()
            if last:
                optimizer.step()
                optimizer.zero_grad()
        epoch, steps = epoch + 1, steps - len(batches) // micro_batches
    return model.state_dict(), sampler.state_after(len(batches))


def without_terms():
    """In the first step one short sample has labels, and so one rank; in the second none has."""
    samples = make_samples(90)[::3]
    samples[0]["tags"][:] = 1
    return train(1, 2, samples=samples, shuffle=False)[0]


def evaluate(count):
    model = Tagger()
    return map_batches(lambda b: {"scores": model.scores(b)}, make_samples(count), batch_size=4)


def gather(results_of):
    sampler = BucketSampler([3] * 5, 1, shuffle=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return sampler.gather(results_of([index for batch in sampler for index in batch]))
        except ValueError as error:
            return str(error)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    results = {
        "whole": train(2)[0],
        "resumed": train(1, 4, torch.load(folder / "six steps.pt"))[0],
        "without terms": without_terms(),
        "evaluated": [evaluate(count) for count in (1, 2, 19)],
        "gathered": gather(torch.tensor),
        "too few": gather(lambda indices: indices[rank == 1 :]),
    }
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()
