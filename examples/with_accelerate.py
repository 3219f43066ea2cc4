"""accelerate shards the batches, and the sampler makes them come out even.

python examples/with_accelerate.py
ACCELERATE_USE_CPU=1 torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from toy import Copier, make_dataset

from seqbatch import BucketSampler, PadCollator, UnbiasedLoss

accelerator = Accelerator()
dataset = make_dataset()
sampler = BucketSampler.from_dataset(dataset, max_tokens=256)
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollator())
model = Copier()
criterion = UnbiasedLoss(torch.nn.MSELoss())
accelerator.register_for_checkpointing(criterion)  # for accelerator.save_state
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for epoch in range(sampler.epoch, 3):
    loader.set_epoch(epoch)  # on the prepared loader, which passes it on
    for batch in loader:
        loss = criterion(model(batch), batch["steps"])
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    accelerator.print(f"epoch {epoch}: loss {loss.item() / criterion.scale:.4f}")
accelerator.wait_for_everyone()  # gloo may abort a process that exits while it is still at work
accelerator.end_training()
