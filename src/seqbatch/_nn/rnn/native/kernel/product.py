"""The one matrix product, and the packing of weights for it.

A matrix is (address, floats to the next row, floats to the next column). On the right of a
product, a column means a panel: two vectors side by side. Packed weights lie panel by panel, so
that a tile reads them in order. Results are written in whole vectors, so their rows are padded.
"""

from seqbatch._kernels.code.jit import Matrix, compiled, inlined
from seqbatch._kernels.code.matrix import by_rows, transpose_square
from seqbatch._kernels.code.memory import fill_row, read_float, write_float
from seqbatch._kernels.code.vector import WIDTH, load, store
from seqbatch._nn.rnn.native.kernel.tile import WIDE_ROWS, dot_products, tile

PANEL = 2 * WIDTH
ZERO = (0, 0, 0)  # its address stays 0 wherever a tile begins

# A panel of this depth fits in the first cache, and this many rows beside it in the second.
_DEPTH = 256
_ROWS = 96
_STRIP = 256  # columns


@inlined
def by_columns(address: int, stride: int) -> Matrix:
    return address, 1, stride


@inlined
def by_panels(address: int, stride: int) -> Matrix:
    """Padded rows as they lie, for the right side."""
    return address, stride, PANEL


@inlined
def _from(matrix: Matrix, row: int, column: int) -> Matrix:
    address, down, across = matrix
    return address + row * down + column * across, down, across


@inlined
def _vectors(rows: int, columns: int) -> int:
    """The width of the next tiles. The wider they are, the fewer loads each product needs."""
    if columns > 3 * WIDTH and min(rows, 6) <= WIDE_ROWS:
        return 4
    return 2 if columns > WIDTH else 1


@compiled
def multiply(
    result: Matrix, start: Matrix, left: Matrix, right: Matrix, rows: int, depth: int, columns: int
) -> None:
    """`result = start + left @ right`. `start` is ZERO, a bias of row stride 0, or `result`."""
    for deep in range(0, depth, _DEPTH):
        for top in range(0, rows, _ROWS):
            bottom = min(top + _ROWS, rows)
            column = 0
            while column < columns:
                vectors = _vectors(bottom - top, columns - column)
                row = top
                while row < bottom:
                    # One or two rows take nearly as long as four, so it leaves none over.
                    most = 4 if vectors > 1 and 6 < bottom - row < 9 else bottom - row
                    row += tile(
                        _from(result, row, column),
                        _from(result if deep else start, row, column),
                        _from(left, row, deep),
                        _from(right, deep, column // PANEL),
                        most,
                        min(depth - deep, _DEPTH),
                        vectors,
                    )
                column += vectors * WIDTH


@compiled
def pack(target: int, weight: int, depth: int, columns: int) -> Matrix:
    """A (depth, columns) weight as the right side of a product."""
    for top in range(0, depth, WIDTH):
        for column in range(0, columns, PANEL):
            for row in range(top, min(top + WIDTH, depth)):
                source = weight + row * columns + column
                count = min(columns - column, PANEL)
                fill_row(target + column * depth + row * PANEL, source, count)
    return target, PANEL, depth * PANEL


@compiled
def pack_transposed(target: int, weight: int, depth: int, columns: int) -> Matrix:
    """The transpose of a (columns, depth) weight as the right side of a product."""
    for column in range(0, columns, WIDTH):
        first = target + (column - column % PANEL) * depth + column % PANEL
        source = weight + column * depth
        count = min(columns - column, WIDTH)
        in_squares = depth - depth % WIDTH if count == WIDTH else 0
        for row in range(0, in_squares, WIDTH):
            transpose_square(by_rows(first + row * PANEL, PANEL), by_rows(source + row, depth))
        for row in range(in_squares, depth):
            for at in range(WIDTH):
                number = read_float(source + at * depth + row) if at < count else 0
                write_float(first + row * PANEL + at, number)
    return target, PANEL, depth * PANEL


@inlined
def prepare(panels: int, weight: int, depth: int, columns: int) -> Matrix:
    """A (columns, depth) weight for `linear`: packed into `panels`, or without any as it lies."""
    return pack_transposed(panels, weight, depth, columns) if panels else by_columns(weight, depth)


@compiled
def linear(
    out: Matrix, bias: int, x: Matrix, weight: Matrix, rows: int, depth: int, size: int, back: bool
) -> None:
    """`out = bias + x @ weight`, of `size` columns, for a prepared weight.

    If it goes `back`, it begins with the strips of columns that the last call left in the cache.
    """
    last = (size - 1) // _STRIP * _STRIP
    for done in range(0, size, _STRIP):
        first = last - done if back else done
        count = min(size - first, _STRIP)
        if weight[1] == PANEL:
            strip = _from(weight, 0, first // PANEL)
            multiply(_from(out, 0, first), by_rows(bias + first, 0), x, strip, rows, depth, count)
            continue
        for start in range(first, first + count, WIDTH):
            column = min(start, size - WIDTH)  # the weight has no padding to read
            for row in range(rows):
                sums = dot_products(_from(x, row, 0), _from(weight, 0, column), depth)
                store(_from(out, row, column)[0], load(bias + column) + sums)
