"""With "save", prints states from mid-epoch. With a file of those, prints what each resumes with.

The set-ups are ones whose plans differ from those of release 0.3.0. That release's depend on the
CPU, so run this with all of NumPy's optional CPU features turned off.
"""

import base64
import json
import pickle
import sys
import warnings
from itertools import islice
from pathlib import Path

from seqbatch import BinPackSampler, BucketSampler, StepSampler

LENGTHS = [(index * index * 7 + index) % 61 // 9 * 5 + 1 for index in range(300)]
IDS = [length // 10 * 100 + index // 40 for index, length in enumerate(LENGTHS)]
SET_UPS = {
    "steps": (StepSampler, {"step_size": 60, "micro_batches": 12}, 12),
    "ids": (BucketSampler, {"batch_size": 6, "keep_apart": IDS}, 9),
    "bins": (BinPackSampler, {"max_tokens": 90, "keep_apart": IDS}, 9),
    "shapes": (BucketSampler, {"batch_size": 2, "shapes": 7, "shuffle": False}, 9),
}
RANKS = 3


def samplers(name):
    kind, options, _ = SET_UPS[name]
    return [kind(LENGTHS, rank=rank, world_size=RANKS, **options) for rank in range(RANKS)]


def samples_in(passes):
    return sorted(index for batches in passes for batch in batches for index in batch)


def save(name):
    ranks = samplers(name)
    steps = SET_UPS[name][2]
    passes = [iter(sampler) for sampler in ranks]
    for sampler, batches in zip(ranks, passes, strict=True):
        sampler.set_epoch(1)
        list(islice(batches, steps))
    return {
        "sampler": ranks[0].state_after(steps),
        "iterator": passes[0].state_dict(),
        "pickle": base64.b64encode(pickle.dumps(ranks[0], protocol=4)).decode(),
        "rest": samples_in(passes),
    }


def resume(name, saved):
    from seqbatch._loading.samplers.run import place_by_old_plan

    def from_state(state):
        ranks = samplers(name)
        for sampler in ranks:
            sampler.resume(state)
        return samples_in(ranks)

    steps = SET_UPS[name][2]
    passes = [iter(sampler) for sampler in samplers(name)]
    for batches in passes:
        batches.load_state_dict(saved["iterator"])
    unpickled = pickle.loads(base64.b64decode(saved["pickle"]))
    place = place_by_old_plan(samplers(name)[0]._schedule_for(RANKS), 1, steps)
    return {
        "sampler": from_state(saved["sampler"]),
        "iterator": samples_in(passes),
        "pickle": from_state(unpickled.state_after(steps)),
        "count": (~place.done).nonzero()[0].tolist(),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "save":
        print(json.dumps({name: save(name) for name in SET_UPS}))
    else:
        states = json.loads(Path(sys.argv[1]).read_text())
        print(json.dumps({name: resume(name, saved) for name, saved in states.items()}))
