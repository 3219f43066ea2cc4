"""`AudioDataset`, and `MFCCDataset` on top of it."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch.utils.data import Dataset
from typing_extensions import Unpack

from seqbatch._audio.cache import FeatureCache
from seqbatch._audio.clips import (
    Clip,
    channels_cancel,
    common_rate,
    read_clip,
    refuse_all,
    sample_counts,
    scan_clips,
)
from seqbatch._audio.features import Extractor, Waveform, decode_extractor
from seqbatch._audio.files import list_source
from seqbatch._audio.headers import Header
from seqbatch._audio.manifests.record import AudioList
from seqbatch._audio.options import DatasetKeywords, make_feature_options
from seqbatch._audio.targets import read_targets, target_clips
from seqbatch._base.arguments import Array, optional_int, require_choice
from seqbatch._base.atomic import Location, user_path
from seqbatch._base.messages import printable
from seqbatch._base.pickling import Pickled, Values
from seqbatch._samples.structure import Unread

Labels = Callable[[Path], Any] | Sequence[Any] | str | None
Targets = Location | Sequence[Location] | None
Augment = Callable[[Array, int], Any] | None


class AudioDataset(Pickled, Dataset[Any]):
    """Audio files as waveforms or features, with `.lengths` from their headers alone.

    A sample is the audio. With `targets` or `labels`, it is a tuple of the audio, each target and
    the label. One error at construction lists every file that cannot be read.

    Args:
        source: a folder (searched recursively, sorted), a list of paths, or a manifest.
        features: "waveform" gives unclipped float32 of shape (samples,), "mfcc" gives (frames,
            numcep), and "logmel" gives (frames, nfilt).
        augment: `augment(signal, samplerate)` gets the input's float32 waveform, and returns one
            of the same length. Targets are not augmented. It cannot be used with `cache`.
        channel: the channel to read, from 0. By default the channels are averaged. If they cancel
            out to near silence, as when one is wired in reverse, the first is read.
        format: the manifest's format, if it is not recognised: "nemo", "lhotse", "kaldi",
            "fairseq", "speechbrain", "espnet", "commonvoice", "ljspeech" or "table".
        root: the folder that the manifest's paths start from.
        columns: maps "path", "start", "end", "duration" and "channel" to a table's column names,
            or to None to ignore a column. The path may be a template, like "fold{fold}/{name}". A
            channel is a number from 0, or A or B. Beside a duration, an empty start is 0.
        targets: a folder of files with the same relative paths and lengths, and any extension; or a
            manifest's column or template of paths; or a list of these. If a folder and a column
            share a name, write "./clean" for the folder, or "{clean}" for the column.
        labels: a function of each file's `Path`, a sequence, or a manifest's column. A column
            gives numbers if all its cells are numbers, and otherwise text.
        samplerate: resample to this rate, with soxr. Without it, all files must have one rate.
        cache: a folder that keeps computed features, which workers can share. An entry is computed
            anew if it is damaged, or if its file or the options change. Old entries are kept.
        options: how the features are computed. "waveform" takes none, and "logmel" all but
            `numcep`, `ceplifter` and `appendEnergy`.
        winlen: a frame's length in seconds; 0.025 by default.
        winstep: the seconds from one frame to the next; 0.01 by default.
        numcep: the number of cepstral coefficients, at most `nfilt`; 13 by default.
        nfilt: the number of mel filters; 26 by default.
        nfft: the FFT's size, which must hold a frame; by default 512, or a larger power of two.
        lowfreq: the lowest filter's lower edge in Hz; 0 by default.
        highfreq: the highest filter's upper edge in Hz; half the sample rate by default.
        preemph: the factor of the pre-emphasis filter, or 0 for none; 0.97 by default.
        ceplifter: the cepstral lifter's parameter, or 0 for none; 22 by default.
        appendEnergy: whether the log energy replaces the first coefficient; True by default.
        winfunc: makes a window of a given size, as `numpy.hamming` does; by default there is none.
        dtype: the features' type, `numpy.float32` (the default) or `numpy.float64`.

    Attributes:
        lengths: each sample's number of steps, for a sampler.
        durations: each sample's duration in seconds.
        labels: each sample's label, or None without `labels`.

    Examples:
        >>> import soundfile, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     soundfile.write(f"{folder}/a.wav", np.zeros(8000), 16000)
        ...     clips = AudioDataset(folder)
        ...     clips.lengths.tolist(), clips[0].shape
        ([8000], (8000,))
    """

    _ENCODED = (
        *("_names", "_clips", "_targets", "_rate", "_extractor"),
        *("_labels", "_augment", "_contradictions", "_cache"),
    )

    def __init__(
        self,
        source: Location | Iterable[Location],
        *,
        features: Literal["waveform", "mfcc", "logmel"] = "waveform",
        augment: Augment = None,
        channel: int | None = None,
        format: str | None = None,
        root: Location | None = None,
        columns: Mapping[str, str | None] | None = None,
        targets: Targets = None,
        labels: Labels = None,
        samplerate: int | None = None,
        cache: Location | None = None,
        **options: Unpack[DatasetKeywords],
    ) -> None:
        checked = make_feature_options(
            options, require_choice("features", features, ("waveform", "mfcc", "logmel"))
        )
        rate = optional_int("samplerate", samplerate)
        channel = optional_int("channel", channel, least=0)
        self._augment = _check_augment(augment, cache)
        column = labels if isinstance(labels, str) else None
        target_list = read_targets(targets)
        names = [target for target in target_list if isinstance(target, str)]
        found, manifest = list_source(
            source, column, names, format=format, root=root, columns=columns
        )
        listed = manifest.table.labels(column) if manifest and column is not None else None
        scan = scan_clips(found, channel)
        self._names = found.paths
        self._clips = scan.clips()
        self._contradictions = scan.contradictions()  # for check_dataset
        scan.refuse_contradictions()
        self._targets = [target_clips(found, manifest, target, channel) for target in target_list]
        self._rate = rate or common_rate([*chain(self._clips, *self._targets)])
        self._extractor = (
            Waveform(self._rate)
            if features == "waveform"
            else Extractor(checked, self._rate, cepstral=features == "mfcc")
        )
        self.lengths: Array = self._extractor.count(sample_counts(self._clips, self._rate))
        self.durations: Array = np.array([clip.size / clip.header.rate for clip in self._clips])
        self._check_pairs(found, "samples" if features == "waveform" else "frames")
        self._labels = self._read_labels(labels) if column is None else listed
        self.labels = self._labels
        self._cache = (
            None if cache is None else FeatureCache(user_path(cache), self._extractor.describe())
        )
        if isinstance(self._extractor, Extractor):
            self._extractor.prepare_kernel()  # or each epoch's workers would do it again

    def _encode(self) -> Values:
        return {
            "names": self._names,
            "clips": _encode_clips(self._clips),
            "targets": _encode_clips(self._targets[0] if self._targets else []),
            "further_targets": [*map(_encode_clips, self._targets[1:])],
            "rate": self._rate,
            "features": self._extractor.encode(),
            "labels": self._labels,
            "augment": self._augment,
            "contradictions": self._contradictions,
            "cache": self._cache and self._cache.folder,
        }

    def _decode(self, values: Values) -> None:
        self._names = values["names"]
        self._clips = _decode_clips(values["clips"])
        targets = [values["targets"], *values.get("further_targets", [])]
        self._targets = [_decode_clips(clips) for clips in targets if clips]
        self._rate = values["rate"]
        self._extractor = decode_extractor(values["features"], self._rate)
        self._labels = values["labels"]
        self._augment = values["augment"]
        self._contradictions = values["contradictions"]
        self._cache = values["cache"] and FeatureCache(values["cache"], self._extractor.describe())

    @cached_property
    def paths(self) -> list[Path]:
        """Each sample's audio file, as the source names it."""
        return [*map(Path, self._names)]

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        clip = self._clips[index]
        first = self._augmented(clip, self._augment) if self._augment else self._features(clip)
        return self._item(index, first, self._features)

    def _item(self, index: int, first: Any, read_target: Callable[[Clip], Any]) -> Any:
        item = [first, *(read_target(clips[index]) for clips in self._targets)]
        if self._labels is not None:
            item.append(self._labels[index])
        return item[0] if len(item) == 1 else tuple(item)

    def _features(self, clip: Clip) -> Array:
        return self._compute(clip) if self._cache is None else self._cache.get(clip, self._compute)

    def _compute(self, clip: Clip) -> Array:
        return self._extractor(read_clip(clip, self._rate))

    def _unread_sample(self, index: int, axis: int) -> Any:
        """For `Windows`. None if code of the user's has to see the whole recording."""
        is_time = axis == 0 or (axis == -1 and isinstance(self._extractor, Waveform))
        if not is_time or self._augment or type(self).__getitem__ is not AudioDataset.__getitem__:
            return None
        return self._item(index, self._unread(self._clips[index]), self._unread)

    @cached_property
    def _cancelling(self) -> dict[Any, bool]:
        """Whether a clip's channels cancel out, for those whose windows have been asked for."""
        return {}

    def _unread(self, clip: Clip) -> Unread:
        key = clip.path, clip.start, clip.size, clip.channels
        if not clip.is_mono and key not in self._cancelling:
            self._cancelling[key] = channels_cancel(clip)
        read = partial(read_clip, clip, self._rate, cancel=self._cancelling.get(key))

        def part(steps: slice) -> Array:
            if self._cache is None:
                return self._extractor.part(read, steps)
            name = f", steps {steps.start} to {steps.stop}"
            return self._cache.get(clip, lambda _: self._extractor.part(read, steps), name)

        return Unread(int(self._extractor.count(np.array(clip.length_at(self._rate)))), part)

    def _augmented(self, clip: Clip, augment: Callable[[Array, int], Any]) -> Array:
        signal = read_clip(clip, self._rate).astype(np.float32)
        result = augment(signal, self._rate)
        changed = np.asarray(result.detach().cpu() if hasattr(result, "detach") else result)
        if changed.shape != (clip.length_at(self._rate),) or changed.dtype.kind not in "iuf":
            found = "None" if result is None else f"{changed.dtype} of shape {changed.shape}"
            raise ValueError(
                f"augment must keep the length, as batches are planned by it, but for the "
                f"{len(signal):,} samples of {printable(clip.path)} it gave {found}. Return one "
                "real array, cut or padded to the input's length."
            )
        return self._extractor(changed)

    def _check_pairs(self, found: AudioList, unit: str) -> None:
        unequal = []
        for clips in self._targets:
            lengths = self._extractor.count(sample_counts(clips, self._rate))
            unequal += [
                f"{self._clips[at].path} has {self.lengths[at]} {unit}, and {clips[at].path} has "
                f"{lengths[at]} ({found.where(at)})"
                for at in np.flatnonzero(lengths != self.lengths).tolist()
            ]
        refuse_all(unequal, "cannot be paired", "Trim each pair to one length.")

    def _read_labels(self, labels: Any) -> list[Any] | None:
        if labels is None:
            return None
        if isinstance(labels, dict) or not (callable(labels) or hasattr(labels, "__iter__")):
            raise TypeError(
                "labels must be a function of the path, a sequence or a manifest's column, but is "
                f"a {type(labels).__name__}."
            )
        values = [labels(path) for path in self.paths] if callable(labels) else list(labels)
        if len(values) != len(self):
            raise ValueError(
                f"labels has {len(values):,} entries for {len(self):,} files. Pass one for each, "
                "in the order of dataset.paths."
            )
        return values


