"""What the ranks' check of one another costs, and what our callback costs any Lightning user."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.distributed as distributed

from benchmarks.harness import publish
from seqbatch import BucketSampler

STEPS = 200
STEP_SECONDS = 0.01

# The time of all that is ours: importing the entry point, and making the callback.
CALLBACK = """
import time, lightning
from importlib.metadata import entry_points
[entry] = entry_points(group="lightning.pytorch.callbacks_factory", name="seqbatch")
began = time.perf_counter()
entry.load()()
print(time.perf_counter() - began)
"""


def time_in_sampler(sampler):
    """Of a pass whose steps take 10 ms, and end with an all-reduce, as DDP's do."""
    gradient = torch.zeros(1000)
    spent = 0.0
    batches = iter(sampler)
    distributed.barrier()
    while True:
        began = time.perf_counter()
        batch = next(batches, None)
        spent += time.perf_counter() - began
        if batch is None:
            return spent
        time.sleep(STEP_SECONDS)
        distributed.all_reduce(gradient)


def check_on_a_rank(rank, port, result):
    store = distributed.TCPStore("127.0.0.1", port)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    lengths = np.random.default_rng(0).integers(1, 500, 2 * 32 * STEPS)
    checked = BucketSampler(lengths, 32)
    unchecked = BucketSampler(lengths, 32, rank=rank, world_size=2)
    costs = [time_in_sampler(checked) - time_in_sampler(unchecked) for _ in range(5)]
    if rank == 0:
        result.write_text(str(median(costs)))
    distributed.barrier()
    distributed.destroy_process_group()


def check_cost():
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "seconds")
        torch.multiprocessing.spawn(check_on_a_rank, (store.port, result), nprocs=2)
        return float(result.read_text())


def callback_cost():
    runs = (subprocess.check_output([sys.executable, "-c", CALLBACK]) for _ in range(3))
    return median(map(float, runs))


if __name__ == "__main__":
    check = check_cost()
    share = check / (STEPS * STEP_SECONDS)
    rows = [
        [
            "the ranks' check, in a pass of 200 steps of 10 ms",
            f"{1e3 * check:.1f} ms, or {share:.2%}",
        ],
        ["our callback, in making a Lightning `Trainer`", f"{1e3 * callback_cost():.1f} ms"],
    ]
    publish("ranks", ["what", "adds"], rows)
