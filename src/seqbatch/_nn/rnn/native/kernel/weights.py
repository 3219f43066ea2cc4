"""The forward pass's products with a weight, which is packed only where that pays."""

from seqbatch._kernels.code.jit import Matrix, compiled, inlined
from seqbatch._kernels.code.matrix import by_rows
from seqbatch._kernels.code.vector import WIDTH, load, store
from seqbatch._nn.rnn.native.kernel.product import PANEL, multiply, pack_transposed
from seqbatch._nn.rnn.native.kernel.tile import dot_products

_STRIP = 128  # columns


@inlined
def prepare(panels: int, weight: int, depth: int, columns: int) -> Matrix:
    """A (columns, depth) weight, packed into `panels` if there are any."""
    return pack_transposed(panels, weight, depth, columns) if panels else by_rows(weight, depth)


@compiled
def apply(
    result: Matrix,
    bias: int,
    left: Matrix,
    weight: Matrix,
    rows: int,
    depth: int,
    columns: int,
    backwards: bool,
) -> None:
    """`result = bias + left @ weight.T`, for a prepared weight, a strip of columns at a time.

    A step that goes `backwards` begins with the strips that the last step has left in the cache.
    """
    last = (columns - 1) // _STRIP * _STRIP
    for done in range(0, columns, _STRIP):
        first = last - done if backwards else done
        count = min(columns - first, _STRIP)
        if weight[2] != 1:
            strip = weight[0] + first * depth, PANEL, weight[2]
            target = by_rows(result[0] + first, result[1])
            multiply(target, by_rows(bias + first, 0), left, strip, rows, depth, count)
            continue
        for start in range(first, first + count, WIDTH):
            column = min(start, columns - WIDTH)  # a weight has no padding to read
            lines = by_rows(weight[0] + column * depth, depth)
            for row in range(rows):
                sums = dot_products(by_rows(left[0] + row * left[1], 0), lines, depth)
                store(result[0] + row * result[1] + column, load(bias + column) + sums)
