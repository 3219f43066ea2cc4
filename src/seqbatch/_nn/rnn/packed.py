"""The packed route: the module's own code, on a `PackedSequence`."""

from dataclasses import replace

from torch import Tensor

from seqbatch._batch.padded.capture import is_exporting, is_tracing
from seqbatch._batch.padded.packing import pack_rows, pad_rows
from seqbatch._batch.padded.transfer import move
from seqbatch._nn.rnn.route import Call, State

COMPUTES_PADDING = False


def why_not(call: Call) -> str | None:
    if is_exporting():
        return "cannot be exported, as the shape of a PackedSequence depends on its lengths"
    return None


def run(call: Call) -> tuple[Tensor, State]:
    if not is_tracing() and call.lengths.all():
        return _run_filled(call)
    # A PackedSequence cannot hold an empty row.
    rows = call.lengths.nonzero()[:, 0]
    lengths = call.lengths[rows]
    rows = move(rows, call.data.device)
    state = call.state and tuple(part[:, rows] for part in call.state)
    output, final = _run_filled(replace(call, data=call.data[rows], lengths=lengths, state=state))
    whole = output.new_zeros(call.data.shape[0], *output.shape[1:]).index_copy(0, rows, output)
    pairs = zip(call.initial_state(), final, strict=True)
    return whole, tuple(old.to(new.dtype).index_copy(1, rows, new) for old, new in pairs)


def _run_filled(call: Call) -> tuple[Tensor, State]:
    packed, final = call.run_module(pack_rows(call.data, call.lengths))
    return pad_rows(packed, call.data.shape[1])[0], final
