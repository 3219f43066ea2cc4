"""A module with no hooks for us, which records what it is given."""

import importlib

import torch
from sources import Seekable
from support import spread_lengths
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from seqbatch import BucketSampler, BucketStream

SAMPLES = 24
LENGTHS = spread_lengths(SAMPLES)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Recorder:
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def training_step(self, batch):
        parts = batch if isinstance(batch, list) else [batch]
        self.seen.append([index for part in parts for index in part.tolist()])
        return self.weight**2

    def validation_step(self, batch):
        self.log("mean", batch.double().mean(), sync_dist=True)

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def recorder(package="lightning.pytorch", **methods):
    return type("Module", (Recorder, importlib.import_module(package).LightningModule), methods)()


def trainer(package="lightning.pytorch", **options):
    defaults = {"accelerator": "cpu", "max_epochs": 3, "enable_checkpointing": False, **QUIET}
    return importlib.import_module(package).Trainer(**defaults | options)


def fit(
    loader, folder, resume=None, saving=(), module=None, package="lightning.pytorch", **options
):
    """The batches seen. Checkpoints are `{step}.ckpt`, by the options in `saving`."""
    saver = importlib.import_module(package).callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **dict(saving)
    )
    module = module or recorder(package)
    saves = {"callbacks": [saver], "enable_checkpointing": True}
    path = resume and folder / f"{resume}.ckpt"
    held_out = sampled(shuffle=False) if options.pop("validates", False) else None
    trainer(package, **saves | options).fit(module, loader, held_out, ckpt_path=path)
    return module.seen


def sampled(batch_size=4, workers=0, kind=DataLoader, samples=SAMPLES, **options):
    sampler = BucketSampler(LENGTHS[:samples], batch_size, **options)
    return kind(range(samples), batch_sampler=sampler, num_workers=workers)


def stateful(**options):
    return sampled(kind=StatefulDataLoader, **options)


def indices(samples):
    return torch.tensor([sample["index"] for sample in samples])


def streamed(workers=0, kind=DataLoader, batch_size=4):
    stream = BucketStream(Seekable(LENGTHS), batch_size, key="x", buffer_size=8)
    return kind(stream, batch_size=None, collate_fn=indices, num_workers=workers)
