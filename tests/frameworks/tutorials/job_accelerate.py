"""accelerate as in its example on checkpointing, which never sets an epoch."""

import torch
from accelerate import Accelerator
from frameworks.tutorials import common


def main():
    accelerator = Accelerator()
    model = common.make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    training = common.loader_of(common.TRAINING, shuffle=True)
    held_out = common.loader_of(common.HELD_OUT, shuffle=False)
    wrapped, optimizer, training, held_out = accelerator.prepare(
        model, optimizer, training, held_out
    )

    step = max((int(path.suffix[1:]) for path in common.folder().glob("step.*")), default=0)
    if step:
        accelerator.load_state(common.folder() / f"step.{step}")
    first_epoch, skipped = divmod(step, len(training))

    for epoch in range(first_epoch, common.EPOCHS):
        is_resumed = epoch == first_epoch and step
        for batch in accelerator.skip_first_batches(training, skipped) if is_resumed else training:
            optimizer.zero_grad()
            accelerator.backward(wrapped(batch).data.square().mean())
            optimizer.step()
            step += 1
            common.record(epoch, batch)
            accelerator.save_state(common.folder() / f"step.{step}", safe_serialization=False)
            common.die_at(step)

        pairs = []
        for batch in held_out:
            with torch.no_grad():
                indices, losses = accelerator.gather_for_metrics(
                    (batch["index"], model.each_loss(batch))
                )
            pairs += zip(indices.tolist(), losses.tolist(), strict=True)

    predictions = [loss for _, loss in sorted(pairs)]
    common.report(model, sum(predictions) / len(predictions), predictions)
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
