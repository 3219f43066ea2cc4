"""The Lightning example, recording its batches. As a script, on two processes."""

import json
import sys
from pathlib import Path

import exact_lightning
import lightning
import with_lightning
from loading.lightning import on_two_ranks

from seqbatch import Padded


class Recording(with_lightning.Module):
    def __init__(self, num_workers=0):
        super().__init__(num_workers)
        self.seen = []

    def training_step(self, batch):
        assert type(batch["steps"]) is Padded
        self.seen.append(batch["index"].tolist())
        return super().training_step(batch)


def fit(module, folder, resume=None, every=None, **options):
    """The batches seen. Saves `{step}.ckpt` each `every` steps, or else after each epoch."""
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=every, auto_insert_metric_name=False
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet, **options
    )
    trainer.fit(module, ckpt_path=resume and folder / f"{resume}.ckpt")
    return module.seen


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    options = {"devices": 2, "strategy": "ddp"}
    whole = fit(module := Recording(), folder, every=4, **options)
    rest = fit(Recording(), folder, resume=8, use_distributed_sampler=False, **options)
    grown = fit(Recording(), folder / "alone", resume=4, **options)
    outcome = [whole, rest, grown, exact_lightning.main(2)]
    (folder / f"{module.global_rank}.json").write_text(json.dumps(outcome))
    on_two_ranks.check_all(folder)
