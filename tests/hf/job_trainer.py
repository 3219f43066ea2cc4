"""Train three epochs under Trainer, then again from a checkpoint inside the second."""

import json
import sys
from pathlib import Path

import datasets
from hf.one_step import error_of_one_step
from tiny import causal_model, token_samples
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from seqbatch import hf


class Recording(Seq2SeqTrainer):
    def training_step(self, model, inputs, *others):
        starts = inputs["position_ids"] == 0 if "position_ids" in inputs else (slice(None), 0)
        self.seen.append((inputs["input_ids"][starts] - 1).tolist())
        return super().training_step(model, inputs, *others)


def train(folder, packed, resume=None):
    samples = [{**sample, "text": "unused"} for sample in token_samples(41)]
    arguments = Seq2SeqTrainingArguments(
        folder,
        num_train_epochs=3,
        gradient_accumulation_steps=2,
        save_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Recording(
        causal_model(),
        arguments,
        data_collator=hf.FlatCollator() if packed else hf.TokenCollator(0),
        train_dataset=datasets.Dataset.from_list(samples) if packed else samples,
    )
    trainer.seen = []
    hf.batch_by_length(trainer, 30).train(resume)
    return trainer


def main(folder):
    results = []
    for packed in (False, True):
        whole = train(folder / str(packed), packed)
        stop = whole.state.global_step // 3 + 1
        rest = train(folder / "again", packed, str(folder / str(packed) / f"checkpoint-{stop}"))
        results.append([whole.seen, rest.seen])
    steps = {name: error_of_one_step(folder, name) for name in ("classification", "packed")}
    steps["after evaluating"] = error_of_one_step(folder, "classification", evaluates_first=True)
    (folder / f"steps-{whole.args.process_index}").write_text(json.dumps(steps))
    (folder / f"{whole.args.process_index}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
