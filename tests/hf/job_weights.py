"""Train one bias under Trainer, beside a plain loop with the weights. As a script, on two ranks."""

import sys
from pathlib import Path

import torch
from hf.one_step import arguments
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset
from transformers import Trainer

from seqbatch import BucketSampler, UnbiasedLoss, hf
from seqbatch._hf.counts import Repeat
from seqbatch._loading.ranks import Ranks

# The positive half are the long ones, so under a cap on tokens they come in small batches.
SAMPLES = [{"input_ids": [1] * (2 + 10 * (n % 2)), "labels": float(n % 2)} for n in range(96)]
MAX_TOKENS = 24
RATE = 0.3
STEEPNESS = 4  # so that Trainer's default threshold of 1 clips some steps and not others


class Bias(nn.Module):
    def __init__(self, criterion=functional.binary_cross_entropy_with_logits):
        super().__init__()
        self.bias = nn.Parameter(torch.tensor([0.2]))
        self.criterion = criterion

    def forward(self, input_ids, labels, attention_mask=None):
        return {"loss": self.criterion(STEEPNESS * self.bias.expand(len(labels)), labels)}


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


class Recording(Trainer):
    def get_batch_samples(self, *arguments):
        batches, items = super().get_batch_samples(*arguments)
        own = [batch["labels"] for batch in batches if not isinstance(batch, Repeat)]
        if labels := [some for rank in Ranks(None).objects(own) for some in rank]:
            self.steps.append(torch.cat(labels))
        return batches, items


def train(folder, way, model=None, resume=None, **options):
    usual = {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 1.0}
    saving = {"max_steps": 20, "logging_steps": 1, "save_strategy": "steps", "save_steps": 3}
    args = arguments(folder, **{"accumulate": 2} | usual | saving | options)
    dataset = Streamed() if way == "stream" else SAMPLES
    trainer = Recording(model or Bias(), args, hf.TokenCollator(0), dataset)
    trainer.steps = []
    if way == "use_sampler":
        hf.use_sampler(trainer, BucketSampler.from_dataset(SAMPLES, max_tokens=MAX_TOKENS))
    else:
        hf.batch_by_length(trainer, MAX_TOKENS)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    trainer.accelerator.wait_for_everyone()
    return trainer


def plain_loop(steps):
    """The last bias, and each step's plain loss and gradient norm."""
    model = Bias(UnbiasedLoss(nn.BCEWithLogitsLoss()))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    logs = []
    for labels in steps:
        optimizer.zero_grad()
        loss = model(None, labels)["loss"]
        loss.backward()
        scale = model.criterion.scale
        norm = nn.utils.clip_grad_norm_(model.parameters(), scale)
        optimizer.step()
        logs.append([loss.item() / scale, norm.item() / scale])
    return model.bias, logs


def check(folder, way, model=Bias):
    whole = train(folder, way, model())
    bias, logs = plain_loop(whole.steps)
    assert len({len(labels) for labels in whole.steps}) > 1
    assert {norm > 1 for _, norm in logs} == {True, False}
    torch.testing.assert_close(whole.model.bias, bias, atol=1e-4, rtol=0)
    logged = [[log["loss"], log["grad_norm"]] for log in whole.state.log_history[:-1]]
    torch.testing.assert_close(logged, logs, atol=1e-3, rtol=0)
    assert whole.args.max_grad_norm == 1
    resumed = train(folder, way, model(), resume=3, save_strategy="no")
    torch.testing.assert_close(resumed.model.bias, bias, atol=1e-4, rtol=0)


WAYS = ["batch_by_length", "use_sampler", "stream"]

if __name__ == "__main__":
    for way in WAYS:
        check(Path(sys.argv[1]) / way, way)
