"""Put a cell into the loop of the forward or the backward pass."""

import importlib
from collections.abc import Callable

from seqbatch._kernels.code.worker import flushing_tiny_numbers
from seqbatch._nn.rnn.native.job import Job


def build(mode: str, direction: str) -> Callable[[Job], None]:
    """`mode` is the module's, and `direction` is "forward" or "backward"."""
    cell = getattr(importlib.import_module(f"{__package__}.{mode.lower()}"), direction)
    run = importlib.import_module(f"{__package__}.{direction}").build(cell)
    # Vanishing gradients pass through tiny numbers.
    return flushing_tiny_numbers(run)
