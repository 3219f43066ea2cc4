"""Whether torch's threads have cores of their own."""

from time import perf_counter

import numpy as np
import torch

_THREADED = 2**17  # floats, enough for torch to share an operation among threads
_WAIT = 1e-3  # seconds; on free cores, that operation takes a fifth of this at most
_SECONDS = 0.2
_MOST_OPERATIONS = 20_000


def threads_wait() -> bool:
    """A taken core slows every step alike, so the steps' own timings may not show it."""
    if torch.get_num_threads() == 1:
        return False
    values = torch.zeros(_THREADED, device="cpu")
    times = [perf_counter()]
    while times[-1] - times[0] < _SECONDS and len(times) < _MOST_OPERATIONS:
        values.add_(1)
        times.append(perf_counter())
    seconds = np.diff(times)
    return bool(seconds[seconds > _WAIT].sum() > seconds.sum() / 3)
