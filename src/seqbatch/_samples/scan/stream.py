"""The lengths of a stream's samples. Its first few decide what is measured."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from seqbatch._samples.scan.glimpse import Glimpse
from seqbatch._samples.scan.measure import Length, Measurer
from seqbatch._samples.scan.worth import Survey, as_arguments, log_choice

# A stream notes its source's state only after more samples than this, so it is never ahead then.
_LOOKED_AT = 20


def looking_ahead(samples: Iterable[Any], measurer: Measurer, is_capped: bool) -> Iterator[Any]:
    """The same samples. Before the first is given, `measurer.chosen` is set for this pass."""
    rest = chain(iter(samples))  # which stays at its end, whatever the source does
    return chain(_first_few(rest, measurer, is_capped), rest)


def _first_few(samples: Iterator[Any], measurer: Measurer, is_capped: bool) -> Iterator[Any]:
    measurer.glimpses = []
    measurer.chosen = None
    held = []
    failure = None
    try:
        for sample in islice(samples, _LOOKED_AT):
            held.append(sample)
            measurer.look_at(sample)
            if not _is_open(measurer):
                break
    except Exception as error:  # it comes in its turn, after the samples before it
        failure = error
    _choose(measurer, is_capped)
    count = len(held)
    while held:
        yield held.pop(0)
    if failure is not None:
        raise failure
    for sample in islice(samples, _LOOKED_AT - count):  # they show which axes are fixed
        measurer.look_at(sample)
        yield sample


def _is_open(measurer: Measurer) -> bool:
    """Whether more samples could lead to another field or axis."""
    if not measurer.glimpses:
        return False
    name, shapes, _ = measurer.glimpses[-1]
    has_other_field = measurer.key is None and len(shapes) > 1
    has_other_axis = measurer.axis == 0 and len(shapes[name]) > 1
    return has_other_field or (has_other_axis and len(_lengths(measurer.glimpses, measurer)) == 1)


def _lengths(glimpses: list[Glimpse], measurer: Measurer) -> set[int]:
    return {glimpse.length(measurer.axis) for glimpse in glimpses}


def _choose(measurer: Measurer, is_capped: bool) -> None:
    lengths = _lengths(measurer.glimpses, measurer)
    survey = Survey(measurer.glimpses, measurer)
    measurer.chosen = survey.choose(len(lengths) == 1, is_capped, is_whole=False)
    if measurer.chosen is not None:
        measurer.chosen.in_place_of = lengths.pop() if len(lengths) == 1 else None
        log_choice(measurer.chosen, measurer)


def length_in_stream(sample: Any, measurer: Measurer, where: str) -> Length:
    """That of the longest chosen field, or of the default one where that is not constant."""
    length = measurer(sample, where)
    chosen = measurer.chosen
    if chosen is None:
        return length
    found = chosen(sample, where)
    longest = max(found) if isinstance(found, tuple) else found
    is_longer = not isinstance(length, tuple) and length > longest
    return length if is_longer and length != chosen.in_place_of else longest


def check_one_length(samples: list[Any], measurer: Measurer, is_capped: bool) -> None:
    """For samples of one length, among which something may vary that did not in the first few."""
    glimpses = [*filter(None, map(measurer.glimpse, samples))]
    if len(_lengths(glimpses, measurer)) != 1:
        return
    survey = Survey(glimpses, measurer)
    better = survey.choose(is_constant=True, is_capped=is_capped, is_whole=True)
    if is_capped and better is not None and measurer.chosen is None:
        raise ValueError(
            f"max_tokens would not hold: the stream's first {_LOOKED_AT} samples have one shape, "
            "so they did not show which field or axis to measure. Pass "
            f"{as_arguments(better.names, better.axis, measurer)}."
        )
    survey.warn_of_one_length()
