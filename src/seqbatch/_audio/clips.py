"""Files or segments whose lengths are known from their headers, read at one sample rate."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seqbatch._audio.decode import MAX_SECONDS, AudioFault, read_samples, scan_headers
from seqbatch._audio.headers import Header
from seqbatch._audio.manifests.paths import ROOT_ADVICE
from seqbatch._audio.manifests.record import SLACK, AudioList
from seqbatch._base.arguments import Array
from seqbatch._base.messages import counted, printable, warn

_MOST_LISTED = 1000
_CANCELLED = 0.02  # of the energy that the sum of unrelated channels would have
_BLOCK = 2**21  # samples
_FILTER_REACH = 512  # samples at the lower rate, beyond which soxr's filter is under its rounding
_MP3_PADDING = 3 * 1152  # samples at its two ends, which some programs count and others do not
_DURATION_ADVICE = (
    "If the rows are segments, name their times with columns={'start': ..., 'end': ...}. If the "
    "durations are wrong, correct them, or ignore them with columns={'duration': None}."
)


class UnusableAudioError(ValueError):
    """Its first line sums up, and each later line names a file."""


class Clip(NamedTuple):
    path: str
    header: Header
    start: int
    size: int
    channels: tuple[int, ...] | None

    @property
    def is_mono(self) -> bool:
        return len(self.channels or range(self.header.channels)) == 1

    def length_at(self, rate: int) -> int:
        """The number of samples after resampling, rounded half up."""
        return max(1, (2 * self.size * rate + self.header.rate) // (2 * self.header.rate))


@dataclass(frozen=True)
class ClipScan:
    found: list[Clip | str]  # each sample's clip, or what is wrong with its file
    contradicted: dict[int, str]  # the samples whose stated duration is not their audio's
    unexplained: list[int]  # those of them that neither rounding nor an MP3's padding explains
    advice: str

    def clips(self) -> list[Clip]:
        """Raises one error that lists every file that cannot be used."""
        faults = [*dict.fromkeys(found for found in self.found if isinstance(found, str))]
        refuse_all(faults, "cannot be used", f"Repair, convert or remove them.{self.advice}")
        return [found for found in self.found if isinstance(found, Clip)]

    def refuse_contradictions(self) -> None:
        faults = [self.contradicted[index] for index in self.unexplained]
        refuse_all(faults, "cannot have the duration that the manifest states", _DURATION_ADVICE)

    def contradictions(self) -> list[tuple[list[int], str]]:
        """As `check_dataset` reports them."""
        if not self.contradicted:
            return []
        example = next(iter(self.contradicted.values()))
        message = f"has a stated duration that its audio contradicts: {example}. {_DURATION_ADVICE}"
        return [([*self.contradicted], message)]


def scan_clips(audio_list: AudioList, channel: int | None = None) -> ClipScan:
    by_path = scan_headers([*dict.fromkeys(audio_list.paths)])
    here = os.getcwd()
    headers = [by_path[path] for path in audio_list.paths]
    sizes = np.array([header[:2] if isinstance(header, Header) else (1, 1) for header in headers])
    starts, stops, stated = _spans(audio_list, *sizes.T)
    found: list[Clip | str] = []
    for index, (path, header) in enumerate(zip(audio_list.paths, headers, strict=True)):
        if isinstance(header, AudioFault):
            found.append(f"{path} {header}")
            continue
        try:
            start, size = _segment(header, starts[index], stops[index], audio_list)
            chosen = _channels(header, audio_list, index, channel)
            found.append(Clip(os.path.join(here, path), header, start, size, chosen))
        except AudioFault as fault:
            row = f", on {audio_list.where(index)}" if audio_list.table else ""
            found.append(f"{path} (sample {index}) {fault}{row}")
    if channel is None and audio_list.takes_first_channel and not audio_list.starts:
        _warn_of_unread_channels(by_path)
    advice = ""
    failed = [path for path, header in by_path.items() if isinstance(header, AudioFault)]
    if audio_list.table and not all(map(os.path.exists, failed)):
        advice = f" {audio_list.advice or ROOT_ADVICE}"
    return ClipScan(found, *_contradictions(audio_list, found, stated), advice)


def _contradictions(
    audio_list: AudioList, found: list[Clip | str], stated: dict[int, float]
) -> tuple[dict[int, str], list[int]]:
    """`ClipScan`'s `contradicted` and `unexplained`, from the stated samples that do not fit."""
    contradicted = {}
    unexplained = []
    for index, said in stated.items():
        if audio_list.durations and isinstance(clip := found[index], Clip):
            rate = clip.header.rate
            contradicted[index] = (
                f"{printable(audio_list.paths[index])} is said to last {said / rate:.3f} s, and "
                f"lasts {clip.size / rate:.3f} s ({audio_list.where(index)})"
            )
            miss = min(abs(said - clip.size), abs(said - clip.header.samples))
            padding = _MP3_PADDING if clip.path.lower().endswith(".mp3") else 0
            if miss >= audio_list.durations.step * rate + padding:
                unexplained.append(index)
    return contradicted, unexplained


