"""`batch_by_length`: choose the collators, measure the data, run the trial, and then install."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from torch.utils.data import IterableDataset
from typing_extensions import Unpack

from seqbatch._base.arguments import require_bool
from seqbatch._hf.batching import Batching
from seqbatch._hf.evaluation.loop import Evaluation
from seqbatch._hf.flat import FlatCollator
from seqbatch._hf.loader import MeasuredData, reader
from seqbatch._hf.measure import CollatedLength, require_measurable
from seqbatch._hf.stream.data import StreamedData
from seqbatch._hf.trainer import AnyTrainer, begin, install, keep_texts, spread_of
from seqbatch._hf.trial import checks, collating
from seqbatch._hf.trial.collating import Collators, choose_collators, makes_flat_batches
from seqbatch._hf.trial.examples import Examples
from seqbatch._hf.trial.running import undisturbed
from seqbatch._hf.trial.trial import Trial
from seqbatch._loading.samplers.samplers import BatchingKeywords
from seqbatch._plan.planning import MaxTokens, Oversize


class TrainerKeywords(BatchingKeywords, total=False):
    """The types of `**sampler_options`, for editors and type checkers."""

    batch_size: int | None
    oversize: Oversize | Literal["split"]
    buffer_size: int


def batch_by_length(
    trainer: AnyTrainer,
    max_tokens: MaxTokens = None,
    *,
    packed: bool = False,
    exact: bool = True,
    lengths: Any = None,
    **sampler_options: Unpack[TrainerKeywords],
) -> AnyTrainer:
    """Make a trainer use batches of like length, with a cap on their tokens.

    It measures the trainer's own dataset or stream through its own collator. A short trial run then
    repairs what batching would change, or refuses the set-up. Every loss term counts the same,
    whichever batch and step it is in, and a checkpoint keeps the place in the data. `evaluate` and
    `predict` run under the same cap, and give their results in the dataset's order.

    Some options hand evaluation batches to your code, so those batches stay as they were:
    `batch_eval_metrics`, `eval_do_concat_batches=False`, and "loss" in `include_for_metrics`. So
    do those of a trainer with its own evaluation loader, sampler or loop.

    The trainer's `data_collator` gets the repairs too. So one that pads on the left then pads on
    the right, unless a causal model needs it for `predict_with_generate`.

    Args:
        trainer: a `Trainer` of transformers 4.57 or later, or one of its subclasses.
        max_tokens: the cap on a batch, padding included, in place of `per_device_train_batch_size`.
            Without it or a `batch_size`, the cap gives about as many steps as that batch size, and
            the longest sample fits. For an encoder-decoder it holds for the inputs and the labels,
            or is a pair of caps. For audio it counts the inputs' samples or frames.
        packed: join each batch's samples into one row, for a causal language model that keeps
            them apart. By default, samples of like length are padded.
        exact: if padding changes the model's results, run each sample without padding, and pad the
            logits with −100. False keeps the padded batches, and also accepts a model that the
            trial cannot run.
        lengths: each sample's length as the collator makes it, so that the dataset is not read to
            measure it: (N,), or (N, 2) with the lengths of an encoder-decoder's labels.
        sampler_options: for the `BucketSampler`, or if packed the `BinPackSampler`. With a stream,
            they are for the `BucketStream` or `BinPackStream`. With `shapes`, a source and its
            target share one width, and the transcript of audio has that of the longest.
        batch_size: the most samples in a padded batch, as a second cap.
        seed: by default the trainer's `data_seed` or `seed`.
        oversize: what a sample over `max_tokens` gets: an "error", a batch "alone", or a "skip". A
            packed stream can also "split" it. The default is "error", and for a stream "alone".
        buffer_size: the most samples that a stream holds.

    Returns:
        The same trainer.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2))
        >>> samples = [{"input_ids": [7] * n, "labels": [7] * n} for n in (2, 2, 2, 2, 8)]
        >>> trainer = Trainer(model, TrainingArguments("out"), train_dataset=samples)
        >>> len(batch_by_length(trainer, 8, shuffle=False).get_train_dataloader())
        2
    """
    host: Any = trainer
    overrides = begin(host, "batch_by_length", exact)
    packed = require_bool("packed", packed) or isinstance(host.data_collator, FlatCollator)
    data = _open_data(host, Batching(max_tokens, packed, dict(sampler_options)), lengths)
    keep_texts(host, data.samples[0])
    with undisturbed(host):
        checks.check_own_sampler(host, data.samples, "batch_by_length")
        collators, examples = _collate_and_measure(host, data)
        trial = Trial(host, collators, examples, exact)
        if not makes_flat_batches(trial.collators.training, examples.few):
            checks.warn_of_padded_samples(examples.few)
    data.batching.let_trainer_lower(host, overrides)
    install(host, overrides, data, trial)
    Evaluation(host, data.batching, lambda: trial.weights.shape).install(overrides)
    return trainer


def _open_data(trainer: Any, batching: Batching, lengths: Any) -> MeasuredData | StreamedData:
    args = trainer.args
    seed = args.seed if args.data_seed is None else args.data_seed
    if not isinstance(trainer.train_dataset, IterableDataset):
        seeded = replace(batching, options={"seed": seed, **batching.options})
        return MeasuredData(trainer, seeded, lengths)
    if lengths is not None:
        raise TypeError(
            "lengths needs a dataset with an index, but trainer.train_dataset is a stream, whose "
            "samples are measured as they come. Leave it out."
        )
    return StreamedData(trainer, batching, seed)


def _collate_and_measure(
    trainer: Any, data: MeasuredData | StreamedData
) -> tuple[Collators, Examples]:
    packed = data.batching.packed
    first = data.samples[0]
    read = partial(spread_of, trainer, data.samples)
    require_measurable(first, lambda: reader(trainer, data.samples)([0]))
    collators = choose_collators(trainer, first, read(), packed)
    [given] = reader(trainer, data.samples, collators.training_columns)([0])
    require_measurable(first, partial(CollatedLength(collators.training, False), given))
    collators = collating.with_loss_masks(trainer, collators, first, read)
    examples = data.measure(collators.training, collators.training_columns)
    # Choose again, as the first samples may all have had one length after truncation.
    if not packed and collators.training is trainer.data_collator:
        collators = choose_collators(trainer, first, examples.few, packed)
    if any(len(row) > 1 for row in examples.rows):
        collating.require_padding(collators.training, max(examples.rows, key=len))
    return collators, examples
