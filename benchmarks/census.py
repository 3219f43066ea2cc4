"""Public models under `run_layers`: each one's leak, route, error and time.

It needs torchaudio, speechbrain and DanLing. Name the parts to run: exact, small, full or rows.
"""

import statistics
import sys
from functools import partial
from unittest import mock

import numpy as np
import torch
from danling import NestedTensor

from benchmarks.census_models import FULL_SIZE, MODELS
from benchmarks.harness import publish, race
from seqbatch import Padded, run_layers
from seqbatch._samples.structure import map_tensors

LONGEST = 100


def lengths_from(share, count=16, longest=LONGEST):
    return np.random.default_rng(0).integers(share * longest, longest + 1, count).tolist()


def floats_in(result):
    found = []
    map_tensors(result, found.append, (Padded,))
    return [one for one in found if one.data.is_floating_point()]


def loss_of(result):
    tensors = (one.data if isinstance(one, Padded) else one for one in floats_in(result))
    return sum(tensor.sin().sum() for tensor in tensors)


def plainly(model, *args):
    return model(*(one.data if isinstance(one, Padded) else one for one in args))


def row_of(value, row):
    return (value.unbind() if isinstance(value, Padded) else value)[row][None]


def relative_gap(found, expected):
    pairs = list(zip(found, expected, strict=True))
    return max((a - b).abs().max() for a, b in pairs) / max(b.abs().max() for _, b in pairs)


def exactness(make, arguments):
    """In evaluation mode, against each sample alone. The leak is that of the first result."""
    model = make().eval()
    args = arguments([30, 21, 48])
    try:
        with torch.no_grad():
            run_layers(model, *args, route="padded")
        route = "padded"
    except ValueError:
        route = "rows"
    alone = [model(*(row_of(one, row) for one in args)) for row in range(3)]
    result = run_layers(model, *args)
    found = [row_of(one, row) for row in range(3) for one in floats_in(result)]
    expected = [row_of(one, 0) for own in alone for one in floats_in(own)]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = (
        torch.autograd.grad(loss_of(some), weights, materialize_grads=True)
        for some in (result, alone)
    )
    leaking = floats_in(plainly(model, *args))[0].data[tuple(map(slice, expected[0].shape))]
    gaps = [relative_gap([leaking], expected[:1]), relative_gap(found, expected)]
    leak, *errors = (f"{gap:.0e}" for gap in (*gaps, relative_gap(*gradients)))
    return [leak, route, *errors, error_of_danling(model, args, floats_in(alone[0]))]


@torch.no_grad()
def error_of_danling(model, args, expected):
    """That of the first sample's first result, as for the leak."""
    nested = [NestedTensor(one.unbind()) if isinstance(one, Padded) else one for one in args]
    try:
        result = model(*nested)
    except (RuntimeError, ValueError):
        return "fails"
    first = result if isinstance(result, torch.Tensor) else result[0]
    wanted = row_of(expected[0], 0)[0]
    return (
        f"{relative_gap([first[0]], [wanted]):.0e}" if first[0].shape == wanted.shape else "fails"
    )


def step(run, model, args):
    model.zero_grad()
    loss_of(run(model, *args)).backward()


def ratios(make, arguments, run=run_layers, rounds=3, **sizes):
    """A training step's time over that of the plain call, for spread lengths and for a bucket."""
    model = make().train()
    found = []
    for share in (0.25, 0.9):
        args = arguments(lengths_from(share, **sizes))
        plain, ours = race(
            *(partial(step, way, model, args) for way in (plainly, run)), rounds=rounds
        )
        found.append(ours / plain)
    return found


def timed(models, thread_counts, **options):
    rows = {name: [] for name in models}
    for threads in thread_counts:
        torch.set_num_threads(threads)
        for name, entry in models.items():
            rows[name] += ratios(*entry, **options)
    torch.set_num_threads(1)
    return rows


def publish_times(table, rows):
    header = ["model", "spread", "bucketed", "spread, two threads", "bucketed, two threads"]
    lines = [[name, *(f"{ratio:.2f}×" for ratio in row)] for name, row in rows.items()]
    publish(table, header[: len(lines[0])], lines)


def exact():
    # x-vector adds noise to its statistics, even in evaluation mode.
    with mock.patch("speechbrain.nnet.pooling.StatisticsPooling._get_gauss_noise", return_value=0):
        rows = [[name, *exactness(*entry)] for name, entry in MODELS.items()]
    header = ["model", "leak", "route", "error in outputs", "in gradients", "DanLing's error"]
    publish("census", header, rows)


def small():
    rows = timed(MODELS, [1, 2], rounds=2)
    rows["**the median**"] = [statistics.median(some) for some in zip(*rows.values(), strict=True)]
    publish_times("census times", rows)


def full():
    run = partial(run_layers, route="rows")
    publish_times("full size", timed(FULL_SIZE, [1, 2], run=run, rounds=2, count=8, longest=200))


def rows():
    make, arguments = MODELS["Conformer (torchaudio)"]
    batches = (arguments(lengths_from(0.25, count, 40)) for count in (51, 512))
    few, many = race(*(partial(step, run_layers, make(), some) for some in batches), rounds=2)
    row = [f"{few * 1e3:.0f} ms", f"{many * 1e3:.0f} ms", f"{many / few:.1f}×"]
    publish("many rows", ["51 rows", "512 rows", "ratio"], [row])


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for part in (exact, small, full, rows):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
