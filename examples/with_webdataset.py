"""WebDataset shards as a source whose order depends only on the epoch, so that it can resume.

python examples/with_webdataset.py FOLDER
"""

import random
import sys
from itertools import islice
from pathlib import Path

import webdataset
from torchdata.stateful_dataloader import StatefulDataLoader
from toy import make_dataset

from seqbatch import BucketStream, PadCollator, even_steps


class Shards:
    """In place of `detshuffle=True`, whose own count of epochs starts again at each restart."""

    def __init__(self, urls):
        self.urls = urls
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        urls = random.Random(self.epoch).sample(self.urls, len(self.urls))
        options = {"shardshuffle": False, "nodesplitter": webdataset.split_by_node}
        return iter(webdataset.WebDataset(urls, **options).decode().to_tuple("npy", "cls"))


def write_shards(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(str(folder / "shard-%d.tar"), maxcount=24, verbose=0) as shards:
        for sample in make_dataset():
            index = sample["index"]
            shards.write({"__key__": str(index), "npy": sample["steps"].numpy(), "cls": index})


def make_steps(folder):
    stream = BucketStream(Shards(sorted(map(str, folder.glob("*.tar")))), 8, buffer_size=32)
    loader = StatefulDataLoader(stream, batch_size=None, collate_fn=PadCollator(), num_workers=2)
    return even_steps(loader)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_shards(folder)
    steps = make_steps(folder)
    steps.set_epoch(1)
    before = [index for _, indices in islice(steps, 5) for index in indices.tolist()]

    restarted = make_steps(folder)
    restarted.load_state_dict(steps.state_dict())
    after = [index for _, indices in restarted for index in indices.tolist()]
    print(f"{len(before)} samples, then {len(after)}: {len({*before, *after})} different ones")
