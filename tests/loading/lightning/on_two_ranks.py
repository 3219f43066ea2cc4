"""What tests/frameworks/job_lightning.py also checks, so that two ranks start only once."""

import lightning
import pytest
import torch
import torchmetrics
from loading.lightning.modules import fit, recorder, sampled, streamed, trainer
from support import flat
from torch.utils.data import DataLoader

from seqbatch import even_steps
from seqbatch._loading.ranks import Ranks

TWO = {"devices": 2, "strategy": "ddp"}


def validation_step(self, batch):
    self.metric.update(batch.float())
    self.log("mean", batch.float().mean(), sync_dist=True)
    self.log("count", float(len(batch)), reduce_fx="sum", sync_dist=True)
    self.log("metric", self.metric)


def logged_means_are_exact():
    loaders = {
        23: sampled(4, samples=23, shuffle=False),
        7: sampled(1, samples=7),
        24: even_steps(DataLoader(range(24)[:16] if Ranks(None).rank else range(16, 24), 4)),
    }
    for samples, loader in loaders.items():
        module = recorder(validation_step=validation_step)
        module.metric = torchmetrics.MeanMetric()
        [found] = trainer(**TWO).validate(module, loader, verbose=False)
        mean = (samples - 1) / 2
        assert found == pytest.approx({"mean": mean, "metric": mean, "count": samples})
    with pytest.raises(ValueError, match="min_batch_size"):
        trainer(**TWO).validate(recorder(), sampled(3, samples=4, min_batch_size=3), verbose=False)


class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        assert batch_indices == [[batch.tolist() for batch in predictions]]
        self.has_written = True


def each_rank_predicts_a_run_of_indices():
    for batch_size in (1, 5):
        writer = Writer("epoch")
        loader = sampled(batch_size, samples=23)
        own = torch.cat(trainer(callbacks=[writer], **TWO).predict(recorder(), loader)).tolist()
        assert flat(Ranks(None).objects(own)) == list(range(23))
        assert loader.batch_sampler.gather(own) == list(range(23))
        assert writer.has_written


def a_stream_is_shared_and_resumed(folder):
    for workers in (0, 2):
        saving = {"every_n_train_steps": 1}
        whole = fit(streamed(workers, batch_size=2), folder / f"{workers}", saving=saving, **TWO)
        assert sorted(flat(Ranks(None).objects(flat(whole[:6])))) == list(range(24))
        rest = fit(streamed(workers, batch_size=2), folder / f"{workers}", resume=8, **TWO)
        assert rest == whole[8:]


def check_all(folder):
    each_rank_predicts_a_run_of_indices()
    a_stream_is_shared_and_resumed(folder)
    logged_means_are_exact()
