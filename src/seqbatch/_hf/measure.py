"""A sample's length, as the trainer's collator makes it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import first_few
from seqbatch._base.random_state import seeded
from seqbatch._batch.collate.collator import Collate
from seqbatch._hf.counts import input_size
from seqbatch._hf.fields import collate_copies, has_inputs, is_encoder_decoder, refuse_extra_axis
from seqbatch._samples.scan.measure import Measurer
from seqbatch._samples.scan.scan import find_lengths, scan_lengths
from seqbatch._samples.values import has_parts, shape_of

_PROBES = 16


class CollatedLength:
    """The size of a sample's inputs, and optionally of its labels, when it is collated alone."""

    def __init__(self, collate: Collate, with_labels: bool) -> None:
        self._collate = collate
        self.fields = ("input_ids", "labels") if with_labels else ("input_ids",)

    def __call__(self, sample: Any) -> tuple[int, ...]:
        with seeded(0):  # a collator that masks at random must not move training's random state
            batch = collate_copies(self._collate, [sample])
        if (size := input_size(batch)) is None:
            raise ValueError("its batches have no input_ids")
        return (size, batch["labels"].numel()) if "labels" in self.fields else (size,)


class OwnLength:
    """The length of some fields, rounded up: a quick stand-in for `CollatedLength`."""

    def __init__(self, fields: tuple[str, ...], multiple: int) -> None:
        self._fields = fields
        self.multiple = multiple

    def __call__(self, sample: Any) -> tuple[int, ...]:
        return tuple(
            len(sample[name]) + -len(sample[name]) % self.multiple for name in self._fields
        )


class _Unchecked(Measurer):
    """The checks of lengths would advise a `key`, which `batch_by_length` does not take."""

    def glimpse(self, sample: Any) -> None:
        return None


def has_label_sequence(sample: Any) -> bool:
    return isinstance(sample, Mapping) and has_parts(sample.get("labels"))


def has_target(trainer: Any, sample: Any) -> bool:
    """Whether its labels are a decoder's sequence, which is measured beside the inputs."""
    return is_encoder_decoder(trainer.model) and has_label_sequence(sample)


def require_measurable(first: Any, measure_first: Callable[[], Any]) -> None:
    """`first` is the dataset's first sample, with all its fields."""
    try:
        measure_first()
    except Exception as error:
        names = first if isinstance(first, Mapping) else {}
        refuse_extra_axis(names.get("input_ids"))
        raise ValueError(
            f"trainer.train_dataset, whose fields are {first_few(names, 20)}, cannot be batched by "
            f"length: {str(error)[:300].rstrip('.')}."
            + ("" if has_inputs(first) else " Tokenize it first, so that it has input_ids.")
        ) from error


def measure(dataset: Any, collated: CollatedLength) -> Array:
    """(N, 1), or (N, 2) with labels."""
    if _has_token_lists(dataset[0], collated.fields):
        lengths = find_lengths(dataset, _Unchecked(collated.fields, 0), None, None, 0)
        lengths = lengths.reshape(len(dataset), -1)
        ranks = np.linspace(0, len(lengths) - 1, _PROBES).astype(int)
        some = np.argsort(lengths[:, 0], kind="stable")[ranks]
        key = quickest_key([dataset[index] for index in some.tolist()], collated)
        if isinstance(key, OwnLength):
            return np.asarray(lengths + -lengths % key.multiple)
    return scan_lengths(dataset, key=collated).reshape(len(dataset), -1)


def quickest_key(samples: list[Any], collated: CollatedLength) -> CollatedLength | OwnLength:
    if all(_has_token_lists(sample, collated.fields) for sample in samples):
        found = [collated(sample) for sample in samples]
        for multiple in (1, int(np.gcd.reduce(np.ravel(found))) or 1):
            own = OwnLength(collated.fields, multiple)
            if [own(sample) for sample in samples] == found:
                return own
    return collated


def _has_token_lists(sample: Any, fields: tuple[str, ...]) -> bool:
    if not isinstance(sample, Mapping):
        return False
    return all(len(shape_of(sample.get(name)) or ()) == 1 for name in fields)
