import copy
import io
import json
import pickle
import warnings

import pickled
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from set_ups import on_ranks, set_ups
from support import FROZEN, NEEDS_NUMPY_2, python

import seqbatch
from seqbatch import BucketSampler, Pad, PadCollator, Padded, hf
from seqbatch._base import pickling

FOLDERS = [
    "release-0.1.0",
    "release-0.2.0",
    "pickles-1",
    "release-0.3.0",
    "release-0.3.0-more",
    "pickles-1-loss",
    "pickles-1-windows",
    "release-0.4.0",
]
OF_THE_FORMAT = ("format_version", "checksum")  # a state is written in the newest


def frozen_pickles(folder):
    return pickle.loads((FROZEN / folder / "pickles.pickle").read_bytes())


@pytest.fixture(autouse=True)
def beside_the_audio(tmp_path, monkeypatch):
    pickled.write_audio(tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_alike(found, expected):
    if isinstance(expected, dict):
        keys = [key for key in expected if key not in OF_THE_FORMAT]
        assert_alike([found[key] for key in keys], [expected[key] for key in keys])
    elif isinstance(expected, list):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    else:
        assert found == (pytest.approx(expected, abs=1e-3) if type(expected) is float else expected)


@NEEDS_NUMPY_2
@pytest.mark.parametrize(
    ("folder", "name"), [(folder, name) for folder in FOLDERS for name in frozen_pickles(folder)]
)
def test_a_frozen_pickle_goes_on_as_it_would_have(folder, name):
    expected = json.loads((FROZEN / folder / "behaviour.json").read_text())[name]
    loaded = pickle.loads(frozen_pickles(folder)[name])
    again = pickle.loads(pickle.dumps(loaded))
    assert_alike(pickled.behaviour(loaded), expected)
    assert_alike(pickled.behaviour(again), expected)


def test_every_public_class_is_among_the_frozen_pickles():
    assert set(pickled.public_classes()) <= {type(value) for value in pickled.objects().values()}
    assert {
        name for folder in FOLDERS for name in frozen_pickles(folder)
    } == pickled.objects().keys()


@pytest.mark.slow
@NEEDS_NUMPY_2
def test_an_old_pickle_loads_where_nothing_has_been_imported():
    code = "import pickle, sys; [*map(pickle.loads, pickle.load(open(sys.argv[1], 'rb')).values())]"
    python("-c", code, FROZEN / "release-0.1.0" / "pickles.pickle")


@NEEDS_NUMPY_2
def test_an_old_dataset_gains_the_attributes_of_later_releases():
    dataset = pickle.loads(frozen_pickles("release-0.1.0")["MFCCs"])
    assert dataset.labels == [7, 8, 9]
    assert dataset.durations.tolist() == [500 / 16000, 660 / 16000, 820 / 16000]


@NEEDS_NUMPY_2
def test_even_steps_that_release_0_3_0_pickled_inside_a_loop_starts_a_new_pass():
    loaded = pickle.loads((FROZEN / "even-steps-in-a-pass.pickle").read_bytes())
    assert list(loaded) == [[1, 2], [3], [4]]


def test_a_function_that_release_0_1_0_pickled_is_found():
    assert pickle.loads(b"cseqbatch._nn.packing\npack\n.") is seqbatch.pack
    assert pickle.loads(b"cseqbatch._nn.rnn\nrun_rnn\n.") is seqbatch.run_rnn
    with pytest.raises(AttributeError, match="misspelt"):
        pickle.loads(b"cseqbatch._nn.rnn\nmisspelt\n.")


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value, protocol=0))],
)
def test_a_copy_goes_on_like_its_original_and_repeats_no_warning(duplicate):
    for original, twin in zip(pickled.objects().values(), pickled.objects().values(), strict=True):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            copied = duplicate(original)
        assert_alike(pickled.behaviour(copied), pickled.behaviour(twin))


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=settings().max_examples // 2)
@given(set_ups(), st.integers(1, 3), st.integers(0, 3))
def test_any_sampler_pickles_at_any_step(set_up, world, steps):
    sampler = on_ranks(*set_up, world)[-1]
    steps = len(list(zip(range(steps), sampler, strict=False)))
    loaded = pickle.loads(pickle.dumps(sampler))
    assert loaded.state_after(steps) == sampler.state_after(steps)
    assert [list(loaded), list(loaded)] == [list(sampler), list(sampler)]


class InCharge(BucketSampler):
    def __setstate__(self, state):
        vars(self).update(state, note="loaded")


class WithSlots(PadCollator):
    __slots__ = ("note",)


class WithOwnRule(PadCollator):
    def __init__(self):
        super().__init__({"labels": self.count})

    def count(self, values):
        return len(values)


class WithoutSuper(hf.FlatCollator):
    def __init__(self):
        self.note = "mine"


def test_a_subclass_may_set_its_own_state():
    loaded = pickle.loads(pickle.dumps(InCharge([1, 2, 3], 2, shuffle=False)))
    assert (loaded.note, list(loaded)) == ("loaded", [[2, 1], [0]])


def test_a_subclass_may_have_slots():
    collator = WithSlots(pad_value=7)
    collator.note = "mine"
    loaded = pickle.loads(pickle.dumps(collator))
    assert (loaded.note, loaded([[1], []]).data.tolist()) == ("mine", [[1], [7]])


def test_a_subclass_may_refer_to_itself():
    assert pickle.loads(pickle.dumps(WithOwnRule()))(pickled.TOKENS)["labels"] == 2


def test_a_subclass_need_not_call_an_init_that_release_0_1_0_lacked():
    loaded = pickle.loads(pickle.dumps(WithoutSuper()))
    assert loaded(pickled.TOKENS)["input_ids"].tolist() == [[5, 6, 7, 8]]


def test_a_pickle_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickling, "FORMAT_VERSION", 2)
        data = pickle.dumps(Pad())
    with pytest.raises(ValueError, match=r"Pad was pickled in format 2.*Upgrade seqbatch"):
        pickle.loads(data)


@pytest.mark.parametrize("module", ["seqbatch", "seqbatch._collate.padded"])
def test_torch_loads_a_saved_batch_once_padded_is_allowed(module, monkeypatch):
    file = io.BytesIO()
    with monkeypatch.context() as release:
        release.setattr(Padded, "__module__", module)
        torch.save(Pad()([[1, 2], [3]]), file)
    file.seek(0)
    with torch.serialization.safe_globals([Padded]):
        assert torch.load(file, weights_only=True).lengths.tolist() == [2, 1]
