"""The data and model of the three tutorials' scripts, and the record that each of them leaves."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from toy import Copier, make_dataset

from seqbatch import BucketSampler, PadCollator

EPOCHS = 3
TRAINING = make_dataset(70)
HELD_OUT = make_dataset(31)


def loader_of(dataset, shuffle):
    sampler = BucketSampler.from_dataset(dataset, 8, shuffle=shuffle)
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollator(), num_workers=1)


def make_model():
    torch.manual_seed(0)
    return Copier()


def folder():
    return Path(sys.argv[1])


def record(epoch, batch):
    with (folder() / f"rank-{os.environ['RANK']}.jsonl").open("a") as file:
        print(json.dumps([epoch, batch["index"].tolist()]), file=file)


def die_at(step):
    """Once, when every rank has saved that step. The workers die too."""
    if step == int(sys.argv[2]):
        torch.distributed.barrier()
        os.killpg(os.getpid(), signal.SIGKILL)


def report(model, metric, predictions):
    """`predictions` are in the order of the dataset."""
    if os.environ["RANK"] == "0":
        result = {"weights": model.state_dict(), "metric": metric, "predictions": predictions}
        torch.save(result, folder() / "result.pt")
