"""The plain cell with tanh, with the arguments of lstm.py. It records the old h and the new."""

from seqbatch._kernels.code.jit import inlined
from seqbatch._kernels.code.vector import load, store
from seqbatch._nn.rnn.native.kernel.activations import tanh


@inlined
def forward(from_x: int, from_h: int, size: int, h: int, c: int, record: int, slot: int) -> None:
    new = tanh(load(from_x) + load(from_h))
    store(record, load(h))
    store(record + slot, new)
    store(h, new)


@inlined
def backward(to_x: int, to_h: int, size: int, h: int, c: int, record: int, slot: int) -> None:
    new = load(record + slot)
    store(to_x, load(h) * (1 - new * new))
    store(h, 0)