def _warn_of_unread_channels(headers: dict[str, Header | AudioFault]) -> None:
    paths = [path for path, one in headers.items() if isinstance(one, Header) and one.channels > 1]
    if paths:
        warn(
            f"Only channel 0 is read, as in Kaldi, of {counted(len(paths), 'file')} with several, "
            f"such as {printable(paths[0])}. Choose another with channel=."
        )


def _spans(
    audio_list: AudioList, totals: Array, rates: Array
) -> tuple[list[float], list[float], dict[int, float]]:
    """Each clip's start and stop, and the stated durations that fit neither it nor its file."""
    starts, ends, durations = (
        np.full(len(rates), math.nan) if times is None else times.in_samples(rates)
        for times in (audio_list.starts, audio_list.ends, audio_list.durations)
    )
    has_start = ~np.isnan(starts)
    starts = np.nan_to_num(starts)
    cuts = audio_list.durations_cut & (has_start | (durations < totals - SLACK * rates))
    stops = np.where(cuts, starts + durations, ends)
    stops = np.where(np.isnan(stops), totals, stops)
    misses = np.minimum(abs(durations - totals), abs(durations - stops + starts))
    stated = {at: durations[at] for at in np.flatnonzero(misses > SLACK * rates).tolist()}
    return starts.tolist(), stops.tolist(), stated


def _segment(header: Header, start: float, stop: float, audio_list: AudioList) -> tuple[int, int]:
    rate = header.rate
    if not start < min(stop, header.samples) or stop > header.samples + audio_list.overrun * rate:
        raise AudioFault(
            f"lasts {header.samples / rate:.3f} s, but the manifest asks for {start / rate:.3f} to "
            f"{stop / rate:.3f} s (times are in seconds unless the header says ms or samples; if "
            "they are not of this file, pass columns={'start': None, 'end': None})"
        )
    count = int((stop if audio_list.reflects else min(stop, header.samples)) - start)
    if count > MAX_SECONDS * rate:
        raise AudioFault(
            f"lasts {count / rate / 3600:.1f} hours, over the limit of {MAX_SECONDS // 3600} for "
            "one clip (list its segments in a manifest)"
        )
    return int(start), count


def _channels(
    header: Header, audio_list: AudioList, index: int, channel: int | None
) -> tuple[int, ...] | None:
    """`channel` picks among those that the manifest lists."""
    listed = audio_list.channels[index] if audio_list.channels else None
    if header.channels == 1 and audio_list.mono_serves_all:
        return None
    if header.channels > 1 and audio_list.takes_first_channel and not listed and channel is None:
        if audio_list.starts:  # Kaldi refuses too, as the segment may be of either side of a call
            raise AudioFault(
                f"has {header.channels} channels, and its segment names none (add a fifth column "
                "to segments, or pass channel=)"
            )
        return (0,)
    if listed and max(listed) >= header.channels:
        raise AudioFault(
            f"has {counted(header.channels, 'channel')}, so none is number {max(listed)} "
            "(they count from 0)"
        )
    among = listed or range(header.channels)
    if channel is not None and channel >= len(among):
        raise AudioFault(
            f"has {counted(len(among), 'channel')}, so channel={channel} is out of range (they "
            "count from 0; without channel, all are averaged)"
        )
    if channel is not None:
        return (among[channel],)
    return listed or None


