"""The GRU cell, with the arguments of lstm.py. It records h, r, z, n and h's share of n."""

from seqbatch._kernels.code.jit import inlined
from seqbatch._kernels.code.vector import load, store
from seqbatch._nn.rnn.native.kernel.activations import sigmoid, tanh


@inlined
def forward(from_x: int, from_h: int, size: int, h: int, c: int, record: int, slot: int) -> None:
    r = sigmoid(load(from_x) + load(from_h))
    z = sigmoid(load(from_x + size) + load(from_h + size))
    old = load(h)
    share = load(from_h + 2 * size)
    n = tanh(load(from_x + 2 * size) + r * share)
    store(record, old)
    store(record + slot, r)
    store(record + 2 * slot, z)
    store(record + 3 * slot, n)
    store(record + 4 * slot, share)
    store(h, n + z * (old - n))


@inlined
def backward(to_x: int, to_h: int, size: int, h: int, c: int, record: int, slot: int) -> None:
    old = load(record)
    r = load(record + slot)
    z = load(record + 2 * slot)
    n = load(record + 3 * slot)
    share = load(record + 4 * slot)
    dh = load(h)
    dn = dh * (1 - z) * (1 - n * n)
    dr = dn * share * r * (1 - r)
    dz = dh * (old - n) * z * (1 - z)
    store(to_x, dr)
    store(to_h, dr)
    store(to_x + size, dz)
    store(to_h + size, dz)
    store(to_x + 2 * size, dn)
    store(to_h + 2 * size, dn * r)
    store(h, dh * z)
