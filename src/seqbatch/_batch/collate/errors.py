"""Errors that name the samples at fault, and show how they differ from the others."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeVar

CHECK_HINT = "Run seqbatch.check_dataset(dataset) to list every such sample."

Trait = TypeVar("Trait", bound=Hashable)


class SampleError(ValueError):
    """Its `words` are text, and the numbers of samples, which a ragged field must translate.

    >>> print(SampleError("The longest is ", 3, "."))
    The longest is sample 3 of this batch.
    """

    def __init__(self, *words: str | int) -> None:
        text = (word if isinstance(word, str) else f"sample {word} of this batch" for word in words)
        super().__init__("".join(text))
        self.words = words


class TooLargeError(SampleError, MemoryError):
    """A padded field cannot be allocated."""


def find_odd(traits: Sequence[Trait]) -> tuple[Trait, int, int]:
    """The commonest of the samples' traits, how many have it, and the first sample that has not."""
    usual, count = Counter(traits).most_common(1)[0]
    return usual, count, next(index for index, trait in enumerate(traits) if trait != usual)
