"""Put a model in the modes that a trial run needs, and leave it as it was found."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from seqbatch._base.random_state import generators_as_found
from seqbatch._frameworks.torch import own_buffers
from seqbatch._nn.precision import full_precision

Mode = Callable[[nn.Module], None]

_DROPOUT = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout),
    *(nn.FeatureAlphaDropout, nn.RNNBase, nn.MultiheadAttention, nn.RReLU),
)


@contextmanager
def modes_as_found(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        yield


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """Run without gradients or TF32, then restore the model's modes and every random state."""
    with modes_as_found(model), generators_as_found(model), torch.no_grad(), full_precision():
        yield


@contextmanager
def on_copied_buffers(model: nn.Module) -> Iterator[None]:
    """Run on copies of the model's buffers, so that its running statistics stay as they are."""
    own = {module: dict(own_buffers(module)) for module in model.modules()}
    try:
        for module, buffers in own.items():
            own_buffers(module).update({n: b.clone() for n, b in buffers.items() if b is not None})
        yield
    finally:
        for module, buffers in own.items():
            own_buffers(module).update(buffers)


def evaluate(model: nn.Module) -> None:
    model.eval()


def train_without_dropout(model: nn.Module) -> None:
    for module in model.train().modules():
        if isinstance(module, _DROPOUT):
            module.training = False


def train_only_batch_norm(model: nn.Module) -> None:
    for module in model.eval().modules():
        module.training = hasattr(module, "running_mean")
