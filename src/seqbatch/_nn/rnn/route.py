"""The contract between `run_rnn` and its routes, which are the modules beside this one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from torch import Tensor, nn

State = tuple[Tensor, ...]  # (h,) or (h, c), each (layers × directions, B, size)


@dataclass(frozen=True)
class Call:
    """A module, and what it is to run on."""

    rnn: nn.RNNBase
    data: Tensor  # (B, T, F), padded on the right
    lengths: Tensor  # (B,), on the CPU; some may be 0, but not all
    state: State | None  # None for zeros
    plain: bool  # calling the module would do nothing but what torch's own `forward` does

    @property
    def directions(self) -> int:
        return 1 + self.rnn.bidirectional

    @cached_property
    def weights(self) -> list[list[Tensor]]:
        """For each layer and direction, in torch's order. Read by name, as torch does."""
        rnn = self.rnn
        names = ["weight_ih", "weight_hh"]
        names += ["bias_ih", "bias_hh"] * bool(rnn.bias) + ["weight_hr"] * bool(rnn.proj_size)
        return [
            [getattr(rnn, f"{name}_l{layer}{suffix}") for name in names]
            for layer in range(rnn.num_layers)
            for suffix in ("", "_reverse")[: self.directions]
        ]

    def state_shapes(self) -> list[tuple[int, int, int]]:
        rnn = self.rnn
        sizes = [rnn.proj_size or rnn.hidden_size] + [rnn.hidden_size] * (rnn.mode == "LSTM")
        return [(rnn.num_layers * self.directions, self.lengths.shape[0], size) for size in sizes]

    def initial_state(self) -> State:
        return self.state or tuple(self.data.new_zeros(shape) for shape in self.state_shapes())


class Route(Protocol):
    # If so, the caller zeroes the padding of the input and of the output. Any other route never
    # reads the padding, and leaves zeros there.
    COMPUTES_PADDING: bool

    def why_not(self, call: Call) -> str | None:
        """The end of a sentence that says why this route cannot take the call, if it cannot."""

    def run(self, call: Call) -> tuple[Tensor, State]:
        """The output, (B, T, directions × size), and the final state."""
