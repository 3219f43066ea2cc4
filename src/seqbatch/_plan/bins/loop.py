"""The loop that fills bins. Python runs it as it is, and Numba compiles it for the kernel."""

from bisect import bisect_right
from typing import Any, NamedTuple


class Job(NamedTuple):
    """The arguments of `fill_bins`. Addresses count floats."""

    values_count: int
    shuffled_count: int
    values: int  # float64
    limits: int  # float64: the budget and the reserve
    shuffled: int  # int64
    below: int  # int32, as are the next two
    taken: int
    sizes: int


def fill_bins(
    values: Any, budget: float, shuffled: Any, reserve: float, below: Any, taken: Any, sizes: Any
) -> None:
    """Writes the ranks in bin order to `taken`, and each bin's count to `sizes`.

    `below` is a union-find table that starts as 0, 1, 2 and so on. `below[rank + 1]` leads to the
    nearest unused rank at or under `rank`, plus one; 0 is none.
    """

    def longest_within(slot: int) -> int:
        while below[slot] != slot:
            below[slot] = below[below[slot]]
            slot = below[slot]
        return slot - 1

    count = 0
    turn = 0  # the first unused place in `shuffled`
    bins = 0
    while count < len(values):
        first = count
        rank = longest_within(len(values))
        room = budget
        is_random = True
        while rank >= 0:
            taken[count] = rank
            below[rank + 1] = rank
            count += 1
            room -= values[rank]
            while turn < len(shuffled) and below[shuffled[turn] + 1] != shuffled[turn] + 1:
                turn += 1
            if turn == len(shuffled) or values[shuffled[turn]] > room - reserve:
                is_random = False
            rank = shuffled[turn] if is_random else longest_within(bisect_right(values, room))
        sizes[bins] = count - first
        bins += 1
