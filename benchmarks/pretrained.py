"""Pretrained models on real data: `batch_by_length`'s first loss, and the samples' alone."""

import tempfile
import warnings

import torch
import transformers
from tagger import read_sentences

from benchmarks import corpora
from benchmarks.architectures import without_randomness
from benchmarks.harness import publish
from seqbatch import hf
from seqbatch.audio import AudioDataset

SENTENCES = read_sentences(corpora.DATA / "ud" / "dev.tsv")[:160:20]
TEXTS = [" ".join(word for word, _ in sentence) for sentence in SENTENCES]
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
RATE = 16_000


def spoken_digits():
    paths = sorted((corpora.DATA / "fsdd").glob("*_george_0.wav"))[:6]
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


def spelled(processor):
    return [
        {
            "input_values": processor(audio, sampling_rate=RATE)["input_values"][0],
            "labels": processor.tokenizer(text.upper())["input_ids"],
        }
        for audio, text in spoken_digits()
    ]


CASES = [  # the model, its class after AutoModelFor, its samples and batch_by_length's options
    ("distilbert/distilgpt2", "CausalLM", causal, {"max_tokens": 96, "packed": True}),
    ("dslim/bert-base-NER", "TokenClassification", tagged, {"max_tokens": 128}),
    ("google-t5/t5-small", "Seq2SeqLM", translated, {"max_tokens": 300}),
    ("openai/whisper-tiny", "SpeechSeq2Seq", transcribed, {"max_tokens": 20}),
    ("facebook/wav2vec2-base-960h", "CTC", spelled, {"max_tokens": 32_000}),
    ("facebook/wav2vec2-base-960h", "CTC", spelled, {"max_tokens": 32_000, "batch_size": 1}),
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


def first_loss(folder, name, head, make_samples, options):
    config = transformers.AutoConfig.from_pretrained(name)
    config.update(without_randomness(config))
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, config=config)
    processor = transformers.AutoProcessor.from_pretrained(name)
    samples = make_samples(processor)
    expected = loss_alone(model, head, samples)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=1,
        gradient_accumulation_steps=len(samples),
        optim="sgd",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=samples, processing_class=processor
    )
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


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [first_loss(scratch, *case) for case in CASES]
    header = ["model", "samples in batches", "alone", "`batch_by_length`", "warning"]
    publish("pretrained", header, rows)
