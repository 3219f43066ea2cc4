"""Two epochs through accelerate, then the rest of the second from its state after one step."""

import json
import sys
from pathlib import Path

from accelerate import Accelerator
from torch.utils.data import DataLoader

from seqbatch import BucketSampler, PadCollator, Padded

LENGTHS = [2, 2, 2, 2, 4, 4, 8, 8]


def main(folder):
    dataset = [[index] * length for index, length in enumerate(LENGTHS)]
    first, second = (BucketSampler(LENGTHS, max_tokens=8) for _ in range(2))
    accelerator = Accelerator()
    loaders = [
        DataLoader(dataset, batch_sampler=s, collate_fn=PadCollator()) for s in (first, second)
    ]
    loader, resumed = accelerator.prepare(*loaders)
    passes = [list(loader), list(loader)]
    second.resume(first.state_after(1))
    resumed.set_epoch(second.epoch)
    passes.append(list(resumed))
    assert all(type(batch) is Padded for batch in passes[0])
    assert len(loader) == len(passes[0])
    seen = [[batch.data[:, 0].tolist() for batch in batches] for batches in passes]
    (folder / f"{accelerator.process_index}.json").write_text(json.dumps(seen))
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
