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
_CANCELLED = 0.02  # of the energy that the mean of unrelated channels would have


class UnusableAudioError(ValueError):
    """Its first line sums up, and each later line names a file."""


class Clip(NamedTuple):
    path: str
    header: Header
    start: int
    size: int
    channels: tuple[int, ...] | None

    def length_at(self, rate: int) -> int:
        """The number of samples after resampling, rounded half up."""
        return max(1, (2 * self.size * rate + self.header.rate) // (2 * self.header.rate))


@dataclass(frozen=True)
class ClipScan:
    found: list[Clip | str]  # each sample's clip, or what is wrong with its file
    contradicted: dict[int, str]  # the samples whose stated duration is not their audio's
    advice: str

    def clips(self) -> list[Clip]:
        """Raises one error that lists every file that cannot be used."""
        faults = [*dict.fromkeys(found for found in self.found if isinstance(found, str))]
        refuse_all(faults, "cannot be used", f"Repair, convert or remove them.{self.advice}")
        return [found for found in self.found if isinstance(found, Clip)]

    def contradictions(self) -> list[tuple[list[int], str]]:
        """As `check_dataset` reports them."""
        message = (
            "has a stated duration that its audio contradicts: {}. If the rows are segments, name "
            "their times with columns={{'start': ..., 'end': ...}}. To read whole files all the "
            "same, pass columns={{'duration': None}}."
        )
        example = next(iter(self.contradicted.values()), None)
        return [([*self.contradicted], message.format(example))] if example else []

    def warn_of_contradictions(self) -> None:
        for indices, message in self.contradictions():
            warn(f"Sample {indices[0]}, of {len(indices):,} such, {message}")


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
    contradicted = {
        index: f"{printable(audio_list.paths[index])} is said to last "
        f"{said / clip.header.rate:.3f} s, and lasts {clip.size / clip.header.rate:.3f} s"
        for index, said in stated.items()
        if isinstance(clip := found[index], Clip)
    }
    if channel is None and audio_list.takes_first_channel and not audio_list.channels:
        _warn_of_unread_channels(by_path)
    advice = ""
    failed = [path for path, header in by_path.items() if isinstance(header, AudioFault)]
    if audio_list.table and not all(map(os.path.exists, failed)):
        advice = f" {audio_list.advice or ROOT_ADVICE}"
    return ClipScan(found, contradicted, advice)


def _warn_of_unread_channels(headers: dict[str, Header | AudioFault]) -> None:
    paths = [path for path, one in headers.items() if isinstance(one, Header) and one.channels > 1]
    if paths:
        warn(
            f"Only channel 0 is read, as in Kaldi, of {counted(len(paths), 'file')} with several, "
            f"such as {printable(paths[0])}. Choose with channel=, or with a fifth column in "
            "segments."
        )


def _spans(
    audio_list: AudioList, totals: Array, rates: Array
) -> tuple[list[float], list[float], dict[int, float]]:
    """Each clip's start and stop, and the stated durations that fit neither it nor its file."""
    starts, ends, durations = (
        np.full(len(rates), math.nan) if times is None else times.in_samples(rates)
        for times in (audio_list.starts, audio_list.ends, audio_list.durations)
    )
    slack = SLACK * rates
    has_start = ~np.isnan(starts)
    starts = np.nan_to_num(starts)
    cuts = audio_list.durations_cut & (has_start | (durations < totals - slack))
    stops = np.where(cuts, starts + durations, ends)
    unplaced = np.flatnonzero(~has_start & ~np.isnan(ends))
    if audio_list.needs_starts and audio_list.table and len(unplaced):
        reason = (
            f"this row, of {len(unplaced):,} such, says where its segment ends but not where it "
            "starts, so it is read from 0 s. Fill in the start."
        )
        warn(str(audio_list.table.file_error(reason, int(unplaced[0]))))
    stops = np.where(np.isnan(stops), totals, stops)
    is_contradicted = np.minimum(abs(durations - totals), abs(durations - stops + starts)) > slack
    return (
        starts.tolist(),
        stops.tolist(),
        {at: durations[at] for at in np.flatnonzero(is_contradicted).tolist()},
    )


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


def read_clip(clip: Clip, rate: int) -> Array:
    """Mono, with exactly `clip.length_at(rate)` samples."""
    inside = min(clip.size, clip.header.samples - clip.start)
    try:
        signal = read_samples(clip.path, clip.header, clip.start, inside)
    except AudioFault as fault:
        raise ValueError(f"{printable(clip.path)} {fault}. Repair or remove it.") from None
    if inside < clip.size:
        signal = np.pad(signal, ((0, clip.size - inside), (0, 0)), mode="reflect")
    signal = signal if clip.channels is None else signal[:, clip.channels]
    signal = average_channels(signal, clip.path, "Pick one with channel=0.")
    if rate == clip.header.rate:
        return signal
    import soxr

    length = clip.length_at(rate)
    resampled = soxr.resample(signal.astype(np.float64), clip.header.rate, rate)[:length]
    return np.pad(resampled, (0, length - len(resampled)))


def average_channels(signal: Array, name: str, advice: str) -> Array:
    if signal.shape[1] == 1:
        return signal[:, 0]
    mono: Array = np.einsum("ij->i", signal, dtype=np.float64) / signal.shape[1]
    some = slice(None, None, 1 + len(mono) // 4096)
    energy = np.square(signal[some], dtype=np.float64).sum() / signal.shape[1] ** 2
    if np.square(mono[some]).sum() < _CANCELLED * energy:
        warn(f"The channels of {printable(name)} cancel out to near silence. {advice}")
    return mono
