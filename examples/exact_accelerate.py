"""Under accelerate, the same weights and validation loss on any number of processes.

python examples/exact_accelerate.py
ACCELERATE_USE_CPU=1 torchrun --standalone --nproc-per-node 2 examples/exact_accelerate.py
"""

import torch
from accelerate import Accelerator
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


def main():
    """Returns the validation loss."""
    torch.manual_seed(0)
    accelerator = Accelerator()  # with gradient_accumulation_steps, it would divide the loss again
    dataset = make_dataset()
    model = Copier()
    training = StepSampler(scan_lengths(dataset), 24, micro_batches=ACCUMULATE)
    held_out = BucketSampler(scan_lengths(dataset[:31]), 4, shuffle=False)
    loaders = [
        DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollator())
        for sampler in (training, held_out)
    ]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model, optimizer, loader, validation = accelerator.prepare(model, optimizer, *loaders)

    for batch, weight, last in with_loss_weights(loader, count_steps, accumulate=ACCUMULATE):
        loss = masked_loss(torch.nn.MSELoss(), model(batch), batch["steps"])
        accelerator.backward(weight * loss)
        if last:
            optimizer.step()
            optimizer.zero_grad()

    losses = []
    with torch.no_grad():
        for batch in validation:
            each = accelerator.unwrap_model(model).each_loss(batch)
            losses += accelerator.gather_for_metrics(each).tolist()
    accelerator.print(f"validation loss {sum(losses) / len(losses):.6f}")
    return sum(losses) / len(losses)


if __name__ == "__main__":
    main()
    Accelerator().wait_for_everyone()
    Accelerator().end_training()
