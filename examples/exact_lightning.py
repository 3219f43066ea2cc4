"""Under Lightning, the same weights and validation loss on any number of devices.

python examples/exact_lightning.py [DEVICES]
"""

import sys

import lightning
import torch
from torch.utils.data import DataLoader
from toy import Copier, count_steps, make_dataset

from seqbatch import (
    BucketSampler,
    PadCollator,
    StepSampler,
    masked_loss,
    scan_lengths,
    with_loss_weights,
)

ACCUMULATE = 2


class WeightedLoader(DataLoader):
    def __iter__(self):
        return with_loss_weights(super().__iter__(), count_steps, accumulate=ACCUMULATE)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Copier()
        self.dataset = make_dataset()

    def train_dataloader(self):
        sampler = StepSampler(scan_lengths(self.dataset), 24, micro_batches=ACCUMULATE)
        return WeightedLoader(self.dataset, batch_sampler=sampler, collate_fn=PadCollator())

    def training_step(self, weighted):
        batch, weight, _ = weighted
        loss = masked_loss(torch.nn.MSELoss(), self.model(batch), batch["steps"])
        return ACCUMULATE * weight * loss  # as Lightning divides by it

    def val_dataloader(self):
        sampler = BucketSampler(scan_lengths(self.dataset[:31]), 4, shuffle=False)
        return DataLoader(self.dataset, batch_sampler=sampler, collate_fn=PadCollator())

    def validation_step(self, batch):
        self.log("loss", self.model.each_loss(batch).mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def main(devices):
    """Returns the logged validation loss."""
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=1,
        accumulate_grad_batches=ACCUMULATE,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Module())
    loss = trainer.callback_metrics["loss"].item()
    trainer.print(f"validation loss {loss:.6f}")
    return loss


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
