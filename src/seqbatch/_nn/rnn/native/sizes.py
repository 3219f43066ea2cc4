"""A layer's sizes on one batch: its cut into jobs, and the buffers that each job needs."""

from itertools import accumulate

import numpy as np

from seqbatch._batch.padded.order import StepOrder
from seqbatch._kernels.arrays import WIDEST, address_of, whole_vectors
from seqbatch._nn.rnn.native.job import RECORD_SLOTS, Job
from seqbatch._nn.rnn.route import GATES

_BLOCK = 96  # real steps that share one pass over the weights, where their order allows it
# The least that a group must have, as each goes through all of the weights.
_LEAST_ROWS = 2
_LEAST_STEPS = 32
_LEAST_PRODUCTS = 500_000  # fewer take less time than waking a thread
# Packing the weights pays once a job has more real steps than hidden / 8, or than 64.
_UNITS_FOR_A_STEP = 8
_MOST_UNPACKED_STEPS = 64


class Sizes:
    """Fixed in the forward pass. Both passes check every tensor against them."""

    def __init__(
        self, mode: str, inputs: int, hidden: int, directions: int, order: StepOrder, threads: int
    ) -> None:
        self.mode = mode
        self.directions = directions
        self.order = order
        self.inputs = inputs
        self.hidden = hidden
        self.columns = GATES[mode] * hidden
        self.state_shape = (directions, len(order.rows), hidden)

        steps = order.real_steps
        products = directions * steps * self.columns * (inputs + hidden)
        self.threads = threads if products >= _LEAST_PRODUCTS else 1
        most = min(int(order.batch_sizes[0]) // _LEAST_ROWS, steps // _LEAST_STEPS)
        groups = max(min(self.threads // directions, most), 1)
        self.groups = groups
        shares = [steps] if groups == 1 else order.steps_in_groups(groups)
        self._rows = -(-len(order.rows) // groups)
        self._block = max(self._rows, min(_BLOCK, shares[0]))
        self._packing_pays = shares[0] > min(hidden // _UNITS_FOR_A_STEP, _MOST_UNPACKED_STEPS)

        self.input_stride = _stride(inputs)
        self.state_stride = _stride(hidden)
        self.gate_stride = _stride(self.columns - hidden + whole_vectors(hidden))
        self.record_stride = _stride(RECORD_SLOTS[mode] * whole_vectors(hidden))
        # Where each job's records begin, and where the last one's end.
        self.records = [self.record_stride * n for n in accumulate([0, *shares * directions])]
        self.fields = self._fields()
        self.forward_buffers = self._forward_buffers()

    def _fields(self) -> dict[str, int]:
        """The fields that all of the layer's jobs share."""
        order = self.order
        rows = len(order.rows)
        steps = len(order.offsets)
        return Job._field_defaults | {
            "inputs": self.inputs,
            "hidden": self.hidden,
            "columns": self.columns,
            "groups": self.groups,
            "block": self._block,
            "output_stride": self.directions * self.hidden,
            "input_stride": self.input_stride,
            "state_stride": self.state_stride,
            "gate_stride": self.gate_stride,
            "record_stride": self.record_stride,
            "slot": whole_vectors(self.hidden),
            "rows": rows,
            "steps": steps,
            "order": address_of(order.rows, np.int64, rows),
            "counts": address_of(order.batch_sizes, np.int64, steps),
            "offsets": address_of(order.offsets, np.int64, steps),
            "spacing": order.spacing,
        }

    def _buffers(self) -> dict[str, int]:
        return {
            "block_data": self._block * self.input_stride,
            "input_gates": self._block * self.gate_stride,
            "h": self._rows * self.state_stride,
            "c": self._rows * self.state_stride,
        }

    def _forward_buffers(self) -> dict[str, int]:
        """The floats in each of a job's own buffers."""
        floats = self._buffers()
        floats["state_gates"] = self._rows * self.gate_stride
        floats["biases"] = 2 * self.gate_stride
        floats["one_record"] = self.record_stride  # for inference
        for name, depth in (("panels_ih", self.inputs), ("panels_hh", self.hidden)):
            # As it is stored, a weight must fill a vector both ways.
            if self._packing_pays or min(depth, self.columns) < WIDEST:
                floats[name] = _panels(depth, self.columns)
        return floats

    def backward_buffers(self, for_data: bool) -> dict[str, int]:
        """Only in a GRU do the gradients of the two products differ."""
        return {
            **self._buffers(),
            "panels_ih": _panels(self.columns, self.inputs) if for_data else 0,
            "panels_hh": _panels(self.columns, self.hidden),
            **({"state_gates": self._block * self.gate_stride} if self.mode == "GRU" else {}),
        }


def _stride(floats: int) -> int:
    """Rows that lie a power of two apart would all compete for the same few cache lines."""
    stride = whole_vectors(floats)
    return stride if stride % 128 else stride + WIDEST


def _panels(depth: int, columns: int) -> int:
    return depth * 2 * whole_vectors(-(-columns // 2))
