from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from seqbatch import Pad, Windows, map_batches, run_layers

conv = partial(nn.Conv1d, 2, 2)
transposed = partial(nn.ConvTranspose1d, 2, 2)

# The layers, their stride, and an overlap that is twice their reach.
MODELS = {
    "same": (lambda: [conv(5, padding=2), nn.Tanh(), conv(3, padding=2, dilation=2)], 1, 8),
    "valid": (lambda: [conv(5), conv(3)], 1, 6),
    "causal": (lambda: [nn.ConstantPad1d((3, 0), 0), conv(4)], 1, 6),
    "full": (lambda: [conv(3, padding=2)], 1, 4),
    "rounds up": (lambda: [conv(3, 2, 1), conv(3, 2, 1)], 4, 6),
    "rounds down": (lambda: [conv(4, 2, 1), nn.AvgPool1d(2)], 4, 8),
    "stride 3": (lambda: [conv(5, 3, 2)], 3, 4),
    "valid with a stride": (lambda: [conv(5, 2), conv(3, padding=1)], 2, 8),
    "patches": (lambda: [conv(4, 4)], 4, 4),
    "transposed": (lambda: [transposed(4, 2, 1)], 1, 2),
    "transposed, longer": (lambda: [transposed(6, 3)], 1, 4),
    "transposed, shorter": (lambda: [transposed(3, 2, 1)], 1, 2),
    "down and up": (lambda: [conv(3, 2, 1), transposed(4, 2, 1)], 2, 8),
    "down and up, rounding down": (lambda: [conv(4, 4), transposed(4, 4)], 4, 8),
}


def assert_joins_exactly(name, sizes, size, overlap, **options):
    model = nn.Sequential(*MODELS[name][0]()).double()
    samples = [torch.randn(2, n, dtype=torch.float64) for n in sizes]
    windows = Windows(samples, size, overlap=overlap, axis=-1)
    with torch.no_grad():
        joined = windows.join([model(window) for window in windows], axis=-1, **options)
        torch.testing.assert_close(joined, [model(sample) for sample in samples])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("sizes", [[131], [48 + 2 * 36], [9, 200, 48, 49, 86, 30]], ids=str)
def test_joined_windows_equal_the_whole_sample(name, sizes):
    assert_joins_exactly(name, sizes, 48, 12)


@given(
    st.sampled_from(list(MODELS)),
    st.lists(st.integers(9, 200), min_size=1, max_size=3),
    st.integers(8, 20),
    st.integers(0, 30),
)
def test_they_do_for_any_size_and_overlap_within_reach(name, sizes, hops, extra):
    _, stride, overlap = MODELS[name]
    assert_joins_exactly(name, sizes, 3 * hops * stride + overlap + extra, overlap + extra)


@pytest.mark.parametrize(
    "name", ["same", "valid", "rounds up", "valid with a stride", "transposed"]
)
def test_map_batches_and_run_layers_give_what_join_takes(name):
    model = nn.Sequential(*MODELS[name][0]()).eval()
    samples = [torch.randn(n, 2) for n in (131, 20, 77)]
    windows = Windows(samples, 32, overlap=8)
    results = map_batches(lambda x: run_layers(model, x.transpose(1, 2)).transpose(1, 2), windows)
    torch.testing.assert_close(windows.join(results), [model(x.T).T for x in samples])


@given(st.integers(1, 40), st.integers(1, 9), st.data())
def test_each_step_comes_from_the_window_in_which_it_is_farthest_from_an_edge(length, size, data):
    windows = Windows([np.arange(length)], size, overlap=data.draw(st.integers(0, size - 1)))
    margins = [np.minimum(window - window[0], window[-1] - window) for window in windows]
    farthest = np.zeros(length, int)
    for window, margin in zip(windows, margins, strict=True):
        farthest[window] = np.maximum(farthest[window], margin)
    assert windows.join(margins)[0].tolist() == farthest.tolist()


@pytest.mark.parametrize(("kernel", "stride"), [(400, 320), (1024, 256), (400, 160)])
@pytest.mark.parametrize("length", [160_000 + 96_000, 300_001])
def test_a_large_stride_is_told_from_its_neighbours(kernel, stride, length):
    def frames(samples):
        return samples[: len(samples) - kernel + 1 : stride]

    windows = Windows([np.arange(length)], 160_000, overlap=64_000)
    [joined] = windows.join(map(frames, windows))
    assert joined.tolist() == frames(np.arange(length)).tolist()


def test_an_unpadded_model_that_halves_a_window_is_not_taken_for_a_strided_one():
    sample = torch.randn(2, 100 + 2 * 40)
    windows = Windows([sample], 100, overlap=60, axis=1)
    for model in (conv(51), conv(3, 2, 1)):
        torch.testing.assert_close(windows.join(map(model, windows), axis=1), [model(sample)])


def test_a_window_may_give_a_single_step():
    windows = Windows([np.arange(3000)], 1000)
    assert windows.join([window[:1] for window in windows])[0].tolist() == [0, 1000, 2000]