def refuse_all(faults: list[str], what: str, advice: str) -> None:
    if faults:
        lines = [printable(fault) for fault in faults[:_MOST_LISTED]]
        if len(faults) > _MOST_LISTED:
            lines.append(f"and {len(faults) - _MOST_LISTED:,} more")
        raise UnusableAudioError(
            "\n  ".join([f"{counted(len(faults), 'audio file')} {what}. {advice}", *lines])
        )


def common_rate(clips: list[Clip]) -> int:
    rates = Counter(clip.header.rate for clip in clips)
    if len(rates) > 1:
        examples = {clip.header.rate: clip.path for clip in reversed(clips)}
        found = "; ".join(
            f"{count:,} at {rate} Hz, like {printable(examples[rate])}"
            for rate, count in rates.most_common(12)
        )
        raise ValueError(
            f"The files have different sample rates: {found}. Pass samplerate=16000 (on the "
            "command line, --samplerate 16000), or another rate, to resample them all."
        )
    return clips[0].header.rate


def sample_counts(clips: list[Clip], rate: int) -> Array:
    return np.array([clip.length_at(rate) for clip in clips], np.int64)


def read_clip(
    clip: Clip, rate: int, steps: slice | None = None, cancel: bool | None = None
) -> Array:
    """Mono, with exactly `clip.length_at(rate)` samples, or only those `steps` of them.

    A part needs `cancel` from `channels_cancel`, as it may sound unlike the whole.
    """
    start, stop, _ = (steps or slice(None)).indices(clip.length_at(rate))
    own_rate = clip.header.rate
    if rate == own_rate:
        return to_mono(_read_channels(clip, start, stop), cancel)
    import soxr

    # Begin where both rates have a sample, and leave the filter room on both sides.
    period = rate // math.gcd(rate, own_rate)
    margin = _FILTER_REACH * math.ceil(rate / own_rate)
    first = max(start - margin, 0) // period * period
    channels = _read_channels(clip, first * own_rate // rate, (stop + margin) * own_rate // rate)
    resampled = soxr.resample(to_mono(channels, cancel).astype(np.float64), own_rate, rate)
    resampled = resampled[start - first : stop - first]
    return np.pad(resampled, (0, stop - start - len(resampled)))


def _read_channels(clip: Clip, start: int, stop: int) -> Array:
    """(n, channels) of the clip. Past the end of its file, it is mirrored."""
    stop = min(stop, clip.size)
    inside = min(stop, clip.header.samples - clip.start)
    first = start if inside == stop else max(min(start, 2 * inside - stop - 1), 0)
    try:
        signal = read_samples(clip.path, clip.header, clip.start + first, inside - first)
    except AudioFault as fault:
        raise ValueError(f"{printable(clip.path)} {fault}. Repair or remove it.") from None
    if inside < stop:
        signal = np.pad(signal, ((0, stop - inside), (0, 0)), mode="reflect")[start - first :]
    return signal if clip.channels is None else signal[:, clip.channels]


def to_mono(signal: Array, cancel: bool | None = None) -> Array:
    """The mean of (n, channels), or the first channel where they `cancel` out to near silence."""
    if signal.shape[1] == 1:
        return signal[:, 0]
    channels = np.ascontiguousarray(signal.T, np.float64)
    if cancel is None:
        cancel = _energy_lacking(channels) > 0
    return signal[:, 0] if cancel else channels.sum(axis=0) / len(channels)


def channels_cancel(clip: Clip) -> bool:
    """What `to_mono` would find in the whole clip, which is read a block at a time."""
    blocks = (_read_channels(clip, at, at + _BLOCK) for at in range(0, clip.size, _BLOCK))
    return sum(_energy_lacking(block.T.astype(np.float64, "C")) for block in blocks) > 0


def _energy_lacking(channels: Array) -> float:
    """How far the sum of (channels, n) is under the least energy that counts as audible."""
    total = channels.sum(axis=0)
    least = _CANCELLED * np.einsum("ij,ij->", channels, channels)
    return float(least - np.einsum("i,i->", total, total))
