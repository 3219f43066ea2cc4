"""The small models that `seqbatch bench` trains, and its timing of the usual recipe against ours.

Each model learns to reconstruct whatever sequences it is given.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._batch.padded.padded import Padded, time_first
from seqbatch._diagnose.bench.advice import threads_wait
from seqbatch._diagnose.bench.benchmark import estimate_of
from seqbatch._diagnose.bench.result import Result
from seqbatch._diagnose.bench.timing import RowTimer, Runner, measure
from seqbatch._kernels.host import why_no_numba
from seqbatch._nn.losses.masked import masked_loss
from seqbatch._nn.rnn.choose import NOT_NATIVE
from seqbatch._nn.rnn.run import run_padded
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import PlanOptions
from seqbatch._plan.planner import make_planner

_DESCRIPTIONS = {
    "lstm": "a BiLSTM(64)",
    "gru": "a BiGRU(64)",
    "transformer": "a 2-layer Transformer(64)",
}
_WIDTH = 64
_WAITING = (
    "Note: torch's threads are waiting for cores, which can inflate the gain below many times over."
    "\nStop other programs, or lower OMP_NUM_THREADS."
)


class _Model(nn.Module):
    def __init__(self, kind: str, features: int, route: str) -> None:
        super().__init__()
        self.route = route
        self.body: nn.Module
        if kind == "transformer":
            layer = nn.TransformerEncoderLayer(_WIDTH, 4, 2 * _WIDTH, dropout=0, batch_first=True)
            self.embed = nn.Linear(features, _WIDTH)
            self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        else:
            recurrent = nn.LSTM if kind == "lstm" else nn.GRU
            self.body = recurrent(features, _WIDTH, bidirectional=True)
        self.head = nn.Linear(_WIDTH * (1 if kind == "transformer" else 2), features)

    def forward(self, batch: Padded) -> Tensor:
        if isinstance(self.body, nn.RNNBase):
            hidden = run_padded(self.body, batch, None, self.route, True)[0].data
        else:
            ignored = batch.padding_mask
            ignored[:, 0] = False  # attention over an empty row is NaN
            hidden = self.body(self.embed(batch.data), src_key_padding_mask=ignored)
        output: Tensor = self.head(hidden)
        return output


class Training:
    """A training step on a `Padded` or a tuple of them, with one model for each."""

    def __init__(self, kind: str, device: torch.device, route: str | None = None) -> None:
        self.kind = kind
        self.is_recurrent_on_cpu = kind != "transformer" and device.type == "cpu"
        self._device = device
        # It stands in for the user's model, which pays for padding. The native route does not.
        self._route = route or NOT_NATIVE
        self._models: dict[int, tuple[_Model, torch.optim.Optimizer]] = {}

    def __str__(self) -> str:
        return f"{_DESCRIPTIONS[self.kind]} on {self._device}"

    def __call__(self, batch: Any) -> None:
        for place, field in enumerate([batch] if isinstance(batch, Padded) else batch):
            if field.lengths.any():
                self._train(place, field.to(self._device))

    def _train(self, place: int, field: Padded) -> None:
        data, mask = time_first(field, "seqbatch bench")
        # Bounded, so that raw features or token ids cannot make the weights diverge.
        inputs = Padded(data.reshape(*mask.shape, -1).float().tanh(), field.lengths, mask)
        if place not in self._models:
            model = _Model(self.kind, inputs.data.shape[2], self._route).to(self._device)
            self._models[place] = model, torch.optim.Adam(model.parameters())
        model, optimizer = self._models[place]
        optimizer.zero_grad()
        masked_loss(nn.functional.mse_loss, model(inputs), inputs).backward()
        optimizer.step()


def closing_line(
    result: Result, options: PlanOptions, model: str, seconds: float, runner: Callable[..., Runner]
) -> str:
    """The gain over the usual recipe. `runner(step)` loads the data that gave `result`."""
    has_kernel = why_no_numba() is None
    compiling = " The kernel is compiled at its first use." if has_kernel else ""
    print(f"Timing the usual recipe against the recommended row.{compiling}")
    planner = make_planner(as_lengths(result.lengths), options)
    cpu = torch.device("cpu")
    timers = [
        RowTimer(planner, result.samples, runner(Training(model, cpu, "packed"))),
        RowTimer(planner, result.recommended.bucket_size, runner(Training(model, cpu, "auto"))),
    ]
    measure(timers, seconds)
    if any(timer.out_of_memory for timer in timers):
        return "The usual recipe (shuffled and packed) could not be timed, for lack of memory."
    usual, ours = (timer.mean_count / estimate_of([timer]).seconds[0] for timer in timers)
    kernel = "with the native kernel" if has_kernel else "without the `native` extra"
    line = (
        f"Shuffled and packed: {usual:,.0f} samples/s. "
        f"Recommended, {kernel}: {ours:,.0f} samples/s, {ours / usual:.1f}x as fast."
    )
    return f"{_WAITING}\n{line}" if threads_wait() else line
