"""Train on streams under Trainer, then again from checkpoints, and write what each rank saw."""

import json
import sys
import warnings
from pathlib import Path

import datasets
import torch
from hf.one_step import SAMPLES, arguments, error_after, gpt2
from hf.test_trial import Dividing
from tiny import causal_model, token_samples
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments

from seqbatch import BucketStream, hf
from seqbatch._hf.counts import Repeat

ROWS = token_samples(41)
STEPS = 14


class Plain(IterableDataset):
    """It gives every rank and worker the same."""

    def __init__(self, rows=ROWS):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class WithState(Plain):
    place = 0
    start = 0

    def __iter__(self):
        self.place = self.start
        self.start = 0
        while self.place < len(self.rows):
            self.place += 1
            yield self.rows[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = self.start = state["place"]


def of_datasets(shards):
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset(shards)


def own_rows(args):
    """Unevenly, so that one rank runs out first."""
    return [ROWS] if args.world_size == 1 else [ROWS[:12], ROWS[12:]]


SOURCES = {
    "even shards": lambda args: of_datasets(4),
    "uneven shards": lambda args: of_datasets(3).shuffle(seed=1, buffer_size=5),
    "split already": lambda args: datasets.distributed.split_dataset_by_node(
        of_datasets(2), args.process_index, args.world_size
    ),
    "plain": lambda args: Plain(),
    "with a state": lambda args: WithState(),
    "our stream": lambda args: BucketStream(ROWS, 3),
    "shards itself": lambda args: Plain(own_rows(args)[args.process_index]),
}


def with_random_labels(samples):
    batch = hf.TokenCollator(0)(samples)
    batch["labels"][:, 1] = torch.randint(64, (len(samples),))
    return batch


class Recording(Trainer):
    def training_step(self, model, inputs, *others):
        starts = inputs["position_ids"] == 0 if "position_ids" in inputs else (slice(None), 0)
        if not isinstance(inputs, Repeat):
            samples = (inputs["input_ids"][starts] - 1).tolist()
            self.passes.setdefault(self.epoch_begun, []).extend(samples)
        return super().training_step(model, inputs, *others)

    def _run_epoch(self, **options):
        self.epoch_begun = options["epoch"]
        super()._run_epoch(**options)


def train(folder, source, packed, workers, resume=None, **options):
    args = TrainingArguments(
        folder,
        max_steps=STEPS,
        gradient_accumulation_steps=2,
        dataloader_num_workers=workers,
        save_steps=1,
        save_strategy="no" if resume else "steps",
        learning_rate=0.01,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    collator = None if packed else with_random_labels
    trainer = Recording(
        causal_model(), args, train_dataset=SOURCES[source](args), data_collator=collator
    )
    trainer.passes = {}
    hf.batch_by_length(trainer, 30, packed=packed, buffer_size=12).train(resume)
    return trainer


def run_case(folder, source, packed, workers, stops):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        whole = train(folder, source, packed, workers)
    whole.accelerator.wait_for_everyone()
    gaps = []
    for stop in stops:
        rest = train(folder, source, packed, workers, str(folder / f"checkpoint-{stop}"))
        pairs = zip(whole.model.parameters(), rest.model.parameters(), strict=True)
        gaps.append(max((one - other).abs().max().item() for one, other in pairs))
    said = [str(one.message) for one in caught if one.filename == __file__]
    return {
        "first pass": whole.passes[0],
        "second pass": whole.passes[1],
        "gaps": gaps,
        "said": said,
    }


def error_with_repeats(folder, kind):
    args = arguments(folder)
    own = SAMPLES[:2] if args.process_index else SAMPLES[2:]
    trainer = hf.batch_by_length(kind(gpt2(), args, train_dataset=Plain(own)), 20)
    return error_after(trainer, gpt2(), hf.TokenCollator(0)(SAMPLES))


def main(folder):
    results = {}
    for number, source in enumerate(SOURCES):
        workers = 2 * (source in ("even shards", "plain"))
        stops = range(2, 6) if source == "shards itself" else [9 if workers else 2]
        results[source] = run_case(folder / str(number), source, number % 2 == 1, workers, stops)
    errors = [error_with_repeats(folder, kind) for kind in (Trainer, Dividing)]
    rank = torch.distributed.get_rank()
    (folder / f"{rank}.json").write_text(json.dumps({"cases": results, "errors": errors}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
