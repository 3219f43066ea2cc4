import json
import pickle
import re

import numpy as np
import pytest
import release
import torch
from support import FROZEN, flat

LATEST = FROZEN / "release-0.4.0"


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0", "0.4.0"])
def folder(request):
    return FROZEN / f"release-{request.param}"


def frozen(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def takes_the_same_calls(old, new):
    """Old parameters keep their place and their default, and new ones are optional."""
    if old is None or new is None:
        return old == new
    now = {name: (kind, default) for name, kind, default in new}
    for place, (name, kind, default) in enumerate(old):
        kind_now, default_now = now.pop(name, (None, None))
        moved = kind == "POSITIONAL_OR_KEYWORD" and kind_now and new[place][0] != name
        if kind_now != kind or moved or default not in (None, default_now):
            return False
    return all(default is not None or kind.startswith("VAR") for kind, default in now.values())


def test_public_names_take_the_calls_that_they_took():
    old = frozen(LATEST, "signatures")
    new = release.signatures()
    assert [name for name in old if name not in new] == []
    assert [name for name in old if not takes_the_same_calls(old[name], new[name])] == []


def test_the_commands_keep_their_flags():
    new = release.flags()
    for command, flags in frozen(LATEST, "flags").items():
        assert set(flags) <= set(new[command])


def has_vector_sort():
    """Release 0.3.0 planned with NumPy 2's sort for x86. Others put some ties in another order."""
    ties = np.arange(12.0) % 2
    return ties.argsort().tolist() != ties.argsort(kind="stable").tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["sampler", "iterator"])
@pytest.mark.parametrize("version", ["0.3.0", "0.4.0"])
def test_a_state_resumes_with_the_samples_that_it_had_not_seen(version, kind):
    cases = release.sampler_cases()
    is_portable = version != "0.3.0" or has_vector_sort()
    for name, saved in frozen(FROZEN / f"release-{version}", "sampler-states").items():
        if not is_portable and re.search("StepSampler|weights|keep_apart", name):
            continue
        rest = []
        for sampler in cases[name]():
            if kind == "sampler":
                sampler.resume(saved[kind])
            batches = iter(sampler)
            if kind == "iterator":
                batches.load_state_dict(saved[kind])
            rest += flat(batches)
        assert sorted(rest) == saved["rest"], name


@pytest.mark.parametrize(("name", "options"), release.STREAMS)
@pytest.mark.parametrize("version", ["0.2.0", "0.3.0", "0.4.0"])
def test_a_stream_gives_the_same_batches_and_resumes_from_its_states(version, name, options):
    old = frozen(FROZEN / f"release-{version}", "streams")[f"{name}, {options}"]
    stream = release.make_stream(name, options)
    assert [list(stream), list(stream)] == old["batches"]
    third_epoch = list(stream)
    midway, at_the_end = old["states"]
    stream.load_state_dict(midway)
    assert list(stream) == old["batches"][1][midway["batches"] :]
    stream.load_state_dict(at_the_end)
    assert list(stream) == third_epoch


def test_printed_json_only_gains_keys(folder, tmp_path):
    new = release.json_keys(tmp_path)
    for command, keys in frozen(folder, "json-keys").items():
        assert set(keys) <= set(new[command])


def test_pickles_load_and_work(folder):
    old, new = pickle.loads((folder / "objects.pickle").read_bytes()), release.objects()
    assert {name: type(value) for name, value in old.items()} == {n: type(new[n]) for n in new}
    assert repr(old) == repr(new)
    assert old["Padded"].data.tolist() == [[0, 5, 6, 7], [0, 0, 0, 8]]
    assert old["Pad"]([[1, 2, 3], [4]]).data.tolist() == [[1, 2], [4, -100]]
    assert old["Stack"]([sample["image"] for sample in release.SAMPLES]).shape == (2, 3, 5, 5)
    one, other = (found["PadCollator"]([*release.SAMPLES, None]) for found in (old, new))
    assert one.pop("name") == other.pop("name") == ["a", "b"]
    torch.testing.assert_close(one, other)
