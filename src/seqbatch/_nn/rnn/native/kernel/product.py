"""The one matrix product, and the packing of weights for it.

A matrix is (address, floats to the next row, floats to the next column). On the right of a
product, a column means a panel: two vectors side by side. Packed weights lie panel by panel, so
that a tile reads them in order. Results are written in whole vectors, so their rows are padded.
"""

from seqbatch._kernels.code.jit import Matrix, compiled, inlined
from seqbatch._kernels.code.matrix import by_rows, transpose_square
from seqbatch._kernels.code.memory import fill_row, read_float, write_float
from seqbatch._kernels.code.vector import WIDTH
from seqbatch._nn.rnn.native.kernel.tile import make_tile

PANEL = 2 * WIDTH
ZERO = (0, 0, 0)  # its address stays 0 wherever a tile begins

# A panel of this depth stays in the first cache, and this many rows beside it in the second.
_DEPTH = 256
_ROWS = 96

# 6 × 2 sums, two vectors of the right side and a factor fill 15 of AVX2's 16 registers.
_six, _five, _four, _three, _two, _one = (make_tile(rows, 2) for rows in range(6, 0, -1))
_narrow_six = make_tile(6, 1)
_narrow_one = make_tile(1, 1)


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
def _multiply_panel(
    result: Matrix, start: Matrix, left: Matrix, right: Matrix, rows: int, depth: int, narrow: bool
) -> None:
    while rows:
        if narrow:
            count = 6 if rows >= 6 else 1
            if count == 6:
                _narrow_six(result, start, left, right, depth)
            else:
                _narrow_one(result, start, left, right, depth)
        else:
            count = 4 if 6 < rows < 9 else min(rows, 6)  # one or two rows take as long as four
            if count == 6:
                _six(result, start, left, right, depth)
            elif count == 5:
                _five(result, start, left, right, depth)
            elif count == 4:
                _four(result, start, left, right, depth)
            elif count == 3:
                _three(result, start, left, right, depth)
            elif count == 2:
                _two(result, start, left, right, depth)
            else:
                _one(result, start, left, right, depth)
        result = _from(result, count, 0)
        start = _from(start, count, 0)
        left = _from(left, count, 0)
        rows -= count


@compiled
def multiply(
    result: Matrix, start: Matrix, left: Matrix, right: Matrix, rows: int, depth: int, columns: int
) -> None:
    """`result = start + left @ right`. `start` is ZERO, a bias of row stride 0, or `result`."""
    for deep in range(0, depth, _DEPTH):
        for top in range(0, rows, _ROWS):
            for column in range(0, columns, PANEL):
                _multiply_panel(
                    _from(result, top, column),
                    _from(result if deep else start, top, column),
                    _from(left, top, deep),
                    _from(right, deep, column // PANEL),
                    min(rows - top, _ROWS),
                    min(depth - deep, _DEPTH),
                    columns - column <= WIDTH,
                )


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
