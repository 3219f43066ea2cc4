"""DDP training on streamed Parquet shards, which can be killed and goes on with nothing lost.

torchrun --standalone --nproc-per-node 2 examples/with_parquet.py FOLDER

It writes its own shards to FOLDER, and keeps its checkpoint there.
"""

import os
import sys
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as distributed
from datasets.distributed import split_dataset_by_node
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader
from toy import Copier, count_steps, make_dataset

from seqbatch import BucketStream, PadCollator, even_steps, masked_loss, with_loss_weights

EPOCHS = 3
SHARD_EDGES = [0, 150, 190, 290, 320]  # of unequal size, so the ranks get unequal work


def write_shards(folder):
    rows = [{**sample, "steps": sample["steps"].tolist()} for sample in make_dataset(320)]
    folder.mkdir(parents=True, exist_ok=True)
    for number, start in enumerate(SHARD_EDGES[:-1]):
        table = pyarrow.Table.from_pylist(rows[start : SHARD_EDGES[number + 1]])
        pyarrow.parquet.write_table(table, folder / f"shard-{number}.parquet")


def make_steps(folder, rank, world_size):
    """Each epoch after the first takes the shards in a new order."""
    source = datasets.IterableDataset.from_parquet(sorted(map(str, folder.glob("*.parquet"))))
    source = split_dataset_by_node(source, rank, world_size)
    stream = BucketStream(source, max_tokens=400, key="steps", buffer_size=24)  # usually 10,000
    loader = StatefulDataLoader(stream, batch_size=None, collate_fn=PadCollator(), num_workers=2)
    return even_steps(loader)


def train(folder):
    """Yields the epoch, the batch and its weight after each step has been saved."""
    rank = distributed.get_rank()
    checkpoint = folder / "checkpoint.pt"
    torch.manual_seed(0)
    model = DistributedDataParallel(Copier())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    steps = make_steps(folder, rank, distributed.get_world_size())
    parts = {"model": model, "optimizer": optimizer, "steps": steps}
    first_epoch = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        first_epoch = saved["epoch"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(first_epoch, EPOCHS):
        steps.set_epoch(epoch)
        # Under max_tokens the steps have about equal terms. These weights leave out the repeats.
        for batch, weight, _ in with_loss_weights(steps, count_steps):
            optimizer.zero_grad()
            loss = masked_loss(torch.nn.MSELoss(), model(batch), batch["steps"])
            (weight * loss).backward()
            optimizer.step()
            saved = {name: part.state_dict() for name, part in parts.items()}  # on every rank
            if rank == 0:
                torch.save({**saved, "epoch": epoch}, f"{checkpoint}.part")
                os.replace(f"{checkpoint}.part", checkpoint)
            yield epoch, batch, weight


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    distributed.init_process_group("gloo")
    if distributed.get_rank() == 0:
        write_shards(folder)
    distributed.barrier()
    repeats = [weight == 0 for _, _, weight in train(folder)]
    print(f"rank {distributed.get_rank()}: {len(repeats)} steps, {sum(repeats)} of them repeats")
    distributed.barrier()
    distributed.destroy_process_group()
