"""One epoch of DDP from the checkpoint in a folder. With a step number, die there."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.utils.data import DataLoader
from toy import Copier, make_dataset

from seqbatch import BucketSampler, PadCollator


def main(folder, fatal_step=None):
    dataset = make_dataset()
    sampler = BucketSampler.from_dataset(dataset, max_tokens=200)
    len(sampler)  # before the process group exists, which must not settle the rank
    distributed.init_process_group("gloo")
    rank, world = distributed.get_rank(), distributed.get_world_size()
    if (folder / "state.json").exists():
        sampler.resume(json.loads((folder / "state.json").read_text()))
    model, seen = torch.nn.parallel.DistributedDataParallel(Copier()), []
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollator())
    for steps, batch in enumerate(loader, 1):
        model(batch).data.sum().backward()
        if str(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        seen.append(batch["index"].tolist())
        (folder / f"{world}-{rank}.json").write_text(json.dumps(seen))
        if rank == 0:
            (folder / "state.json").write_text(json.dumps(sampler.state_after(steps)))
        distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
