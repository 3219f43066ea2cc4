"""Does bucketing cost accuracy? Two tasks, three settings of the dial, eight seeds."""

import time

import digits
import numpy as np
import tagger

from benchmarks.corpora import DATA
from benchmarks.harness import publish, without_numba

SEEDS = 8
DIALS = {"plain shuffling": {"num_buckets": 1}, "default": {}, "full sort": {"bucket_size": 32}}
TASKS = {"digits": (digits, "fsdd", 0.95), "tagger": (tagger, "ud", 0.88)}


def trial(task, training, test, goal, seed, dial):
    """The final accuracy, and the seconds of training until an epoch first ended at the goal."""
    spent, reached, began = 0.0, np.inf, time.perf_counter()
    for model in task.train(training, seed=seed, **dial):
        spent += time.perf_counter() - began
        accuracy = task.accuracy(model, test)
        reached = min(reached, spent) if accuracy >= goal else reached
        began = time.perf_counter()
    return accuracy, reached


@without_numba  # the native route is as fast with any bucket size
def main():
    rows = []
    for name, (task, folder, goal) in TASKS.items():
        data = task.load(DATA / folder)
        results = np.array(
            [
                [trial(task, *data, goal, seed, dial) for dial in DIALS.values()]
                for seed in range(SEEDS)
            ]
        )
        for label, (accuracies, times) in zip(DIALS, results.transpose(1, 2, 0), strict=True):
            spread = f"{accuracies.mean():.2%} ± {100 * accuracies.std(ddof=1):.2f}"
            rows.append([name, label, spread, f"{np.median(times):.1f} s to {goal:.0%}"])
    publish("accuracy", ["task", "batches", "test accuracy", "median training time"], rows)


if __name__ == "__main__":
    main()
