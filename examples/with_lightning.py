"""Lightning on one process or several, which resumes exactly from any checkpoint.

python examples/with_lightning.py [--devices 2] [--resume CHECKPOINT]
"""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader
from toy import Copier, make_dataset

from seqbatch import BucketSampler, PadCollator, UnbiasedLoss


class Module(lightning.LightningModule):
    def __init__(self, num_workers=0):
        super().__init__()
        self.model = Copier()
        self.criterion = UnbiasedLoss(torch.nn.MSELoss())  # a submodule, so checkpoints keep it
        self.dataset = make_dataset()
        self.num_workers = num_workers
        self.sampler = BucketSampler.from_dataset(self.dataset, batch_size=8)

    def train_dataloader(self):
        options = {"collate_fn": PadCollator(), "num_workers": self.num_workers}
        return DataLoader(self.dataset, batch_sampler=self.sampler, **options)

    def training_step(self, batch):
        return self.criterion(self.model(batch), batch["steps"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--resume")
    args = parser.parse_args()
    trainer = lightning.Trainer(accelerator="cpu", devices=args.devices, max_epochs=3, logger=False)
    trainer.fit(Module(), ckpt_path=args.resume)
    trainer.print(f"trained {trainer.global_step} steps")
