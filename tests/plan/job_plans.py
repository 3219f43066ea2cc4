"""Prints a digest of the plan of each of many set-ups, for a test to compare between processes."""

import json
import warnings
from itertools import product

import numpy as np

from seqbatch import balanced_weights
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import make_plan_options
from seqbatch._plan.planner import make_planner
from seqbatch._plan.planning import make_schedule


def set_ups(count):
    rng = np.random.default_rng(count)
    tokens = rng.integers(1, 30, count) * rng.integers(1, 30, count)
    weights = balanced_weights(tokens % 7, temperature=3.3)
    ids = {"keep_apart": rng.integers(0, count // 4, count)}
    samplers = [
        ({"batch_size": 4}, {}),
        ({"max_tokens": 2000, "heaviest_first": True}, {}),
        ({"batch_size": 8}, ids),
        ({"max_tokens": 2000}, {"weights": weights}),
        ({"max_tokens": 4000, "min_batch_size": 2, "epoch_size": 99}, {"weights": weights, **ids}),
        ({"batch_size": 4, "shapes": 6, "drop_last": True}, {}),
        ({"max_tokens": 2000}, {"packed": True, "weights": weights, **ids}),
        ({"batch_size": 48, "micro_batches": 3}, {}),
        ({"batch_size": 100, "micro_batches": 6}, {}),
    ]
    kinds = {"tokens": tokens, "ties": tokens % 3 * 100 + 100, "wide": tokens + count % tokens}
    for (kind, lengths), (options, arrays) in product(kinds.items(), samplers):
        planner = make_planner(as_lengths(lengths), make_plan_options(**options), **arrays)
        yield f"{count} {kind}, {options}, {list(arrays)}", planner


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    digests = {
        f"{name} on {ranks}": make_schedule(planner, ranks).epoch(1).digest
        for count in (600, 2048)
        for name, planner in set_ups(count)
        for ranks in (1, 4)
    }
    print(json.dumps(digests))
