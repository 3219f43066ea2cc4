"""DDP training that can be killed, and restarted on any number of processes.

torchrun --standalone --nproc-per-node 2 examples/with_torchrun.py checkpoint.pt
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from toy import Copier, make_dataset

from seqbatch import BucketSampler, PadCollator, UnbiasedLoss

checkpoint = Path(sys.argv[1])
distributed.init_process_group("gloo")
dataset = make_dataset()
sampler = BucketSampler.from_dataset(dataset, max_tokens=256)  # finds its rank by itself
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollator())
model = DistributedDataParallel(Copier())
criterion = UnbiasedLoss(torch.nn.MSELoss())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
parts = {"model": model, "criterion": criterion, "optimizer": optimizer}

if checkpoint.exists():
    saved = torch.load(checkpoint, weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    sampler.resume(saved["sampler"])

for epoch in range(sampler.epoch, 3):
    sampler.set_epoch(epoch)
    for steps, batch in enumerate(loader, 1):
        loss = criterion(model(batch), batch["steps"])
        model.zero_grad()
        loss.backward()
        optimizer.step()
        if distributed.get_rank() == 0:  # one rank's state serves all
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**saved, "sampler": sampler.state_after(steps)}, f"{checkpoint}.part")
            os.replace(f"{checkpoint}.part", checkpoint)
    if distributed.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item() / criterion.scale:.4f}")
distributed.barrier()
distributed.destroy_process_group()
