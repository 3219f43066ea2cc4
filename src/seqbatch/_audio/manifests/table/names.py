"""What a column's name says about it."""

import re

AUDIO_SUFFIXES = {
    *(".aif", ".aifc", ".aiff", ".au", ".avr", ".caf", ".flac", ".mp2", ".mp3", ".nist", ".oga"),
    *(".ogg", ".opus", ".paf", ".pvf", ".rf64", ".sd2", ".snd", ".sph", ".voc", ".w64", ".wav"),
    *(".wave", ".wavex", ".bwf", ".ircam", ".sds", ".svx", ".8svx", ".wve", ".xi"),
}
_UNITS = {
    "milliseconds": {"ms", "msec", "millis", "millisecond", "milliseconds"},
    "samples": {"sample", "samples", "nsamples"},
    "counts": {"frames", "nframes", "tokens", "ntokens", "words", "chars", "characters", "steps"},
    "other": {"min", "mins", "minutes", "hours", "us", "ns"},
    "seconds": {"s", "sec", "secs", "second", "seconds"},
}
_PLAIN_LENGTHS = {"length", "lengths", "len", "seqlen", "duration", "durations", "dur"}
_COUNTED = {"frame", "token", "word", "char", "character", "sample", "samples", "step"}
_NOT_LENGTHS = {
    *("id", "idx", "index", "label", "class", "speaker", "target", "rate", "per", "bytes"),
    *("offset", "start", "begin", "onset", "end", "stop"),
}
_SETTINGS = {"hop", "win", "window", "fft", "filter", "kernel", "stride", "shift", "max"}
_PATHS = {"path", "filepath", "file", "filename", "fname", "audio", "wav"}


def words(name: str) -> list[str]:
    """Split at punctuation and at changes of case.
    >>> words(" numFrames (10 ms) ")
    ['num', 'frames', '10', 'ms']
    """
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).casefold())


def same_name(one: str, other: str) -> bool:
    letters = "".join(words(one))
    return one == other or (letters != "" and letters == "".join(words(other)))


def is_plain_length(name: str) -> bool:
    found = set(words(name))
    return bool(found & _PLAIN_LENGTHS) and not found & (_NOT_LENGTHS - {"target"})


def is_length(name: str) -> bool:
    found = set(words(name))
    unit = found & (_UNITS["counts"] | {"seconds", "secs", "milliseconds", "nsamples"})
    count = found & _COUNTED and found & {"n", "num", "count", "number"}
    return is_plain_length(name) or (bool(unit or count) and not is_never_length(name))


def may_be_lengths(name: str) -> bool:
    return is_length(name) or unit_of(name) == "samples"


def is_never_length(name: str) -> bool:
    return bool(set(words(name)) & (_NOT_LENGTHS - {"target"})) or words(name) == ["target"]


def is_row_number(name: str) -> bool:
    """As pandas and R name that column, also after reading it back."""
    return name in ("", "...1") or words(name)[:1] == ["unnamed"]


def is_setting(name: str) -> bool:
    """Such as hop_length, which describes no sample."""
    return bool(set(words(name)) & _SETTINGS)


def is_path(name: str) -> bool:
    return bool(set(words(name)) & _PATHS) and not is_length(name)


def is_plain_path(name: str) -> bool:
    return is_path(name) and set(words(name)) <= {*_PATHS, "name"}


def is_audio_file(text: str) -> bool:
    return "." + text.rpartition(".")[2].lower().removesuffix('"') in AUDIO_SUFFIXES and "." in text


def unit_of(name: str) -> str | None:
    """One of seconds, milliseconds, samples, counts and other; None if the name does not say."""
    found = set(words(name))
    if found & _UNITS["counts"] or (found & (_COUNTED - _UNITS["samples"])):
        return "counts"
    unit = next((unit for unit, spellings in _UNITS.items() if found & spellings), None)
    return unit or ("seconds" if found & {"duration", "durations", "dur"} else None)


def unit_word(name: str) -> str | None:
    """The unit as a table's heading would say it.

    >>> [unit_word(name) for name in ("duration", "num_frames", "length (min)", "length")]
    ['seconds', 'frames', 'min', None]
    """
    unit = unit_of(name)
    if unit not in ("counts", "other"):
        return unit
    word = next(word for word in words(name) if unit_of(word) == unit)
    return word if unit == "other" else word.removeprefix("n").removesuffix("s") + "s"
