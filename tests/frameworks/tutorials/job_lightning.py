"""Lightning as in its tutorial, with no hook or flag for the sampler."""

import lightning
import torch
from frameworks.tutorials import common


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = common.make_model()

    def on_train_batch_start(self, batch, number):
        if self.trainer.ckpt_path is None:
            common.die_at(self.global_step)

    def training_step(self, batch):
        common.record(self.current_epoch, batch)
        return self.model.each_loss(batch).mean()

    def validation_step(self, batch):
        self.log("loss", self.model.each_loss(batch).mean(), sync_dist=True)

    def predict_step(self, batch):
        return self.model.each_loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main():
    path = common.folder() / "last.ckpt"
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        common.folder(), every_n_train_steps=1, save_last=True, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=common.EPOCHS, callbacks=[saver], logger=False
    )
    module = Module()
    training = common.loader_of(common.TRAINING, shuffle=True)
    held_out = common.loader_of(common.HELD_OUT, shuffle=False)
    trainer.fit(module, training, held_out, ckpt_path=path if path.exists() else None)
    metric = trainer.callback_metrics["loss"].item()
    by_rank = [None, None]
    torch.distributed.all_gather_object(by_rank, torch.cat(trainer.predict(module, held_out)))
    common.report(module.model, metric, torch.cat(by_rank).tolist())
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
