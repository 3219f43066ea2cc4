"""The result of `check_padding`."""

from dataclasses import dataclass

from torch import nn

from seqbatch._messages import printable
from seqbatch._pickling.base import Pickled


@dataclass(frozen=True, repr=False)
class PaddingReport(Pickled):
    module: str | None  # the dotted name of the one at fault; "" is the model itself
    difference: float  # the largest in the model's output
    _kind: str
    _fix: str
    _in_training: bool
    _why_untrained: str

    @property
    def ok(self) -> bool:
        return self.module is None

    def __repr__(self) -> str:
        if self.module is None:
            found = f"No leak: outputs differ by at most {self.difference:.2g}, which is rounding."
            why = printable(self._why_untrained)
            return found + f"\nTraining mode, and so batch norm, was not checked: {why}." * bool(
                why
            )
        where = f"module {printable(repr(self.module))}" if self.module else "the model's own code"
        when = "In training mode, the width of a batch" if self._in_training else "Batching"
        return (
            f"{when} changes a sample's output by up to {self.difference:.2g}.\n"
            f"The leak starts in {where} ({printable(self._kind)}).\n{self._fix}"
        )


def fix_for(module: nn.Module) -> str:
    name = type(module).__name__
    if isinstance(module, nn.RNNBase):
        layout = "It takes time first, so it may be reading samples as steps. "
        return layout * (not module.batch_first) + "Run it with run_rnn(rnn, padded)."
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
