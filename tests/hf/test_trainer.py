import json
import sys
from pathlib import Path

import finetune
import pytest
from support import flat, python, torchrun
from tiny import causal_model, token_samples
from transformers import Trainer, TrainingArguments

from seqbatch import BinPackSampler, BucketSampler, hf

JOB = Path(__file__).with_name("job_trainer.py")


@pytest.mark.parametrize("processes", [1, 2])
def test_each_sample_is_seen_once_an_epoch_and_across_a_resume(tmp_path, processes):
    python(JOB, tmp_path) if processes == 1 else torchrun(processes, JOB, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(processes)]
    for runs in zip(*ranks, strict=True):
        [steps] = {len(whole) // 3 for whole, _ in runs}
        epochs = [
            flat(flat(whole[e * steps : (e + 1) * steps] for whole, _ in runs)) for e in range(3)
        ]
        assert all(sorted(epoch) == list(range(41)) for epoch in epochs)
        assert len(set(map(tuple, epochs))) == 3
        assert all(rest == whole[steps + 2 :] for whole, rest in runs)


@pytest.fixture
def arguments(tmp_path):
    return TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", learning_rate=0.01)


@pytest.mark.parametrize("batching", ["packed", "bucketed"])
def test_the_fine_tuning_example_learns(arguments, batching):
    model, samples = causal_model(), token_samples(40)
    batch = hf.TokenCollator(0)(samples)
    before = model(**batch).loss
    finetune.make_trainer(model, samples, 0, batching, arguments, max_tokens=30).train()
    assert model(**batch).loss < 0.7 * before


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_model_that_mixes_flat_samples_is_refused(arguments, family):
    model = causal_model(family, "eager").train()
    trainer = Trainer(
        model, arguments, data_collator=hf.FlatCollator(), train_dataset=token_samples(2)
    )
    with pytest.raises(ValueError, match="see each other"):
        hf.use_sampler(trainer, BinPackSampler([3, 4], max_tokens=9))
    assert model.training


def test_misuse_is_explained(arguments, monkeypatch):
    trainer = Trainer(causal_model(), arguments, train_dataset=token_samples(2))
    with pytest.raises(ValueError, match=r"3 lengths, but trainer.train_dataset has 2"):
        hf.use_sampler(trainer, BucketSampler([1, 2, 3], 2))
    with pytest.raises(ValueError, match="without rank and world_size"):
        hf.use_sampler(trainer, BucketSampler([1, 2], 1, rank=0, world_size=2))
    with pytest.raises(TypeError, match="BucketSampler or BinPackSampler"):
        hf.use_sampler(trainer, [[0, 1]])
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        hf.use_sampler(trainer, BucketSampler([1, 2], 2))
