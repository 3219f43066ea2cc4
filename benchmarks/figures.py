"""Padding and repeat rate of any sampler's batches, computed apart from seqbatch's own code."""

from itertools import combinations

import numpy as np


def padding(lengths, batches):
    real = sum(lengths[batch].sum() for batch in batches)
    return 1 - real / sum(len(batch) * lengths[batch].max(axis=0).sum() for batch in batches)


def _pairs(labels):
    counts = np.unique(labels, return_counts=True)[1]
    return (counts * (counts - 1)).sum()


def _labels(batches):
    labels = np.repeat(np.arange(len(batches)), [len(batch) for batch in batches])
    return labels[np.argsort(np.concatenate(batches))]


def repeat_rate(epochs):
    """The mean over all pairs of epochs."""
    labels = [_labels(batches) for batches in epochs]
    return np.mean([_pairs(a * 2**31 + b) / _pairs(a) for a, b in combinations(labels, 2)])


def describe(lengths, epochs):
    return np.mean([padding(lengths, batches) for batches in epochs]), repeat_rate(epochs)