def _encode_clips(clips: list[Clip]) -> list[tuple[Any, ...]]:
    return [(path, tuple(header), *rest) for path, header, *rest in clips]


def _decode_clips(clips: list[tuple[Any, ...]]) -> list[Clip]:
    return [Clip(path, Header(*header), *rest) for path, header, *rest in clips]


def _check_augment(augment: Any, cache: Any) -> Augment:
    if augment is not None and not callable(augment):
        raise TypeError(
            f"augment must be a function of (signal, samplerate), but is {augment!r:.40}."
        )
    if augment is not None and cache is not None:
        raise ValueError(
            "cache would keep one result of augment, and give it in every epoch. Leave out cache "
            "or augment."
        )
    return augment  # type: ignore[no-any-return]


class MFCCDataset(AudioDataset):
    """Audio files as (frames, numcep) MFCCs: short for `AudioDataset(source, features="mfcc")`.

    `AudioDataset` describes the arguments more fully.

    Args:
        source: a folder (searched recursively, sorted), a list of paths, or a manifest.
        augment: `augment(signal, samplerate)` changes the input's waveform, but not its length.
        channel: the channel to read, from 0. By default the channels are averaged.
        format: the manifest's format, if it is not recognised.
        root: the folder that the manifest's paths start from.
        columns: maps "path", "start", "end", "duration" and "channel" to a table's column names.
        targets: a second folder, or a manifest's column of paths; or a list of these.
        labels: a function of each file's `Path`, a sequence, or a manifest's column.
        samplerate: resample to this rate. Without it, all files must have one rate.
        cache: a folder that keeps computed features.
        options: how the features are computed.
        winlen: a frame's length in seconds; 0.025 by default.
        winstep: the seconds from one frame to the next; 0.01 by default.
        numcep: the number of cepstral coefficients, at most `nfilt`; 13 by default.
        nfilt: the number of mel filters; 26 by default.
        nfft: the FFT's size, which must hold a frame; by default 512, or a larger power of two.
        lowfreq: the lowest filter's lower edge in Hz; 0 by default.
        highfreq: the highest filter's upper edge in Hz; half the sample rate by default.
        preemph: the factor of the pre-emphasis filter, or 0 for none; 0.97 by default.
        ceplifter: the cepstral lifter's parameter, or 0 for none; 22 by default.
        appendEnergy: whether the log energy replaces the first coefficient; True by default.
        winfunc: makes a window of a given size, as `numpy.hamming` does; by default there is none.
        dtype: the features' type, `numpy.float32` (the default) or `numpy.float64`.

    Examples:
        >>> import soundfile, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     soundfile.write(f"{folder}/a.wav", np.zeros(8000), 16000)
        ...     clips = MFCCDataset(folder)
        ...     clips.lengths.tolist(), clips[0].shape
        ([49], (49, 13))
    """

    def __init__(
        self,
        source: Location | Iterable[Location],
        *,
        augment: Augment = None,
        channel: int | None = None,
        format: str | None = None,
        root: Location | None = None,
        columns: Mapping[str, str | None] | None = None,
        targets: Targets = None,
        labels: Labels = None,
        samplerate: int | None = None,
        cache: Location | None = None,
        **options: Unpack[DatasetKeywords],
    ) -> None:
        super().__init__(
            source,
            features="mfcc",
            augment=augment,
            channel=channel,
            format=format,
            root=root,
            columns=columns,
            targets=targets,
            labels=labels,
            samplerate=samplerate,
            cache=cache,
            **options,
        )
