"""Fast, exact batching of variable-length samples for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from seqbatch._base import old_names as _old_names

__version__ = "0.3.0"

_old_names.install()

if TYPE_CHECKING:
    from seqbatch import audio as audio
    from seqbatch import bench as bench
    from seqbatch import hf as hf
    from seqbatch._batch.collate.collator import PadCollator as PadCollator
    from seqbatch._batch.collate.rules import Pad as Pad
    from seqbatch._batch.collate.rules import Stack as Stack
    from seqbatch._batch.padded.device import to_device as to_device
    from seqbatch._batch.padded.packing import pack as pack
    from seqbatch._batch.padded.packing import unpack as unpack
    from seqbatch._batch.padded.padded import Padded as Padded
    from seqbatch._diagnose.dataset.check import check_dataset as check_dataset
    from seqbatch._diagnose.padding.check import check_padding as check_padding
    from seqbatch._loading.loops.even_steps import even_steps as even_steps
    from seqbatch._loading.loops.loss_weights import with_loss_weights as with_loss_weights
    from seqbatch._loading.loops.mapping import map_batches as map_batches
    from seqbatch._loading.loops.mapping import map_stream as map_stream
    from seqbatch._loading.samplers.samplers import BinPackSampler as BinPackSampler
    from seqbatch._loading.samplers.samplers import BucketSampler as BucketSampler
    from seqbatch._loading.samplers.steps import StepSampler as StepSampler
    from seqbatch._loading.streams.stream import BinPackStream as BinPackStream
    from seqbatch._loading.streams.stream import BucketStream as BucketStream
    from seqbatch._nn.layers.run import run_layers as run_layers
    from seqbatch._nn.losses.masked import masked_loss as masked_loss
    from seqbatch._nn.losses.unbiased import UnbiasedLoss as UnbiasedLoss
    from seqbatch._nn.pooling import last_step as last_step
    from seqbatch._nn.pooling import masked_max as masked_max
    from seqbatch._nn.pooling import masked_mean as masked_mean
    from seqbatch._nn.pooling import masked_softmax as masked_softmax
    from seqbatch._nn.rnn.modules import speed_up_rnns as speed_up_rnns
    from seqbatch._nn.rnn.run import run_rnn as run_rnn
    from seqbatch._plan.labels import balanced_weights as balanced_weights
    from seqbatch._plan.planning import plan_batches as plan_batches
    from seqbatch._plan.result import BatchPlan as BatchPlan
    from seqbatch._samples.scan.scan import scan_lengths as scan_lengths
else:
    # Names load on first use, so that planning never pays for importing torch.
    _HOMES = {
        "BatchPlan": "_plan.result",
        "BinPackSampler": "_loading.samplers.samplers",
        "BinPackStream": "_loading.streams.stream",
        "BucketSampler": "_loading.samplers.samplers",
        "BucketStream": "_loading.streams.stream",
        "Pad": "_batch.collate.rules",
        "PadCollator": "_batch.collate.collator",
        "Padded": "_batch.padded.padded",
        "Stack": "_batch.collate.rules",
        "StepSampler": "_loading.samplers.steps",
        "UnbiasedLoss": "_nn.losses.unbiased",
        "balanced_weights": "_plan.labels",
        "check_dataset": "_diagnose.dataset.check",
        "check_padding": "_diagnose.padding.check",
        "even_steps": "_loading.loops.even_steps",
        "last_step": "_nn.pooling",
        "map_batches": "_loading.loops.mapping",
        "map_stream": "_loading.loops.mapping",
        "masked_loss": "_nn.losses.masked",
        "masked_max": "_nn.pooling",
        "masked_mean": "_nn.pooling",
        "masked_softmax": "_nn.pooling",
        "pack": "_batch.padded.packing",
        "plan_batches": "_plan.planning",
        "run_layers": "_nn.layers.run",
        "run_rnn": "_nn.rnn.run",
        "scan_lengths": "_samples.scan.scan",
        "speed_up_rnns": "_nn.rnn.modules",
        "to_device": "_batch.padded.device",
        "unpack": "_batch.padded.packing",
        "with_loss_weights": "_loading.loops.loss_weights",
    }
    _MODULES = ("audio", "bench", "hf")
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f"seqbatch.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'seqbatch' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"seqbatch.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__():
        return sorted([*_HOMES, *_MODULES, "__version__"])
