"""The result of `check_padding`."""

from dataclasses import dataclass

from torch import nn

from seqbatch._base.messages import printable
from seqbatch._base.pickling import Pickled

_BY_RUN_LAYERS = "In the code that calls it, write:\n    run_layers(layer, padded)"


@dataclass(frozen=True, repr=False)
class PaddingReport(Pickled):
    module: str | None  # the dotted name of the one at fault; "" is the model itself
    difference: float  # the largest in the model's output
    _kind: str = ""
    _fix: str = ""
    _in_training: bool = False
    _why_untrained: str = ""
    _uncompared: tuple[str, ...] = ()  # each output that shows nothing, and why

    @property
    def ok(self) -> bool:
        """Whether every part of the check could run, and found no leak."""
        return self.module is None and self.complete

    @property
    def complete(self) -> bool:
        """Whether every part of the check could run."""
        return not self._omissions()

    def _omissions(self) -> list[str]:
        lines = [f"Part of the result was not checked: {why}." for why in self._uncompared]
        if self._why_untrained:
            lines.append(
                f"Training mode, and so batch norm, was not checked: {self._why_untrained}."
            )
        return [printable(line) for line in lines]

    def __repr__(self) -> str:
        if self.module is None:
            verdict = "No leak" if self.complete else "No leak in what could be checked"
            found = (
                f"{verdict}: outputs differ by at most {self.difference:.2g}, which is rounding."
            )
            return "\n".join([found, *self._omissions()])
        where = f"module {printable(repr(self.module))}" if self.module else "the model's own code"
        when = "In training mode, the width of a batch" if self._in_training else "Batching"
        return (
            f"{when} changes a sample's output by up to {self.difference:.2g}.\n"
            f"The leak starts in {where} ({printable(self._kind)}).\n{self._fix}"
        )


def fix_for(module: nn.Module) -> str:
    """For a model that `run_layers` cannot call as a whole, such as one that takes a `Padded`."""
    name = type(module).__name__
    if isinstance(module, nn.RNNBase):
        order = "" if module.batch_first else "It has batch_first=False, so it takes time first. "
        return f"{order}In the code that calls it, write:\n    run_rnn(layer, padded)"
    if "Attention" in name or isinstance(module, nn.TransformerEncoderLayer):
        return "Give it a mask, as in:\n    key_padding_mask=padded.padding_mask"
    if "Norm" in name and "Layer" not in name:
        return f"Its statistics include the padding. {_BY_RUN_LAYERS}"
    if name.startswith(("Conv", "MaxPool", "AvgPool")):
        return f"Its window reaches into the padding. {_BY_RUN_LAYERS}"
    return (
        "Look there for an operation that works across time. Pool with masked_mean, masked_max or "
        "last_step, or put that code in a module that takes plain tensors, and write:\n"
        "    run_layers(layer, padded)"
    )
