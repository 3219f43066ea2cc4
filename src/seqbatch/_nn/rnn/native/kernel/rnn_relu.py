"""The plain cell with ReLU, with the arguments of lstm.py. It records the old h and the new."""

from seqbatch._kernels.code.jit import inlined
from seqbatch._kernels.code.vector import load, store, where_at_most


@inlined
def forward(from_x: int, from_h: int, size: int, h: int, c: int, record: int, slot: int) -> None:
    total = load(from_x) + load(from_h)
    new = where_at_most(total, 0, 0, total)
    store(record, load(h))
    store(record + slot, new)
    store(h, new)


@inlined
def backward(to_x: int, to_h: int, size: int, h: int, c: int, record: int, slot: int) -> None:
    store(to_x, where_at_most(load(record + slot), 0, 0, load(h)))
    store(h, 0)
