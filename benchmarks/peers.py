"""Epochs from other libraries' samplers, as lists of batches of indices."""

import warnings

import numpy as np
import torch


def in_batches(indices, batch_size):
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def shuffled(count, batch_size, seed):
    sampler = torch.utils.data.RandomSampler(range(count), generator=torch.manual_seed(seed))
    return in_batches(list(sampler), batch_size)


def length_grouped(lengths, batch_size, seed):
    from transformers.trainer_pt_utils import LengthGroupedSampler

    sampler = LengthGroupedSampler(batch_size, lengths=lengths, generator=torch.manual_seed(seed))
    return in_batches(list(sampler), batch_size)


def lhotse_epochs(lengths, count, num_buckets=30, **caps):
    """Lengths are taken for seconds, so that `max_duration` is in their unit."""
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    epochs = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the cuts are in memory
        for seed in range(count):
            # It shuffles only within a buffer, so it gets its cuts in a new order each time.
            order = np.random.default_rng(seed).permutation(len(lengths))
            cuts = CutSet.from_cuts(MonoCut(str(at), 0, float(lengths[at]), 0) for at in order)
            options = {"num_buckets": num_buckets, "shuffle": True, "seed": seed, **caps}
            batches = DynamicBucketingSampler(cuts, **options)
            epochs.append([[int(cut.id) for cut in batch] for batch in batches])
    return epochs
