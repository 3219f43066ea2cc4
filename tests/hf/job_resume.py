"""Runs that record their samples. As a script on two ranks, it goes on from one rank's run."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import torch
from hf.one_step import arguments
from hf.test_rows import alone, count_tags, error_beside_samples_alone, fnet
from hf.test_trial import TAGGED, preference_trainer
from transformers import Trainer

from seqbatch import hf
from seqbatch._loading.ranks import Ranks

SAMPLES = [{"input_ids": [n] * (2 + n * n % 13), "labels": float(n % 2)} for n in range(200)]


class Bias(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(1))

    def forward(self, input_ids, labels, attention_mask=None):
        return {"loss": (self.bias - labels).square().mean()}


class Recording(Trainer):
    def training_step(self, model, inputs, *others):
        self.seen[self.state.global_step].append(inputs["input_ids"][:, 0].tolist())
        return super().training_step(model, inputs, *others)


def prepared(folder, cap, samples=SAMPLES, **options):
    usual = {"accumulate": 2, "max_steps": -1, "num_train_epochs": 2, "learning_rate": 0.1}
    args = arguments(folder, **usual | options)
    trainer = Recording(Bias(), args, hf.TokenCollator(0), samples)
    trainer.seen = defaultdict(list)
    return hf.batch_by_length(trainer, cap)


def samples_of(trainer, stop=None):
    """Those of all ranks, step by step, before the step `stop`."""
    ranks = Ranks(None).objects(dict(trainer.seen))
    steps = [step for step in ranks[0] if stop is None or step < stop]
    return [n for step in steps for seen in ranks for batch in seen[step] for n in batch]


def main(folder):
    trainer = prepared(folder / "two", 48, save_strategy="steps", save_steps=5)
    trainer.train(str(folder / "checkpoint-3"))
    leaking, predicting = (
        hf.batch_by_length(Trainer(fnet(), arguments(folder), train_dataset=TAGGED), 20)
        for _ in range(2)
    )
    pairs = zip(predicting.predict(TAGGED).predictions, TAGGED, strict=True)
    gaps = [
        row[: len(one["labels"])] - alone(fnet(), one).logits.numpy(force=True)
        for row, one in pairs
    ]
    preferring = preference_trainer(folder)
    preferring.model.lm_head.weight.data *= 3
    hf.batch_by_length(preferring, 40).train()
    found = {
        "all": samples_of(trainer),
        "before 5": samples_of(trainer, 5),
        "error by rows": error_beside_samples_alone(leaking, fnet(), TAGGED, count_tags),
        "error in predicting": max(float(abs(gap).max()) for gap in gaps),
        "margins": preferring.state.log_history[-1]["rewards/margins"],
    }
    if trainer.is_world_process_zero():
        (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
