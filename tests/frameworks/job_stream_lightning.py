"""The Lightning recipe for streams on two ranks. Each checks that restarts lose no batch."""

import sys
from pathlib import Path

import stream_lightning
import torch.distributed as distributed
from frameworks.job_lightning import fit
from support import flat


class Recording(stream_lightning.Module):
    def __init__(self, folder):
        super().__init__(folder)
        self.seen = []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch["index"].tolist()))
        return super().training_step(batch)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    options = {"devices": 2, "strategy": "ddp"}
    whole = fit(Recording(folder), folder / "steps", every=1, **options)
    ranks = [None, None]
    distributed.all_gather_object(ranks, whole)
    for epoch in range(3):
        batches = [batch for number, batch in flat(ranks) if number == epoch]
        assert set(flat(batches)) == set(range(320))

    first, second = (sum(number <= epoch for number, _ in whole) for epoch in range(2))
    for stop in (first - 1, first, first + 3):
        assert (
            fit(Recording(folder), folder / "steps", resume=stop, every=99, **options)
            == whole[stop:]
        )
    assert fit(Recording(folder), folder / "epochs", **options) == whole
    assert fit(Recording(folder), folder / "epochs", resume=second, **options) == whole[second:]
    distributed.barrier()
