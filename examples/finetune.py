"""Fine-tune distilgpt2 on sentences, packed without padding or bucketed.

    python examples/finetune.py FILE [--batching packed|bucketed] [--steps N]

FILE has a word on each line, before any tab, and an empty line after each sentence.
"""

import argparse
import tempfile

from tagger import read_sentences
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from seqbatch import BinPackSampler, BucketSampler, hf, scan_lengths


def tokenize(path, tokenizer):
    texts = [" ".join(row[0] for row in sentence) for sentence in read_sentences(path)]
    encoded = tokenizer([text + tokenizer.eos_token for text in texts])["input_ids"]
    return [{"input_ids": tokens, "labels": tokens} for tokens in encoded]


def make_trainer(model, dataset, pad_token_id, batching, arguments, max_tokens=512):
    lengths = scan_lengths(dataset, key="input_ids")
    if batching == "packed":
        sampler, collator = BinPackSampler(lengths, max_tokens=max_tokens), hf.FlatCollator()
    else:
        sampler = BucketSampler(lengths, max_tokens=max_tokens)
        collator = hf.TokenCollator(pad_token_id)
    trainer = Trainer(model, arguments, data_collator=collator, train_dataset=dataset)
    return hf.use_sampler(trainer, sampler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batching", choices=("packed", "bucketed"), default="packed")
    parser.add_argument("--steps", type=int, default=-1, help="default: one epoch")
    parser.add_argument("--save", help="a folder for the trained model")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch, num_train_epochs=1, max_steps=args.steps, logging_steps=5, save_strategy="no"
        )
        dataset = tokenize(args.file, tokenizer)
        trainer = make_trainer(model, dataset, tokenizer.eos_token_id, args.batching, arguments)
        print(f"mean loss {trainer.train().training_loss:.3f}")
        if args.save:
            trainer.save_model(args.save)
