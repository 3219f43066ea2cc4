"""Batches in the form that Hugging Face `transformers` takes, and a hook for its `Trainer`."""

from seqbatch._hf.collators import FlatCollator, TokenCollator
from seqbatch._hf.trainer import use_sampler

__all__ = ["FlatCollator", "TokenCollator", "use_sampler"]
