"""The cost of planning and resuming, and the balance among ranks."""

import time
import tracemalloc

import numpy as np
from torch.utils.data import BatchSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks import corpora
from benchmarks.harness import publish, race
from seqbatch import BucketSampler, plan_batches

IMDB = corpora.shared()["IMDB"]
CAPS = [{"batch_size": 32}, {"max_tokens": 8192}]


def spell(options):
    return ", ".join(f"`{name}={value}`" for name, value in options.items())


def like_imdb(count):
    return np.random.default_rng(0).choice(IMDB, count)


def speed():
    lengths, rows = like_imdb(10**6).tolist(), []
    for caps in CAPS:
        theirs, ours = race(
            lambda: list(BatchSampler(LengthGroupedSampler(32, lengths=lengths), 32, False)),
            lambda caps=caps: list(BucketSampler(lengths, **caps)),
            rounds=9,
        )
        rows.append([spell(caps), f"{theirs:.2f} s", f"{ours:.2f} s", f"{theirs / ours:.1f}×"])
    publish("planning", ["cap", "LengthGroupedSampler", "BucketSampler", "speed-up"], rows)


def scale():
    rows = []
    for caps in CAPS:
        for count in (10**6, 10**7, 10**8):
            lengths, began = like_imdb(count), time.perf_counter()
            plan_batches(lengths, rank=5, world_size=1024, **caps)
            seconds = time.perf_counter() - began
            tracemalloc.start()
            plan_batches(lengths, rank=5, world_size=1024, **caps)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            rows.append([spell(caps), f"{count:,}", f"{seconds:.2f} s", f"{peak / count:.0f}"])
    publish("scale", ["cap", "samples", "time", "peak bytes a sample"], rows)


def resuming():
    lengths, rows = like_imdb(10**7), []

    def first_batch(world_size, state=None):
        sampler = BucketSampler(lengths, 32, rank=5, world_size=world_size)
        if state:
            sampler.resume(state)
        next(iter(sampler))
        return sampler

    sampler = first_batch(1024)
    for share in (0.01, 0.5, 0.99):
        state = sampler.state_after(int(share * len(sampler)))
        fresh, *resumed = race(
            lambda: first_batch(1024),
            lambda state=state: first_batch(1024, state),
            lambda state=state: first_batch(768, state),
            rounds=3,
        )
        rows.append([f"{share:.0%}", *(f"{seconds / fresh:.1f}×" for seconds in resumed)])
    publish("resuming", ["stopped at", "resumed on 1,024 ranks", "on 768 ranks"], rows)


def balance():
    rows = []
    for name, lengths in corpora.shared().items():
        rows.append([name])
        for caps in ({"batch_size": 32}, {"max_tokens": corpora.budget(lengths)}):
            samplers = [BucketSampler(lengths, rank=r, world_size=8, **caps) for r in range(8)]
            plans = [[b for epoch in range(5) for b in one.plan(epoch)] for one in samplers]
            costs = np.array([[len(b) * lengths[b].max() for b in plan] for plan in plans])
            rows[-1].append(f"{costs.max(axis=0).sum() / costs.mean(axis=0).sum():.3f}")
    publish("balance", ["lengths", "`batch_size=32`", "`max_tokens`"], rows)


if __name__ == "__main__":
    speed()
    balance()
    resuming()
    scale()
