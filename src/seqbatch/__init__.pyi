# The public names. `__init__.py` reads this file, and loads each name at its first use.

from . import audio as audio
from . import bench as bench
from . import hf as hf
from ._base.messages import SeqbatchWarning as SeqbatchWarning
from ._batch.collate.collator import PadCollator as PadCollator
from ._batch.collate.rules import Pad as Pad
from ._batch.collate.rules import Stack as Stack
from ._batch.padded.device import to_device as to_device
from ._batch.padded.packing import pack as pack
from ._batch.padded.packing import unpack as unpack
from ._batch.padded.padded import Padded as Padded
from ._diagnose.dataset.check import check_dataset as check_dataset
from ._diagnose.padding.check import check_padding as check_padding
from ._loading.loops.even_steps import even_steps as even_steps
from ._loading.loops.loss_weights import with_loss_weights as with_loss_weights
from ._loading.loops.mapping import map_batches as map_batches
from ._loading.loops.mapping import map_stream as map_stream
from ._loading.samplers.samplers import BinPackSampler as BinPackSampler
from ._loading.samplers.samplers import BucketSampler as BucketSampler
from ._loading.samplers.steps import StepSampler as StepSampler
from ._loading.streams.stream import BinPackStream as BinPackStream
from ._loading.streams.stream import BucketStream as BucketStream
from ._nn.layers.run import run_layers as run_layers
from ._nn.losses.masked import masked_loss as masked_loss
from ._nn.losses.unbiased import UnbiasedLoss as UnbiasedLoss
from ._nn.pooling import last_step as last_step
from ._nn.pooling import masked_max as masked_max
from ._nn.pooling import masked_mean as masked_mean
from ._nn.pooling import masked_softmax as masked_softmax
from ._nn.rnn.modules import speed_up_rnns as speed_up_rnns
from ._nn.rnn.run import run_rnn as run_rnn
from ._plan.labels import balanced_weights as balanced_weights
from ._plan.planning import plan_batches as plan_batches
from ._plan.result import BatchPlan as BatchPlan
from ._samples.scan.scan import scan_lengths as scan_lengths
from ._samples.windows.dataset import Windows as Windows

__version__: str
