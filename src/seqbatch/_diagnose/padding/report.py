"""The result of `check_padding`."""

from dataclasses import dataclass

from torch import nn

from seqbatch._base.messages import printable
from seqbatch._base.pickling import Pickled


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
        """Whether no leak was found."""
        return self.module is None

    @property
    def complete(self) -> bool:
        """Whether every part of the check could run. If not, `ok` is only about the others."""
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
    name = type(module).__name__
    if isinstance(module, nn.RNNBase):
        fix = "Run it with run_rnn(rnn, padded)."
        if module.batch_first:
            return fix
        return f"It takes time first, so it may be reading samples as steps. {fix}"
    if "Attention" in name or isinstance(module, nn.TransformerEncoderLayer):
        return "Give it a mask, such as key_padding_mask=padded.padding_mask."
    if "Norm" in name and "Layer" not in name:
        return "Its statistics include the padding. Run it with run_layers(layers, padded)."
    if name.startswith(("Conv", "MaxPool", "AvgPool")):
        return "Its window reaches into the padding. Run it with run_layers(layers, padded)."
    return (
        "Look there for what works across time. Use masked_mean, masked_max or last_step to pool, "
        "masked_softmax for attention, and run_layers for convolutions."
    )
