"""The LSTM cell, for one vector of hidden units. It records h, c, i, f, g and o.

Every cell has these two functions. Their arguments are addresses, and the distances from one gate
to the next in the products (`size`) and in the record (`slot`). The first slot of a record is the
h that the step began with.
"""

from seqbatch._kernels.code.jit import inlined
from seqbatch._kernels.code.vector import load, store
from seqbatch._nn.rnn.native.kernel.activations import sigmoid, tanh


@inlined
def forward(from_x: int, from_h: int, size: int, h: int, c: int, record: int, slot: int) -> None:
    """Update the state in place, from the gates' two products."""
    i = sigmoid(load(from_x) + load(from_h))
    f = sigmoid(load(from_x + size) + load(from_h + size))
    g = tanh(load(from_x + 2 * size) + load(from_h + 2 * size))
    o = sigmoid(load(from_x + 3 * size) + load(from_h + 3 * size))
    old = load(c)
    store(record, load(h))
    store(record + slot, old)
    store(record + 2 * slot, i)
    store(record + 3 * slot, f)
    store(record + 4 * slot, g)
    store(record + 5 * slot, o)
    new = f * old + i * g
    store(c, new)
    store(h, o * tanh(new))


@inlined
def backward(to_x: int, to_h: int, size: int, h: int, c: int, record: int, slot: int) -> None:
    """From the state's gradient, give the products'. Leave what bypasses them in `h` and `c`.

    `to_h` is `to_x` for every cell but the GRU.
    """
    old = load(record + slot)
    i = load(record + 2 * slot)
    f = load(record + 3 * slot)
    g = load(record + 4 * slot)
    o = load(record + 5 * slot)
    squashed = tanh(f * old + i * g)
    dh = load(h)
    dc = load(c) + dh * o * (1 - squashed * squashed)
    store(to_x, dc * g * i * (1 - i))
    store(to_x + size, dc * old * f * (1 - f))
    store(to_x + 2 * size, dc * i * (1 - g * g))
    store(to_x + 3 * size, dh * squashed * o * (1 - o))
    store(c, dc * f)
    store(h, 0)