def test_stride_says_what_the_results_cannot():
    windows = Windows([np.arange(200)], 100, overlap=50)
    [joined] = windows.join([window[50:] for window in windows], stride=1)
    assert joined.tolist() == list(range(50, 200))
    assert_joins_exactly("transposed, longer", [100], 30, 6, stride=1 / 3)
    assert_joins_exactly("down and up", [101], 30, 8, stride=1)
    with pytest.raises(ValueError, match="no single stride"):
        assert_joins_exactly("same", [100], 30, 8, stride=2)


def test_a_rate_like_three_for_two_is_found_from_several_lengths_and_never_guessed():
    def model(steps):
        return steps[::2].repeat(3)

    samples = [np.arange(n) for n in (131, 7, 100)]
    windows = Windows(samples, 48, overlap=8)
    assert repr(windows.join(map(model, windows))) == repr([*map(model, samples)])
    windows = Windows([np.arange(88)], 48, overlap=8)
    with pytest.raises(ValueError, match=r"no single stride.*pass stride"):
        windows.join(map(model, windows))
    assert len(windows.join(map(model, windows), stride=2 / 3)[0]) == 132


def test_a_stride_that_leaves_much_of_the_length_unexplained_is_not_guessed():
    model = nn.Sequential(conv(3, 3, 1), conv(7))
    sample = torch.randn(2, 56 + 2 * 36)
    windows = Windows([sample], 56, overlap=20, axis=1)
    with pytest.raises(ValueError, match="pass stride"):
        windows.join([model(window) + number for number, window in enumerate(windows)], axis=1)
    torch.testing.assert_close(windows.join(map(model, windows), axis=1, stride=3), [model(sample)])


def test_each_field_of_a_result_has_its_own_rate_and_keeps_its_type():
    def model(steps):
        return {
            "all": steps,
            "half": (steps[::2].numpy(), None),
            "tags": [*map(str, steps.tolist())],
        }

    samples = [torch.arange(n) for n in (23, 0, 4)]
    windows = Windows(samples, 8, overlap=2)
    assert repr(windows.join(map(model, windows))) == repr([*map(model, samples)])


def test_nested_lists_are_joined_on_any_axis():
    sample = [list(range(9)), list(range(10, 19))]
    windows = Windows([sample], 4, overlap=1, axis=1)
    assert windows.join(windows, axis=1) == [sample]


def test_a_padded_batch_of_all_windows_is_joined_with_its_gradients():
    sample = torch.randn(7, 2, requires_grad=True)
    windows = Windows([sample], 4, overlap=2)
    windows.join(Pad()(list(windows)))[0].sum().backward()
    assert sample.grad.eq(1).all()


def test_a_tiny_sample_may_give_one_step_where_the_rate_says_none():
    def frames(samples):
        return samples[: max(len(samples) - 7, 1) : 2]

    samples = [np.arange(n) for n in (61, 2, 0)]
    windows = Windows(samples, 24, overlap=8)
    assert repr(windows.join(map(frames, windows))) == repr([*map(frames, samples)])


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: x.data, r"no single stride.*\(20, 20\), \(15, 20\).*return a Padded"),
        (lambda x: x.data[:, ::2], "no single stride"),
        (lambda x: x.transpose(1, 2), "no single stride.*check axis"),
        (lambda x: x.data.mean(dim=1), "windows.sources"),
        (lambda x: x.lengths, "no steps on axis=0 of the results.*windows.sources"),
        (lambda x: (x, ["text"] * len(x.data)), "no steps on axis=0 of field 1"),
        (lambda x: [row[::3] for row in x.unbind()], "stride of 3.*= 16.*a multiple of 3"),
        (lambda x: x.slice(6), "raise overlap by at least 2"),
    ],
)
def test_results_that_cannot_be_joined_get_an_error_that_names_the_fix(fn, words):
    windows = Windows([torch.randn(41, 7), torch.randn(47, 7)], 20, overlap=4)
    with pytest.raises(ValueError, match=words):
        windows.join(map_batches(fn, windows))


@pytest.mark.parametrize("stride", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("length", [96 + 2 * 55, 170])
def test_a_stride_that_does_not_divide_the_hop_is_refused(stride, length):
    windows = Windows([torch.randn(length)], 96, overlap=41)
    with pytest.raises(ValueError, match=f"stride of {stride}, which does not divide"):
        windows.join([window[::stride] for window in windows])


def test_the_wrong_number_or_mixed_results_are_refused():
    windows = Windows([np.arange(30)], 10)
    first, second, third = windows
    with pytest.raises(ValueError, match=r"each of the 3 windows, but got 2.*map_batches"):
        windows.join([first, second])
    with pytest.raises(ValueError, match="no single stride"):
        windows.join([first, second[:-1], third])
    with pytest.raises(ValueError, match="different structures"):
        windows.join([first, (second,), third])
