"""Lightning on streamed Parquet shards. It resumes from any checkpoint with no batch lost.

python examples/stream_lightning.py FOLDER [--resume CHECKPOINT]
"""

import argparse
from pathlib import Path

import lightning
import torch
from toy import Copier
from with_parquet import make_steps, write_shards

from seqbatch import UnbiasedLoss


class Module(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.model = Copier()
        self.criterion = UnbiasedLoss(torch.nn.MSELoss())  # a submodule, so checkpoints keep it
        self.folder = folder

    def prepare_data(self):
        write_shards(self.folder)

    def train_dataloader(self):
        return make_steps(self.folder, self.global_rank, self.trainer.world_size)

    def training_step(self, batch):
        return self.criterion(self.model(batch), batch["steps"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--resume")
    args = parser.parse_args()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=3, default_root_dir=args.folder, logger=False
    )
    trainer.fit(Module(args.folder), ckpt_path=args.resume)
