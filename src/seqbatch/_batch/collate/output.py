"""The form in which a collator hands over its padded fields."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqbatch._base.arguments import require_bool, require_choice
from seqbatch._batch.padded.packing import pack
from seqbatch._batch.padded.padded import Padded, time_first


@dataclass(frozen=True)
class Output:
    kind: str = "padded"
    batch_first: bool = True

    def convert(self, padded: Padded) -> Padded | Tensor | PackedSequence:
        if self.kind == "padded":
            return padded
        if self.kind == "packed":
            time_first(padded, 'output="packed"')
            return pack(padded)
        if self.batch_first:
            return padded.data
        return time_first(padded, "batch_first=False")[0].transpose(0, 1).contiguous()


def make_output(kind: Any, batch_first: Any) -> Output:
    output = Output(
        require_choice("output", kind, ("padded", "tensor", "packed")),
        require_bool("batch_first", batch_first),
    )
    if not output.batch_first and output.kind != "tensor":
        raise ValueError(
            f'batch_first=False needs output="tensor", but output is "{kind}". A Padded is always '
            "batch first, and any nn.LSTM takes a PackedSequence as it is."
        )
    return output
