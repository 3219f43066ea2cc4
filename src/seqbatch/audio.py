"""MFCC features, and a dataset of them whose lengths come from the files' headers."""

from seqbatch._audio.dataset import MFCCDataset
from seqbatch._audio.features import mfcc

__all__ = ["MFCCDataset", "mfcc"]
