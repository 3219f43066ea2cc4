import base64
import json
import os
import pickle
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import FROZEN, NEEDS_NUMPY_2, flat, spread_lengths

from seqbatch import BinPackSampler, BucketSampler, StepSampler
from seqbatch._loading.samplers.run import Run, describe_options, read_run, write_run
from seqbatch._plan.evaluation import InIndexOrder, SameSizes

LENGTHS = spread_lengths(120)
BUDGET = 3 * int(LENGTHS.max())
IDS = np.arange(120) // 2


def frozen(name):
    return json.loads((FROZEN / name).read_text())


def stop_after(sampler, steps=4):
    sampler.set_epoch(2)
    batches = iter(sampler)
    return flat(islice(batches, steps)), json.loads(json.dumps(batches.state_dict()))


def rest_of(sampler, state):
    batches = iter(sampler)
    batches.load_state_dict(state)
    return flat(batches)


@pytest.mark.parametrize(
    ("kind", "saved", "changes"),
    [
        (BucketSampler, {"batch_size": 4}, {"batch_size": 7}),
        (BucketSampler, {"batch_size": 4, "keep_apart": IDS}, {"seed": 1, "boundaries": [20]}),
        (BucketSampler, {"batch_size": 4, "shapes": 3}, {"shapes": None}),
        (BucketSampler, {"batch_size": 4, "heaviest_first": True}, {"shapes": 3}),
        (BucketSampler, {"max_tokens": 60, "oversize": "skip"}, {"max_tokens": BUDGET}),
        (BucketSampler, {"max_tokens": BUDGET, "cost": lambda n: n + 1}, {"batch_size": 3}),
        (BinPackSampler, {"max_tokens": BUDGET}, {"max_tokens": 2 * BUDGET, "seed": 3}),
        (StepSampler, {"step_size": 12, "micro_batches": 2}, {"micro_batches": 3, "seed": 1}),
    ],
)
def test_an_iterator_with_other_options_gives_the_samples_not_yet_seen(kind, saved, changes):
    seen, state = stop_after(kind(LENGTHS, **saved))
    batches = iter(kind(LENGTHS, **saved | changes))
    batches.load_state_dict(state)
    seen += flat(islice(batches, 3))
    rest = rest_of(kind(LENGTHS, **saved | changes | {"seed": 9}), batches.state_dict())
    assert sorted(seen + rest) == list(range(120))


def test_under_weights_another_seed_knows_the_draws_that_were_seen():
    weights = 1 + np.arange(120) % 3
    seen, state = stop_after(BucketSampler(LENGTHS, 4, weights=weights))
    other = BucketSampler(LENGTHS, 5, weights=weights, seed=1)
    assert Counter(rest_of(other, state)) == Counter(flat(other.plan(2))) - Counter(seen)


@pytest.mark.parametrize(
    ("sampler", "change", "message"),
    [
        (BinPackSampler(LENGTHS, max_tokens=BUDGET), {}, "by a BucketSampler.*state_after"),
        (BucketSampler(LENGTHS, max_tokens=BUDGET, cost=lambda n: 2 * n), {}, "another cost"),
        (BucketSampler(LENGTHS, 4, cost=lambda n: 9 * n), {}, "another cost"),
        (BucketSampler(LENGTHS, 4), {"planner": "drawn-9"}, "upgrade seqbatch"),
        (BucketSampler(LENGTHS, 4), {"recipe": "{"}, "damaged"),
        (BucketSampler(LENGTHS, 4), {"recipe": "[]"}, "damaged"),
    ],
)
def test_a_plan_that_cannot_be_made_again_is_refused(sampler, change, message):
    _, state = stop_after(BucketSampler(LENGTHS, max_tokens=BUDGET))
    with pytest.raises(ValueError, match=message):
        rest_of(sampler, state | change)


def test_an_old_state_under_other_options_is_refused():
    lengths = [(7 * index) % 23 + 1 for index in range(24)]
    with pytest.raises(ValueError, match=r"earlier release.*state_after"):
        rest_of(BucketSampler(lengths, 5), frozen("sampler-state-1.json")["iterator"])


def saved_and_read(schedule, sampler, steps, **keywords):
    run = Run(schedule, 0, schedule.epoch(0), 0, None)
    state = write_run(run, steps, sampler._identity, **keywords)
    return read_run(state, sampler._identity, sampler._schedule_for)


def test_a_state_that_was_not_in_order_is_refused_only_in_mid_epoch():
    sampler = BucketSampler(LENGTHS, 4)
    schedule = sampler._schedule_for(1)
    assert saved_and_read(schedule, sampler, 0, in_order=False).done is None
    assert saved_and_read(schedule, sampler, 30, in_order=False).finished
    with pytest.raises(ValueError, match="leave in_order=True"):
        saved_and_read(schedule, sampler, 29, in_order=False)


@pytest.mark.parametrize("kind", [InIndexOrder, SameSizes])
def test_a_state_from_an_evaluation_is_read_by_its_own_schedule(kind):
    sampler = BucketSampler(LENGTHS, 4, shuffle=False)
    schedule = kind(sampler._planner, 7)
    done = saved_and_read(schedule, sampler, 2).done
    assert done.nonzero()[0].tolist() == sorted(schedule.epoch(0).samples_before(2))


def test_the_digest_of_options_ignores_only_the_seed():
    def described(kind=BucketSampler, **options):
        return describe_options(kind(LENGTHS, **options)._schedule_for(2))

    digests = [
        described(batch_size=4),
        described(batch_size=4, shuffle=False),
        described(batch_size=4, keep_apart=IDS),
        described(max_tokens=BUDGET),
        described(BinPackSampler, max_tokens=BUDGET),
        described(StepSampler, step_size=4),
        described(StepSampler, step_size=4, micro_batches=2),
        describe_options(SameSizes(BucketSampler(LENGTHS, 4)._planner, 2)),
    ]
    assert len(set(digests)) == len(digests)
    assert described(batch_size=4, seed=5) == digests[0]


@pytest.mark.filterwarnings("ignore::seqbatch.SeqbatchWarning")
@NEEDS_NUMPY_2
def test_the_planner_keeps_its_batches_while_it_keeps_its_name():
    for saved in frozen("sampler-states-drawn-2.json").values():
        sampler = pickle.loads(base64.b64decode(saved["pickle"]))
        assert sampler._schedule_for(3).epoch(1).digest == saved["iterator"]["plan"]
        place = read_run(saved["iterator"], sampler._identity, sampler._schedule_for)
        assert (~place.done).nonzero()[0].tolist() == saved["rest"]


@pytest.mark.slow
@NEEDS_NUMPY_2
def test_states_of_plans_that_have_changed_resume_with_the_samples_not_yet_seen():
    features = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    environment = {**os.environ, "NPY_DISABLE_CPU_FEATURES": " ".join(features)}
    old = "sampler-states-drawn.json"
    command = [sys.executable, Path(__file__).with_name("job_states.py"), FROZEN / old]
    resumed = json.loads(subprocess.check_output(command, env=environment))
    new = frozen("sampler-states-drawn-2.json")
    for name, saved in frozen(old).items():
        assert saved["iterator"]["plan"] != new[name]["iterator"]["plan"], name
        assert resumed[name] == dict.fromkeys(resumed[name], saved["rest"]), name
