"""Evaluate on any number of ranks, and compare with each sample alone."""

import sys

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from hf.one_step import TASKS, arguments, gpt2
from tiny import bart, causal_model, token_samples, tokenizer

from seqbatch import hf

CAP = 24
SAMPLES = token_samples(23)


def as_stream(samples):
    return datasets.Dataset.from_list(samples).to_iterable_dataset()


def trainer_for(folder, model, samples, given=None, cap=CAP, packed=False, **options):
    """`trainer.shapes` are those of the inputs that reach the model from now on."""
    trainer = transformers.Trainer(
        model, arguments(folder, 1, **options), train_dataset=samples, **given or {}
    )
    return watched(hf.batch_by_length(trainer, cap, packed=packed))


def watched(trainer):
    def see(_, __, inputs):
        if "input_ids" in inputs:
            trainer.shapes.append(tuple(inputs["input_ids"].shape))

    trainer.shapes = []
    trainer.model.register_forward_pre_hook(see, with_kwargs=True)
    return trainer


@torch.no_grad()
def each_alone(model, samples):
    """Each sample's logits, and the mean of all the loss's terms."""
    batches = [hf.TokenCollator(0)([sample]) for sample in samples]
    outputs = [model.eval()(**batch) for batch in batches]
    skipped = int(model.can_generate() and not model.config.is_encoder_decoder)
    terms = np.array([(batch["labels"][..., skipped:] != -100).sum() for batch in batches])
    losses = np.nan_to_num([output.loss for output in outputs])
    return [output.logits[0].numpy() for output in outputs], losses @ terms / terms.sum()


def assert_rows(found, wanted):
    """Each row of `found` begins with the wanted one."""
    assert len(found) == len(wanted)
    for row, own in zip(found, wanted, strict=True):
        np.testing.assert_allclose(row[: len(own)] if np.ndim(own) else row, own, atol=1e-5)


def check_task(folder, task, form=list, count=11):
    model, samples, given, options = TASKS[task]()
    given = {**given, "data_collator": hf.TokenCollator(0)}
    logits, loss = each_alone(model, samples[:count])
    trainer = trainer_for(folder, model, samples, given, **options)
    output = trainer.predict(form(samples[:count]))
    is_tuple = isinstance(output.predictions, tuple)
    assert_rows(output.predictions[0] if is_tuple else output.predictions, logits)
    assert_rows(output.label_ids, [sample["labels"] for sample in samples[:count]])
    assert output.metrics["test_loss"] == pytest.approx(loss, rel=1e-5)
    assert trainer.evaluate(form(samples[:count]))["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert max(map(np.prod, trainer.shapes)) <= CAP


def check_metrics_by_batch(folder, form=list):
    seen = []

    def measure(given, compute_result):
        assert isinstance(given.predictions, torch.Tensor)
        assert "attention_mask" in given.inputs
        seen.append((given.label_ids[:, 0].tolist(), compute_result))
        return {"steps": len(seen)}

    options = {"batch_eval_metrics": True, "include_for_metrics": ["inputs"]}
    trainer = trainer_for(folder, gpt2(), SAMPLES, {"compute_metrics": measure}, **options)
    metrics = trainer.evaluate(form(SAMPLES))
    firsts, ends = zip(*seen, strict=True)
    assert [first - 1 for step in firsts for first in step] == list(range(23))
    assert (ends.index(True) + 1, metrics["eval_steps"]) == (len(seen), len(seen))
    assert metrics["eval_loss"] == pytest.approx(each_alone(gpt2(), SAMPLES)[1], rel=1e-5)


def check_generation(folder):
    model = bart()
    for parameter in model.parameters():  # so that the output depends on the input
        torch.nn.init.normal_(parameter)
    options = {"predict_with_generate": True, "per_device_eval_batch_size": 3}
    given = arguments(folder, 1, transformers.Seq2SeqTrainingArguments, **options)
    trainer = transformers.Seq2SeqTrainer(model, given, hf.TokenCollator(1), SAMPLES)
    output = watched(hf.batch_by_length(trainer, 1000)).predict(SAMPLES, max_length=5)
    assert max(rows for rows, _ in trainer.shapes) == 3
    prompts = [torch.tensor([sample["input_ids"]]) for sample in SAMPLES]
    alone = [model.generate(prompt, max_length=5)[0].tolist() for prompt in prompts]
    assert len({*map(tuple, alone)}) > 1
    assert_rows(output.predictions, alone)
    assert output.metrics["test_loss"] == pytest.approx(each_alone(model, SAMPLES)[1], rel=1e-4)


def trl_trainer(folder, kind, count=9, **options):
    texts = [(f"{n} ", "4 " * (1 + 5 * n % 7), "3 " * (1 + n % 3)) for n in range(1, 1 + count)]
    names = ["prompt", "chosen", "rejected"] if kind == "DPO" else ["prompt", "completion"]
    data = datasets.Dataset.from_list([dict(zip(names, one, strict=False)) for one in texts])
    models = [causal_model("llama", initializer_range=spread) for spread in (0.5, 0.2)]
    return getattr(trl, f"{kind}Trainer")(
        *models[: len(names) - 1],
        args=arguments(folder, 1, getattr(trl, f"{kind}Config"), **options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
    )


@torch.no_grad()
def in_one_batch(trainer):
    """The trainer's own loss and metrics, with every sample in one batch on every rank."""
    batch = trainer.data_collator(list(trainer.eval_dataset))
    loss = trainer.compute_loss(trainer.model.eval(), batch)
    metrics = {f"eval_{name}": last for name, [last] in trainer._metrics["eval"].items()}
    return {**metrics, "eval_loss": loss.item()}


def check_trl(folder, kind, **options):
    wanted = in_one_batch(trl_trainer(folder, kind, **options))
    trainer = hf.batch_by_length(trl_trainer(folder, kind, **options), 30)
    found = watched(trainer).evaluate()
    assert max(map(np.prod, trainer.shapes)) <= 30
    names = ["eval_rewards/margins", "eval_logps/chosen"] if kind == "DPO" else ["eval_entropy"]
    for name in ["eval_loss", *names]:
        assert found[name] == pytest.approx(wanted[name], rel=1e-4)


def main(folder):
    for task in ("padded", "classification", "translation"):
        check_task(folder, task)
    check_task(folder, "tagging", as_stream)
    check_task(folder, "padded", count=1)
    check_metrics_by_batch(folder)
    check_generation(folder)
    check_trl(folder, "SFT")
    check_trl(folder, "DPO")


if __name__ == "__main__":
    main(sys.argv[1])
