import json
import random
from pathlib import Path

import pytest
from hf.job_stream import ROWS, SOURCES, Plain, run_case, train
from hf.one_step import SAMPLES, arguments, error_after, gpt2
from support import FROZEN, torchrun
from tiny import HAS_OLD_TRANSFORMERS
from transformers import Trainer, TrainingArguments

from seqbatch import BinPackStream, hf
from seqbatch._hf.counts import Repeat

pytestmark = pytest.mark.slow

EACH_ONCE = list(range(len(ROWS)))


@pytest.mark.parametrize(
    ("source", "packed", "workers", "stops"),
    [
        ("even shards", False, 0, range(1, 9)),
        ("uneven shards", True, 2, [1, 3, 4, 5]),
        ("with a state", False, 2, [1, 2, 8]),
        ("our stream", True, 0, [3]),
    ],
)
def test_a_pass_has_each_sample_once_and_a_resume_ends_with_the_same_weights(
    tmp_path, source, packed, workers, stops
):
    found = run_case(tmp_path, source, packed, workers, stops)
    assert sorted(found["first pass"]) == sorted(found["second pass"]) == EACH_ONCE
    assert found["first pass"] != found["second pass"]
    assert not any(found["gaps"])
    assert not found["said"]


def test_the_same_holds_on_two_ranks_and_a_repeat_has_no_weight(tmp_path):
    torchrun(2, Path(__file__).with_name("job_stream.py"), tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for source in SOURCES:
        one, other = (rank["cases"][source] for rank in ranks)
        for name in ("first pass", "second pass"):
            assert sorted(one[name] + other[name]) == EACH_ONCE, source
        assert not any(one["gaps"] + other["gaps"]), source
        assert not one["said"], source
    assert max(ranks[0]["errors"]) < 1e-4


@pytest.mark.parametrize("packed", [False, True])
def test_one_step_on_a_stream_equals_that_on_one_padded_batch(tmp_path, packed):
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=Plain(SAMPLES))
    hf.batch_by_length(trainer, 20, packed=packed)
    assert error_after(trainer, gpt2(), hf.TokenCollator(0)(SAMPLES)) < 1e-4


def test_a_stream_of_ours_keeps_its_options(tmp_path):
    rows = [{"input_ids": list(range(1, 26))}]
    stream = BinPackStream(rows, max_tokens=99, oversize="split")
    options = arguments(tmp_path, accumulate=1)
    trainer = hf.batch_by_length(Trainer(gpt2(), options, train_dataset=stream), 10)
    pieces = [batch["input_ids"][0].tolist() for batch in trainer.get_train_dataloader()]
    assert sorted(pieces) == [list(range(1, 11)), list(range(11, 21)), list(range(21, 26))]


def test_a_source_that_begins_anew_each_time_gets_a_warning(tmp_path):
    class Unseeded(Plain):
        def __iter__(self):
            return iter(random.sample(self.rows, len(self.rows)))

    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=Unseeded())
    with pytest.warns(UserWarning, match="begins with other samples each time"):
        hf.batch_by_length(trainer, 20)


@pytest.mark.parametrize(
    "option", [{"lengths": [2]}, {"shapes": 3}, {"heaviest_first": True}, {"weights": [1, 2]}]
)
def test_options_that_need_an_index_are_refused_by_name(tmp_path, option):
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=Plain())
    with pytest.raises(TypeError, match=f"{next(iter(option))} needs a dataset with an index"):
        hf.batch_by_length(trainer, 20, **option)


def test_a_stream_needs_max_steps_even_if_it_has_a_length(tmp_path):
    source = type("Sized", (Plain,), {"__len__": lambda _: len(ROWS)})()
    trainer = Trainer(gpt2(), TrainingArguments(tmp_path, use_cpu=True), train_dataset=source)
    with pytest.raises(ValueError, match="Set max_steps"):
        hf.batch_by_length(trainer, 20)


def test_a_checkpoint_that_cannot_be_continued_names_the_way_on(tmp_path):
    train(tmp_path, "plain", False, 0)
    checkpoint = tmp_path / "checkpoint-2"
    with pytest.raises(ValueError, match=r"dataloader_num_workers=1.*ignore_data_skip"):
        train(tmp_path, "plain", False, 2, str(checkpoint))
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["seqbatch"]
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(ValueError, match=r"no place in the stream.*ignore_data_skip"):
        train(tmp_path, "plain", False, 0, str(checkpoint))
    rest = train(tmp_path, "plain", False, 0, str(checkpoint), ignore_data_skip=True)
    assert sorted(rest.passes[0]) == EACH_ONCE


def test_the_first_format_of_a_checkpoints_place_resumes(tmp_path):
    frozen = json.loads((FROZEN / "trainer-stream-state-1.json").read_text())
    train(tmp_path, "with a state", False, 2)
    path = tmp_path / "checkpoint-2" / "trainer_state.json"
    state = json.loads(path.read_text())
    state["stateful_callbacks"]["seqbatch"] = frozen["state"]
    path.write_text(json.dumps(state))
    assert train(tmp_path, "with a state", False, 2, str(path.parent)).passes[0] == frozen["rest"]


@pytest.mark.parametrize("cap", [None, 20])
def test_a_long_sample_gets_a_batch_of_its_own_unless_the_user_chose_otherwise(tmp_path, cap):
    def batches(**options):
        source = Plain([*SAMPLES * 7, {"input_ids": [5] * 500, "labels": [5] * 500}])
        trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=source)
        return list(hf.batch_by_length(trainer, cap, **options).get_train_dataloader())

    given = batches()
    if HAS_OLD_TRANSFORMERS:  # where repeats fill up the last step
        given = [batch for batch in given if not isinstance(batch, Repeat)]
    shapes = [tuple(batch["input_ids"].shape) for batch in given]
    assert (1, 500) in shapes
    assert sum(rows for rows, _ in shapes) == 85
    with pytest.raises(ValueError, match="sample 84 of the stream"):
        batches(oversize="error")


def test_a_source_that_can_be_read_only_once_is_refused(tmp_path):
    samples = iter(SAMPLES)
    source = type("Once", (Plain,), {"__iter__": lambda _: samples})()
    with pytest.raises(TypeError, match="can be read only once"):
        hf.batch_by_length(Trainer(gpt2(), arguments(tmp_path), train_dataset=source))


def test_a_resume_under_another_cap_is_refused_with_the_way_on(tmp_path):
    trainer = train(tmp_path, "plain", False, 0)
    with pytest.raises(ValueError, match=r"same cap and options.*ignore_data_skip"):
        hf.batch_by_length(trainer, 20, buffer_size=12).train(str(tmp_path / "checkpoint-2"))
