"""`seqbatch check`."""

import json
from argparse import Namespace
from typing import Any, TextIO

from seqbatch._audio.clips import UnusableAudioError, read_clip, scan_clips
from seqbatch._audio.dataset import MFCCDataset
from seqbatch._audio.features import mfcc
from seqbatch._audio.manifests.record import AudioList
from seqbatch._base.messages import printable
from seqbatch._cli.sources import Source
from seqbatch._diagnose.dataset.check import check_dataset


def run(args: Namespace, out: TextIO) -> int:
    source = Source(args.source, args)
    dataset = source.dataset
    if dataset is None:
        audio_list = source.audio()
        if audio_list is None:
            raise ValueError(
                f"{printable(args.source)} holds only lengths, and check reads samples. Give it "
                "audio or module:name, or run `seqbatch plan` on this file."
            )
        try:
            dataset = MFCCDataset(audio_list, samplerate=args.samplerate)  # type: ignore[arg-type]
        except UnusableAudioError:
            dataset = _EachFileAlone(audio_list)
    report = check_dataset(dataset, num_workers=args.workers)
    print(json.dumps(report._as_json(), indent=2, default=str) if args.json else report, file=out)
    return 0 if report.ok else 1


class _EachFileAlone:
    """Lets unreadable files be problems in the report, beside those that only reading finds."""

    def __init__(self, audio_list: AudioList) -> None:
        scan = scan_clips(audio_list)
        self.paths = audio_list.paths
        self._found = scan.found
        self._advice = scan.advice
        self._contradictions = scan.contradictions()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        if isinstance(clip := self._found[index], str):
            raise ValueError(f"{clip}.{self._advice}".rstrip(".") if self._advice else clip)
        return mfcc(read_clip(clip, clip.header.rate), clip.header.rate)
