import json
import sys
from pathlib import Path

import pytest
from hf.job_trainer import main
from support import flat, torchrun
from tiny import bart, bert, causal_model, token_samples
from transformers import Trainer, TrainingArguments

from seqbatch import BinPackSampler, BucketSampler, hf, scan_lengths

pytestmark = pytest.mark.slow

JOB = Path(__file__).with_name("job_trainer.py")


@pytest.mark.parametrize("processes", [1, 2])
def test_each_sample_is_seen_once_an_epoch_and_across_a_resume(tmp_path, processes):
    main(tmp_path) if processes == 1 else torchrun(processes, JOB, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(processes)]
    assert max(json.loads((tmp_path / "steps-0").read_text()).values()) < 1e-4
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


def roberta():
    return bert("RobertaForCausalLM", is_decoder=True)


@pytest.mark.parametrize(
    ("make", "collator"),
    [
        (lambda: causal_model("mpt", "eager"), hf.FlatCollator()),
        (lambda: causal_model("bloom", "eager").bfloat16(), hf.FlatCollator()),
        (lambda: causal_model("bloom", "eager"), lambda samples: hf.FlatCollator()(samples)),
        (roberta, hf.FlatCollator()),
    ],
)
def test_a_model_that_mixes_flat_samples_is_refused(arguments, make, collator):
    model = make().train()
    trainer = Trainer(model, arguments, data_collator=collator, train_dataset=token_samples(2))
    with pytest.raises(ValueError, match="see each other"):
        hf.use_sampler(trainer, BinPackSampler([3, 4], max_tokens=9))
    assert model.training


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_flat_batches_pass_in_half_precision_but_not_on_gpus_of_one_process(
    arguments, family, recwarn
):
    options = {"data_collator": hf.FlatCollator(), "train_dataset": token_samples(2)}
    trainer = Trainer(causal_model(family).bfloat16(), arguments, **options)
    hf.use_sampler(trainer, sampler := BinPackSampler([3, 4], max_tokens=9))
    assert not [warning for warning in recwarn if "verify" in str(warning.message)]
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match="torchrun"):
        hf.use_sampler(trainer, sampler)


@pytest.mark.parametrize(
    ("kind", "order", "copies", "cause"),
    [
        (BucketSampler, -1, 1, "after a shuffle"),
        (BinPackSampler, 1, 1, "this collator pads"),
        (BucketSampler, 1, 2, "several rows"),
    ],
)
def test_batches_over_the_cap_are_refused_with_their_cause(arguments, kind, order, copies, cause):
    samples, collate = token_samples(42), hf.TokenCollator(0)
    options = {"data_collator": lambda some: collate(some * copies), "train_dataset": samples}
    sampler = kind(scan_lengths(samples)[::order], max_tokens=30)
    with pytest.raises(ValueError, match=f"over the sampler's max_tokens=30.*{cause}.*by_length"):
        hf.use_sampler(Trainer(causal_model(), arguments, **options), sampler)


def test_a_dataset_that_is_shuffled_after_the_call_is_refused(arguments):
    samples = token_samples(42)
    trainer = Trainer(causal_model(), arguments, hf.TokenCollator(0), samples)
    hf.use_sampler(trainer, BucketSampler.from_dataset(samples, max_tokens=30))
    trainer.train_dataset = samples[::-1]
    with pytest.raises(ValueError, match="after a shuffle"):
        trainer.train()


def test_label_smoothing_gets_the_decoders_inputs(tmp_path):
    arguments = TrainingArguments(tmp_path, use_cpu=True, label_smoothing_factor=0.1)
    options = {"data_collator": hf.TokenCollator(1), "train_dataset": token_samples(1)}
    trainer = hf.use_sampler(Trainer(bart(), arguments, **options), BucketSampler([3], 1))
    [batch] = trainer.get_train_dataloader()
    assert batch["decoder_input_ids"].tolist() == [[2, 1, 50]]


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
