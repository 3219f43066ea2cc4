"""The names and rules of transformers that we rely on."""

import sys
from types import SimpleNamespace

import pytest
import transformers
from hf.one_step import SAMPLES, arguments, gpt2
from hf.test_trial import preference_trainer
from transformers import Trainer

from seqbatch import BucketSampler, hf
from seqbatch._frameworks import transformers as internals

pytestmark = pytest.mark.slow

CALLS = [
    lambda trainer: hf.batch_by_length(trainer, 20),
    lambda trainer: hf.use_sampler(trainer, BucketSampler.from_dataset(SAMPLES, 2)),
]


@pytest.fixture
def trainer(tmp_path):
    return Trainer(gpt2(), arguments(tmp_path), hf.TokenCollator(0), SAMPLES)


@pytest.mark.parametrize("call", CALLS)
def test_an_old_release_is_refused_at_the_call(trainer, monkeypatch, call):
    monkeypatch.setattr("transformers.__version__", "4.51.3")
    with pytest.raises(ImportError, match=r"transformers 4\.57 or later, but 4\.51\.3"):
        call(trainer)
    monkeypatch.setattr("transformers.__version__", "4.57.0.dev0")
    assert call(trainer) is trainer


def test_the_installed_release_has_every_name(trainer):
    for name in internals.needed_names():
        internals.require(trainer, name)
    assert "sdpa" in transformers.AttentionInterface()
    assert "sdpa" in transformers.AttentionMaskInterface()
    assert hasattr(transformers.trainer, "skip_first_batches")
    trainer.train()
    assert trainer.current_gradient_accumulation_steps == 2


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "name", ["Trainer._get_train_sampler", "Trainer.get_batch_samples", "Accelerator.backward"]
)
def test_a_missing_name_is_refused_at_the_call(trainer, monkeypatch, call, name):
    owner, _, attribute = name.partition(".")
    monkeypatch.delattr(Trainer if owner == "Trainer" else type(trainer.accelerator), attribute)
    with pytest.raises(RuntimeError, match=f"{attribute}, which transformers .* lacks"):
        call(trainer)


def test_a_loop_that_does_not_count_a_steps_batches_is_refused_before_its_first_step(tmp_path):
    class Renamed(Trainer):
        def __setattr__(self, name, value):
            super().__setattr__(name.replace("current_gradient", "present_gradient"), value)

    trainer = hf.batch_by_length(Renamed(gpt2(), arguments(tmp_path), train_dataset=SAMPLES), 20)
    with pytest.raises(RuntimeError, match="current_gradient_accumulation_steps, which"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_wav2vec2_masks_its_steps_in_a_method_that_we_can_wrap():
    assert callable(transformers.Wav2Vec2Model._mask_hidden_states)
    assert transformers.Wav2Vec2Config().mask_time_length


def test_trl_keeps_its_metrics_in_lists(tmp_path):
    trainer = preference_trainer(tmp_path)
    trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    assert [0.0] in internals.trl_metrics(trainer)


def test_a_trainer_without_a_name_is_refused_with_its_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="99.0"))
    with pytest.raises(RuntimeError, match=r"_set_signature_columns_if_needed.*transformers 99\.0"):
        internals.keep_columns(SimpleNamespace(), ["labels"])
