"""A few rows times a weight, or its transpose. Each product reads the weight once, in order."""

from seqbatch._kernels.arrays import WIDEST
from seqbatch._kernels.code.jit import Matrix, compiled, inlined
from seqbatch._kernels.code.matrix import by_rows
from seqbatch._kernels.code.memory import fill_row
from seqbatch._kernels.code.vector import WIDTH
from seqbatch._nn.rnn.steps.kernel.tiles import OUTPUTS, PANEL, STREAMS, backward_tile, forward_tile

_DEPTH = 48  # the weight's rows that the backward product reads side by side

_forward_four, _forward_two, _forward_one = map(forward_tile, (4, 2, 1))
_backward_six, _backward_four, _backward_two, _backward_one = map(backward_tile, (6, 4, 2, 1))


@inlined
def _from(matrix: Matrix, row: int, column: int) -> Matrix:
    return by_rows(matrix[0] + row * matrix[1] + column, matrix[1])


@compiled
def forward(
    y: Matrix, x: int, weight: int, bias: int, rows: int, inputs: int, outputs: int
) -> None:
    """`y = x @ weight.T + bias`."""
    stream = OUTPUTS * inputs // STREAMS
    pace = min(OUTPUTS * WIDTH // STREAMS // -(-rows // 4), WIDEST)
    for first in range(0, outputs, OUTPUTS):
        output = min(first, outputs - OUTPUTS)  # the last tile overlaps the one before it
        lines = by_rows(weight + output * inputs, inputs)
        start = bias + output if bias else 0
        row = 0
        while row < rows:
            factors = by_rows(x + row * inputs, inputs)
            ahead = (lines[0] + OUTPUTS * inputs + row * stream // rows, stream, pace)
            if row + 4 <= rows:
                _forward_four(_from(y, row, output), factors, lines, start, ahead, inputs)
                row += 4
            elif row + 2 <= rows:
                _forward_two(_from(y, row, output), factors, lines, start, ahead, inputs)
                row += 2
            else:
                _forward_one(_from(y, row, output), factors, lines, start, ahead, inputs)
                row += 1


@compiled
def _add_block(x: Matrix, y: Matrix, weight: int, rows: int, inputs: int, outputs: int) -> None:
    stream = outputs * inputs // STREAMS
    pace = min(-(-PANEL // STREAMS // -(-rows // 6)), WIDEST)
    for column in range(0, inputs, PANEL):
        lines = by_rows(weight + column, inputs)
        later = weight + outputs * inputs + column * outputs // STREAMS
        row = 0
        while row < rows:
            sums = _from(x, row, column)
            ahead = (later, stream, pace)
            later += pace * outputs
            if row + 6 <= rows and row + 8 != rows:  # two fours are faster than a six and a two
                _backward_six(sums, _from(y, row, 0), lines, ahead, outputs)
                row += 6
            elif row + 4 <= rows:
                _backward_four(sums, _from(y, row, 0), lines, ahead, outputs)
                row += 4
            elif row + 2 <= rows:
                _backward_two(sums, _from(y, row, 0), lines, ahead, outputs)
                row += 2
            else:
                _backward_one(sums, _from(y, row, 0), lines, ahead, outputs)
                row += 1


@compiled
def backward(x: Matrix, y: Matrix, weight: int, rows: int, inputs: int, outputs: int) -> None:
    """`x += y @ weight`, where `x` has padded rows, and a spare one."""
    # A tile may read past the end of a row of the weight, so the last row is then a padded copy.
    last = outputs - 1 if inputs % PANEL else outputs
    for first in range(0, last, _DEPTH):
        count = min(last - first, _DEPTH)
        _add_block(x, _from(y, 0, first), weight + first * inputs, rows, inputs, count)
    if last < outputs:
        spare = _from(x, rows, 0)[0]
        fill_row(spare, weight + last * inputs, inputs)
        _add_block(x, _from(y, 0, last), spare, rows, inputs, 1)
