"""One optimizer step through `batch_by_length`, beside that step on one padded batch."""

import copy

import torch
import transformers
from tiny import bart, bert, causal_model, token_samples, tokenizer

from seqbatch import hf

SAMPLES = token_samples(12)
NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)


def relabelled(label):
    return [{**sample, "labels": label(n, sample["input_ids"])} for n, sample in enumerate(SAMPLES)]


def gpt2():
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=64, **NO_DROPOUT)
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(config)


def own_labels(samples):
    batch = hf.TokenCollator(0)(samples)
    return {**batch, "labels": batch["labels"].masked_fill(batch["labels"] < 52, -100)}


TASKS = {  # the model, its samples, and the options of Trainer and of batch_by_length
    "padded": lambda: (gpt2(), SAMPLES, {}, {}),
    "packed": lambda: (causal_model("llama"), SAMPLES, {}, {"packed": True}),
    "own labels": lambda: (gpt2(), SAMPLES, {"data_collator": own_labels}, {"packed": True}),
    "classification": lambda: (
        bert("BertForSequenceClassification"),
        *(relabelled(lambda n, ids: n % 2), {"processing_class": tokenizer()}, {}),
    ),
    "tagging": lambda: (
        bert("BertForTokenClassification"),
        *(relabelled(lambda n, ids: [n % 2 if len(ids) > 4 else -100] * len(ids)), {}, {}),
    ),
    "translation": lambda: (bart(), relabelled(lambda n, ids: [7 + n] * (12 - n)), {}, {}),
}


def arguments(folder, accumulate=20, kind=transformers.TrainingArguments, **options):
    sgd = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "bf16": False}
    return kind(str(folder), gradient_accumulation_steps=accumulate, **sgd | quiet | options)


def error_after(trainer, twin, batch):
    """Relative to the size of the step."""
    twin(**batch).loss.backward()
    trainer.train()
    pairs = zip(trainer.model.parameters(), twin.parameters(), strict=True)
    moves = [(ours - own + own.grad, own.grad) for ours, own in pairs if own.grad is not None]
    errors, steps = (
        max(part.abs().max().item() for part in parts) for parts in zip(*moves, strict=True)
    )
    return errors / steps


def error_of_one_step(folder, task, max_tokens=20, accumulate=20, evaluates_first=False):
    model, samples, given, options = TASKS[task]()
    batch = given.get("data_collator", hf.TokenCollator(0))(samples)
    trainer = transformers.Trainer(
        model, arguments(folder, accumulate), train_dataset=samples, **given
    )
    twin = copy.deepcopy(model)
    hf.batch_by_length(trainer, max_tokens, **options)
    if evaluates_first:
        trainer.evaluate(samples)
    return error_after(trainer, twin, batch)
