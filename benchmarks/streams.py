"""Streams: their fill beside TRL's, resuming, the cost of a state, memory, and `even_steps`.

python -m benchmarks.streams [fill] [resuming] [states] [memory] [agreeing]
"""

import json
import sys
import tempfile
import time
import tracemalloc
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import datasets
import numpy as np
import torch.distributed as distributed
import torch.multiprocessing
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks import corpora
from benchmarks.harness import publish
from seqbatch import BinPackStream, BucketStream, even_steps, map_stream

IMDB = corpora.shared()["IMDB"]
BUFFER = 10_000
STREAMS = {
    "`BucketStream`, of 32": partial(BucketStream, batch_size=32),
    "`BucketStream`, under 8,192": partial(BucketStream, max_tokens=8192),
    "`BinPackStream`, under 8,192": partial(BinPackStream, max_tokens=8192),
}


class Lengths:
    """A source of IMDB's lengths, drawn at random, that can seek and counts what is read."""

    def __init__(self, count):
        self.count = count
        self.position = 0
        self.read = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def __iter__(self):
        while self.position < self.count:
            block, first = divmod(self.position, 1000)
            for length in np.random.default_rng(block).choice(IMDB, 1000)[first:].tolist():
                self.position += 1
                self.read += 1
                yield length
        self.position = 0


def fill():
    from trl import pack_dataset

    rows = []
    cases = {"IMDB": (IMDB, 8192), "GSM8K": (corpora.table("GSM8K").sum(axis=1), 2048)}
    for name, (lengths, budget) in cases.items():
        lengths = np.random.default_rng(0).permutation(lengths)
        table = datasets.Dataset.from_dict({"input_ids": [np.ones(n, np.int8) for n in lengths]})
        theirs = [
            len(row["input_ids"]) for row in pack_dataset(table.to_iterable_dataset(), budget)
        ]
        stream = BinPackStream(table.to_iterable_dataset(), max_tokens=budget)
        ours = [sum(len(sample["input_ids"]) for sample in batch) for batch in stream]
        assert sum(theirs) == sum(ours) == lengths.sum()
        fills = [f"{np.mean(sizes) / budget:.2%}" for sizes in (theirs, ours)]
        rows.append([f"{name}, {budget:,}", *fills, f"{max(ours):,}"])
    publish("stream-fill", ["lengths, `max_tokens`", "TRL", "BinPackStream", "our largest"], rows)


def resuming():
    rows = []
    for name, make in STREAMS.items():
        stream = make(Lengths(10**7), key=int)
        states = [stream.state_dict() for step, _ in enumerate(stream) if step % 9973 == 5]
        reads = []
        seconds = []
        for state in states:
            source = Lengths(10**7)
            resumed = make(source, key=int)
            began = time.perf_counter()
            resumed.load_state_dict(state)
            next(iter(resumed))
            seconds.append(time.perf_counter() - began)
            reads.append(source.read / BUFFER)
        largest = max(len(json.dumps(state)) for state in states) / 1024
        found = [f"{median(reads):.1f}, {max(reads):.1f}", f"{max(seconds):.1f} s"]
        rows.append([name, len(states), *found, f"{largest:.0f} KiB"])
    header = ["buffers read again: median, and most", "longest resume", "largest state"]
    publish("stream-resuming", ["stream", "positions", *header], rows)


def share_of_states(stream):
    """Of the time of a pass, what goes to asking for the state at each step."""
    asking = 0.0
    began = time.perf_counter()
    for _ in stream:
        asked = time.perf_counter()
        stream.state_dict()
        asking += time.perf_counter() - asked
    return asking / (time.perf_counter() - began - asking)


def states():
    table = datasets.Dataset.from_dict({"input_ids": [np.ones(n, np.int32) for n in IMDB]})
    rows = []
    for name, make in STREAMS.items():
        streams = make(Lengths(500_000), key=int), make(table.to_iterable_dataset())
        rows.append([name, *(f"{share_of_states(stream):.1%}" for stream in streams)])
    publish("stream-states", ["stream", "bare lengths", "tokens from `datasets`"], rows)


def memory():
    ways = {name: partial(make, key=int) for name, make in list(STREAMS.items())[1:]}
    ways["`map_stream`"] = partial(map_stream, list, key=int, collate_fn=list)
    rows = []
    for name, make in ways.items():
        rows.append([name])
        for count in (100_000, 1_000_000):
            tracemalloc.start()
            deque(make(Lengths(count)), maxlen=0)
            rows[-1].append(f"{tracemalloc.get_traced_memory()[1] / 2**20:.1f} MiB")
            tracemalloc.stop()
    publish("stream", ["peak memory of", "100,000 samples", "1,000,000"], rows)


def time_steps(batches):
    """Each step takes 10 ms, and ends with an all-reduce, as DDP's does."""
    gradient = torch.zeros(1000)
    distributed.barrier()
    began = time.perf_counter()
    for _ in islice(batches, 100):
        time.sleep(0.01)
        distributed.all_reduce(gradient)
    return time.perf_counter() - began


def agree_on_a_rank(rank, meeting):
    distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    stream = BucketStream(IMDB[rank::2].tolist(), 32, key=int, buffer_size=320)
    loaders = {
        "a list": list(range(rank, 999)),
        "`StatefulDataLoader`, whose state it keeps": StatefulDataLoader(stream, batch_size=None),
    }
    rows = []
    for name, loader in loaders.items():
        ratios = [time_steps(even_steps(loader)) / time_steps(loader) for _ in range(9)]
        rows.append([name, f"{median(ratios) - 1:.1%}"])
    if rank == 0:
        publish("even-steps", ["loader", "slower by"], rows)
    distributed.barrier()
    distributed.destroy_process_group()


def agreeing():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(agree_on_a_rank, (Path(folder, "meeting").as_uri(),), nprocs=2)


if __name__ == "__main__":
    for part in (fill, resuming, states, memory, agreeing):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
