"""Fine-tune distilgpt2 on sentences, packed without padding or bucketed.

    python examples/finetune.py FILE [--batching packed|bucketed] [--steps N]

FILE has a word on each line, before any tab, and an empty line after each sentence.
"""

import argparse
import tempfile

from tagger import read_sentences
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from seqbatch import hf


def tokenize(path, tokenizer):
    texts = [" ".join(row[0] for row in sentence) for sentence in read_sentences(path)]
    encoded = tokenizer([text + tokenizer.eos_token for text in texts])["input_ids"]
    return [{"input_ids": tokens} for tokens in encoded]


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
        trainer = Trainer(model, arguments, train_dataset=dataset)
        hf.batch_by_length(trainer, packed=args.batching == "packed")
        print(f"mean loss {trainer.train().training_loss:.3f}")
        if args.save:
            trainer.save_model(args.save)
