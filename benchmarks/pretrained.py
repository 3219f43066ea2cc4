"""Pretrained models on real data, under `batch_by_length` and on each sample alone.

python -m benchmarks.pretrained [losses] [wav2vec2]
"""

import sys
import tempfile
import warnings
from functools import partial

import torch
import transformers
from tagger import read_sentences

from benchmarks import corpora
from benchmarks.architectures import without_randomness
from benchmarks.harness import publish, race
from seqbatch import hf
from seqbatch.audio import AudioDataset

SENTENCES = read_sentences(corpora.DATA / "ud" / "dev.tsv")[:160:20]
TEXTS = [" ".join(word for word, _ in sentence) for sentence in SENTENCES]
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
RATE = 16_000
WAV2VEC2 = "facebook/wav2vec2-base-960h"


def spoken_digits(pattern="[0-5]_george_0.wav"):
    paths = sorted((corpora.DATA / "fsdd").glob(pattern))
    return AudioDataset(paths, samplerate=RATE, labels=lambda path: DIGITS[int(path.name[0])])


def causal(words):
    return [dict(words(text), labels=words(text)["input_ids"]) for text in TEXTS]


def tagged(words):
    """A word's first piece says whether it is a proper noun."""
    samples = []
    for sentence in SENTENCES:
        sample = words([word for word, _ in sentence], is_split_into_words=True)
        places = sample.word_ids()
        labels = [
            -100 if place in (None, earlier) else int(sentence[place][1] == "PROPN")
            for earlier, place in zip([None, *places], places, strict=False)
        ]
        samples.append(dict(sample, labels=labels))
    return samples


def translated(words):
    tags = [" ".join(tag for _, tag in sentence) for sentence in SENTENCES]
    return [dict(words(text, text_target=target)) for text, target in zip(TEXTS, tags, strict=True)]


def transcribed(processor):
    """The labels begin with the start token, as the tokenizer gives them."""
    return [
        {
            "input_features": processor(audio, sampling_rate=RATE)["input_features"][0],
            "labels": processor.tokenizer(" ".join([text] * (1 + number % 3)))["input_ids"],
        }
        for number, (audio, text) in enumerate(spoken_digits())
    ]


def spelled(processor, *pattern):
    return [
        {
            "input_values": processor(audio, sampling_rate=RATE)["input_values"][0],
            "labels": processor.tokenizer(text.upper())["input_ids"],
        }
        for audio, text in spoken_digits(*pattern)
    ]


CASES = [  # the model, its class after AutoModelFor, its samples and batch_by_length's options
    ("distilbert/distilgpt2", "CausalLM", causal, {"max_tokens": 96, "packed": True}),
    ("dslim/bert-base-NER", "TokenClassification", tagged, {"max_tokens": 128}),
    ("google-t5/t5-small", "Seq2SeqLM", translated, {"max_tokens": 300}),
    ("openai/whisper-tiny", "SpeechSeq2Seq", transcribed, {"max_tokens": 9000}),
    (WAV2VEC2, "CTC", spelled, {"max_tokens": 32_000}),
]


@torch.no_grad()
def loss_alone(model, head, samples):
    total = 0
    terms = 0
    for sample in samples:
        batch = {name: torch.as_tensor(value)[None] for name, value in sample.items()}
        if head == "SpeechSeq2Seq":
            batch["labels"] = batch["labels"][:, 1:]
        count = (batch["labels"] != -100).sum().item() - (head == "CausalLM")
        if head == "CTC":  # its loss is a sum
            count = 1 / len(samples)
            total += model(**batch).loss.item()
        else:
            total += model(**batch).loss.item() * count
        terms += count
    return total / terms


def load(name, head):
    config = transformers.AutoConfig.from_pretrained(name)
    config.update(without_randomness(config))
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, config=config)
    return model, transformers.AutoProcessor.from_pretrained(name)


def trainer_of(folder, model, processor, samples, **options):
    """Its one optimizer step holds all the samples."""
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=1,
        gradient_accumulation_steps=len(samples),
        optim="sgd",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=samples, processing_class=processor
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def first_loss(folder, name, head, make_samples, options):
    model, processor = load(name, head)
    samples = make_samples(processor)
    expected = loss_alone(model, head, samples)
    trainer = trainer_of(folder, model, processor, samples)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hf.batch_by_length(trainer, **options)
    said = [str(one.message).split(",")[0] for one in caught if one.filename == __file__]
    batches = len(trainer.get_train_dataloader())
    found = trainer.train().training_loss
    size = f"{len(samples)} in {batches}"
    return [
        name.partition("/")[2],
        size,
        f"{expected:.5f}",
        f"{found:.5f}",
        "; ".join(said) or "none",
    ]


def losses(folder):
    header = ["model", "samples in batches", "alone", "`batch_by_length`", "warning"]
    publish("pretrained", header, [first_loss(folder, *case) for case in CASES])


def wav2vec2(folder):
    """What the rows route gives, and what it costs. The weights stay as they are."""
    model, processor = load(WAV2VEC2, "CTC")
    model.freeze_feature_encoder()
    samples = spelled(processor, "[0-7]_[gj]*_0.wav")
    with torch.no_grad():
        clips = (torch.as_tensor(sample["input_values"])[None] for sample in samples)
        alone = [processor.decode(model(clip).logits[0].argmax(-1)) for clip in clips]
    expected = f"{loss_alone(model, 'CTC', samples):.3f}"
    rows = [["each clip alone", expected, expected, f"{len(alone)} of {len(alone)}", "", ""]]
    ways = {"by default": True, "`exact=False`": False}
    trainers = [
        hf.batch_by_length(
            trainer_of(folder, model, processor, samples, learning_rate=0), exact=one
        )
        for one in ways.values()
    ]
    training = race(*(trainer.train for trainer in trainers), rounds=1)
    predicting = race(*(partial(trainer.predict, samples) for trainer in trainers), rounds=1)
    for way, trainer, *seconds in zip(ways, trainers, training, predicting, strict=True):
        found = trainer.predict(samples)
        texts = processor.batch_decode(found.predictions.argmax(-1))
        same = sum(text == own for text, own in zip(texts, alone, strict=True))
        summed = trainer.state.log_history[-1]["train_loss"]
        both = [f"{loss:.3f}" for loss in (summed, found.metrics["test_loss"] * len(samples))]
        rows.append([way, *both, f"{same} of {len(alone)}", *(f"{s:.2f} s" for s in seconds)])
    header = ["", "loss in training", "loss in `predict`", "transcripts as alone"]
    publish("wav2vec2", [*header, "`train`", "`predict`"], rows)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        for part in (losses, wav2vec2):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(scratch)
