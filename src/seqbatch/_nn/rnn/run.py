"""`run_rnn`: what each sequence would give if it were run alone."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqbatch._arguments import one_of
from seqbatch._collate.padded import Padded
from seqbatch._collate.steps import Steps, right_padded, zero_padding
from seqbatch._nn.rnn import dense, packed
from seqbatch._nn.rnn.choose import is_plain, prefers_dense
from seqbatch._nn.rnn.route import Call, Route, State

ROUTES: dict[str, Route] = {"dense": dense, "packed": packed}


def run_rnn(
    rnn: nn.RNNBase,
    padded: Padded,
    state: Tensor | tuple[Tensor, Tensor] | None = None,
    *,
    route: Literal["auto", "packed", "dense"] = "auto",
) -> tuple[Padded, Any]:
    """Run an `nn.LSTM`, `GRU` or `RNN` over a batch, as if each sequence were alone.

    Returns the outputs, (B, T, directions × size) with zeros in the padding whatever the module's
    `batch_first`, and the final state in the module's layout. An empty row keeps its initial
    state. Both routes give the same values and gradients; "auto" takes the faster.

    >>> batch = Padded.from_lengths(torch.randn(2, 5, 3), [5, 2])
    >>> output, (h, c) = run_rnn(nn.LSTM(3, 4), batch)
    >>> tuple(output.data.shape), torch.equal(h[0, 1], output.data[1, 1])
    ((2, 5, 4), True)
    """
    one_of("route", route, ("auto", "packed", "dense"))
    steps = right_padded(padded, "run_rnn")
    _check_module(rnn, steps.data)
    start = _initial_state(rnn, steps.data, state)
    if len(steps.lengths) and steps.lengths.all():
        output, final = _run(rnn, steps, start, state is None, route)
    else:
        output, final = _run_with_empty_rows(rnn, steps, start, state is None, route)
    result = Padded(steps.put_back(output), padded.lengths, padded.mask.flatten(1))
    return result, final if rnn.mode == "LSTM" else final[0]


def _check_module(rnn: Any, data: Tensor) -> None:
    if not isinstance(rnn, nn.RNNBase):
        raise TypeError(
            f"rnn must be an nn.LSTM, nn.GRU or nn.RNN, but is a {type(rnn).__name__}. Call "
            "run_rnn inside your model's forward, on the recurrent layer itself."
        )
    if not is_plain(rnn):
        return  # its forward may take other input
    if data.ndim != 3 or data.shape[2] != rnn.input_size:
        raise ValueError(
            f"The module needs data of shape (B, T, {rnn.input_size}), but got "
            f"{tuple(data.shape)}. Embed tokens first, with "
            "padded.with_data(embedding(padded.data))."
        )
    dtype = next(rnn.parameters()).dtype
    if data.dtype != dtype and not torch.is_autocast_enabled(data.device.type):
        raise ValueError(
            f"The data is {data.dtype} and the module's weights are {dtype}. Convert the field "
            f"with Pad(dtype={dtype})."
        )


def _initial_state(rnn: nn.RNNBase, data: Tensor, state: Any) -> State:
    sizes = [rnn.proj_size or rnn.hidden_size] + [rnn.hidden_size] * (rnn.mode == "LSTM")
    shapes = [(rnn.num_layers * (1 + rnn.bidirectional), len(data), size) for size in sizes]
    if state is None:
        return tuple(data.new_zeros(shape) for shape in shapes)
    parts = tuple(state) if isinstance(state, tuple | list) else (state,)
    found = [tuple(getattr(part, "shape", ())) for part in parts]
    if found != shapes:
        raise ValueError(
            f"state must be {'(h, c)' if len(shapes) == 2 else 'h'} of shape "
            f"{' and '.join(map(str, shapes))}, that is (layers × directions, B, size), but has "
            f"shape {' and '.join(map(str, found))}."
        )
    return parts


def _run(
    rnn: nn.RNNBase, steps: Steps, state: State, fresh: bool, route: str
) -> tuple[Tensor, State]:
    width, longest = steps.data.shape[1], int(steps.lengths.max())
    if longest < width:
        steps = Steps(steps.data[:, :longest], steps.lengths, steps.mask[:, :longest], None)
    call = Call(rnn, steps.data, steps.lengths, None if fresh else state, is_plain(rnn))
    if route == "auto":
        route = "dense" if prefers_dense(rnn, steps.data, steps.lengths) else "packed"
    if reason := ROUTES[route].why_not(call):
        raise ValueError(f'route="{route}" {reason}. Use route="auto".')
    if ROUTES[route].COMPUTES_PADDING:
        call = replace(call, data=zero_padding(steps.data, steps.mask))
    output, final = ROUTES[route].run(call)
    return (
        functional.pad(output, (0, 0, 0, width - longest)) if longest < width else output
    ), final


def _run_with_empty_rows(
    rnn: nn.RNNBase, steps: Steps, state: State, fresh: bool, route: str
) -> tuple[Tensor, State]:
    rows = steps.lengths.nonzero()[:, 0]
    if not len(rows):
        # Zeros on the graph, so that backward works and DDP finds a gradient for every weight.
        zero = sum(part.flatten()[:0].sum() for part in (steps.data, *rnn.parameters()))
        size = (rnn.proj_size or rnn.hidden_size) * (1 + rnn.bidirectional)
        return steps.data.new_zeros(*steps.data.shape[:2], size) + zero, tuple(
            p + zero for p in state
        )
    lengths, rows = steps.lengths[rows], rows.to(steps.data.device)
    real = Steps(steps.data[rows], lengths, steps.mask[rows], None)
    output, final = _run(rnn, real, tuple(part[:, rows] for part in state), fresh, route)
    whole = output.new_zeros(len(steps.data), *output.shape[1:]).index_copy(0, rows, output)
    pairs = zip(state, final, strict=True)
    return whole, tuple(old.to(new.dtype).index_copy(1, rows, new) for old, new in pairs)
