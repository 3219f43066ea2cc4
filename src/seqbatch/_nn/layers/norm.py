"""What both routes need to know of batch norm: its arguments, and whether it communicates."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional


class Norm(NamedTuple):
    """The arguments of batch norm or instance norm, in the order of the `functional` ones."""

    input: Any
    running_mean: Any = None
    running_var: Any = None
    weight: Any = None
    bias: Any = None
    training: bool = False  # whether it takes the statistics of the input
    momentum: float = 0.1
    eps: float = 1e-5

    def on(self, data: Tensor) -> Tensor:
        """Batch norm, of another input."""
        return functional.batch_norm(data, *self[1:])


_TORCHS_ORDER = ("input", "weight", "bias", "running_mean", "running_var", *Norm._fields[5:])


def norm_of(function: Any, args: Any, kwargs: dict[str, Any]) -> Norm:
    is_torchs = function is torch.batch_norm or function is torch.instance_norm
    order = _TORCHS_ORDER if is_torchs else Norm._fields
    given = {**dict(zip(order, args, strict=False)), **kwargs}
    if "use_input_stats" in given:
        given["training"] = given["use_input_stats"]
    return Norm(**{name: value for name, value in given.items() if name in order})


def shares_statistics(model: nn.Module) -> bool:
    """Whether a call of the model takes part in the collectives of a `SyncBatchNorm`."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    return any(isinstance(part, nn.SyncBatchNorm) and part.training for part in model.modules())
