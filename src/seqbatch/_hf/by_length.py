"""`batch_by_length`: choose the collator, measure what it makes, and build the sampler."""

from typing import Any

import numpy as np

from seqbatch._arguments import require_bool
from seqbatch._arrays import Array
from seqbatch._collate.collator import Collate
from seqbatch._hf import probe
from seqbatch._hf.fields import is_causal, is_encoder_decoder, is_image_field
from seqbatch._hf.flat import FLAT_COLUMNS, FlatAfter, FlatCollator, PaddedLikeFlat
from seqbatch._hf.padded import TokenCollator
from seqbatch._hf.trainer import AnyTrainer, check_trainer, train_on
from seqbatch._hf.weights import LossWeights
from seqbatch._internals.trainer import keep_columns
from seqbatch._leaks import modes
from seqbatch._messages import first_few
from seqbatch._plan.planning import MaxTokens
from seqbatch._samples.reading import count_samples
from seqbatch._samples.values import has_parts, shape_of
from seqbatch._sampling.samplers import BinPackSampler, BucketSampler
from seqbatch._scan.scan import scan_lengths

_PROBES = 16
_ONLY_PAD = ("default_data_collator", "DefaultDataCollator", "DataCollatorWithPadding")


def batch_by_length(
    trainer: AnyTrainer, max_tokens: MaxTokens, *, packed: bool = False, **sampler_options: Any
) -> AnyTrainer:
    """Train on batches of at most `max_tokens` tokens, padding included. Returns `trainer`.

    It measures the trainer's own dataset through its own collator, and takes its seed. Samples of
    like length share a batch; `packed` joins them into one row instead, for a causal language
    model that keeps them apart. Every loss term of an optimizer step counts the same. `evaluate`
    and `predict` keep their own, padded batches. `sampler_options` go to `BucketSampler`, or if
    packed to `BinPackSampler`.
    """
    host: Any = trainer
    check_trainer(host, "batch_by_length")
    try:
        count_samples(host.train_dataset)
    except TypeError:
        raise TypeError(
            "batch_by_length needs every length up front, but trainer.train_dataset is a "
            f"{type(host.train_dataset).__name__}, without an index. Load it without streaming, or "
            "batch it with seqbatch.BucketStream in a loop of your own."
        ) from None
    if sampler_options.get("shapes") is not None:
        raise TypeError(
            "batch_by_length does not take shapes, as the trainer's collator would ignore them. "
            "Leave it out, or use BucketSampler and TokenCollator in a loop of your own."
        )
    packed = require_bool("packed", packed) or isinstance(host.data_collator, FlatCollator)
    training, evaluation = _collators(host, packed)
    seed = host.args.seed if host.args.data_seed is None else host.args.data_seed
    kind: Any = BinPackSampler if packed else BucketSampler
    options = {"max_tokens": max_tokens, "seed": seed, **sampler_options}
    sampler = kind(_measure(host, training), **options)
    train_on(host, sampler, training)
    if evaluation is not None:
        host.data_collator = evaluation
        keep_columns(host, FLAT_COLUMNS if isinstance(evaluation, PaddedLikeFlat) else ())
    LossWeights(host).install()
    return trainer


def _collators(trainer: Any, packed: bool) -> tuple[Collate, Collate | None]:
    """For training, and for evaluation if the trainer's own does not pad."""
    own, model = trainer.data_collator, trainer.accelerator.unwrap_model(trainer.model)
    name = getattr(own, "__name__", type(own).__name__)
    sources = (trainer.processing_class, getattr(model, "config", None))
    ids = (getattr(source, "pad_token_id", None) for source in sources)
    pad_token_id = next((number for number in ids if isinstance(number, int) and number >= 0), 0)
    if isinstance(own, FlatCollator):
        return own, PaddedLikeFlat(own, pad_token_id)
    padded: Collate | None = None
    if name in _ONLY_PAD[:2] or (name in _ONLY_PAD and is_causal(model)):
        names = probe.first_sample(trainer).keys()
        needs_labels = "labels" not in names or bool(names & set(FLAT_COLUMNS))
        if is_causal(model) and needs_labels and not any(map(is_image_field, names)):
            padded = PaddedLikeFlat(FlatCollator(), pad_token_id)
        else:
            padded = TokenCollator(pad_token_id, model=model if is_encoder_decoder(model) else None)
    if packed:
        return FlatCollator() if name in _ONLY_PAD else FlatAfter(own), padded
    return padded or own, padded


def _measure(trainer: Any, collator: Collate) -> Array:
    """What each sample alone becomes. Its own lengths serve, if they say the same of a few."""
    names = probe.first_sample(trainer)
    has_target = is_encoder_decoder(trainer.model) and has_parts(names.get("labels"))
    columns = ("input_ids", "labels")[: 1 + has_target]

    def collated(sample: Any) -> tuple[int, ...]:
        batch = collator([sample])
        if (size := probe.input_size(batch)) is None:
            raise ValueError("its batches have no input_ids")
        return (size, batch["labels"].numel()) if has_target else (size,)

    try:
        dataset, collator = probe.loading(trainer, collator)
        with modes.left_as_found(trainer.model):
            collated(dataset[0])
    except Exception as error:
        raise ValueError(
            f"trainer.train_dataset, whose fields are {first_few(names, 20)}, cannot be batched by "
            f"length: {error!s:.300}. Tokenize it first, so that it has input_ids."
        ) from error
    with modes.left_as_found(trainer.model):
        if len(shape_of(names.get("input_ids")) or ()) == 1:
            lengths = scan_lengths(dataset, key=columns).reshape(len(dataset), -1)
            ranks = np.linspace(0, len(lengths) - 1, _PROBES).astype(int)
            some = np.argsort(lengths[:, 0], kind="stable")[ranks]
            found = [collated(dataset[index]) for index in some.tolist()]
            for multiple in (1, np.gcd.reduce(np.ravel(found)) or 1):
                if np.array_equal((rounded := lengths + -lengths % multiple)[some], found):
                    return np.asarray(rounded)
        return scan_lengths(dataset, key=collated)
