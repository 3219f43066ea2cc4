import json
from unittest.mock import Mock

import pytest
from support import FROZEN

from seqbatch import BucketSampler
from seqbatch._loading.samplers.accelerate_state import save_with


def load(sampler, folder):
    accelerator = Mock()
    save_with(accelerator, sampler)
    [hook] = accelerator.register_load_state_pre_hook.call_args.args
    hook([], folder)


def test_a_stored_file_from_epoch_2_leads_to_epoch_3():
    sampler = BucketSampler(range(1, 41), 4)
    load(sampler, FROZEN / "accelerate-1")
    assert list(sampler) == list(sampler.plan(3))


def test_a_folder_without_our_file_or_for_other_data_changes_nothing(tmp_path):
    for folder in (tmp_path, FROZEN / "accelerate-1"):
        sampler = BucketSampler(range(1, 42), 4)
        load(sampler, folder)
        assert list(sampler) == list(sampler.plan(0))


def test_a_file_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / "seqbatch.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="upgrade seqbatch"):
        load(BucketSampler(range(1, 41), 4), tmp_path)
