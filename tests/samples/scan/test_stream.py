"""A stream looks at its first samples before it measures any."""

import numpy as np
import pandas as pd
import pytest

from seqbatch import BucketStream

pytestmark = pytest.mark.filterwarnings("error")


class Seekable:
    """Its state is the place of the next sample."""

    def __init__(self, samples):
        self.samples, self.start, self.place = samples, 0, 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < len(self.samples):
            self.place += 1
            yield self.samples[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state.get("place", 0)


@pytest.mark.parametrize(
    "make", [lambda n: (np.ones((1, n)),), lambda n: ([1] * (1 + n % 7), [1] * n)]
)
def test_it_resumes_at_any_step_with_the_same_batches(make):
    samples = [(*make(1 + number * 7 % 15), number) for number in range(120)]

    def numbers(batches):
        return [[sample[-1] for sample in batch] for batch in batches]

    stream = BucketStream(Seekable(samples), max_tokens=60, buffer_size=16)
    batches, states = zip(*((batch, stream.state_dict()) for batch in stream), strict=True)
    for done, state in enumerate(states[:-1], 1):
        resumed = BucketStream(Seekable(samples), max_tokens=60, buffer_size=16)
        resumed.load_state_dict(state)
        assert numbers(resumed) == numbers(batches[done:])


def test_a_first_field_that_begins_to_vary_is_capped_again():
    samples = [([1] * (2 if n < 50 else 20), [1] * (1 + n % 5)) for n in range(100)]
    for batch in BucketStream(samples, max_tokens=40):
        assert len(batch) * max(len(row) for pair in batch for row in pair) <= 40


def test_a_cap_is_refused_where_the_first_samples_hid_the_axis():
    samples = [np.ones((1, 9 if n < 20 else 1 + n % 9)) for n in range(100)]
    with pytest.raises(ValueError, match=r"max_tokens would not hold.*Pass axis=1"):
        list(BucketStream(samples, max_tokens=40))


def test_the_sources_error_comes_in_its_turn_and_loses_no_sample():
    source = map(lambda n: ([1] * (6 // n), [1]), [1, 2, 0, 3])  # noqa: C417
    batches = iter(BucketStream(source, 1, buffer_size=1))
    assert [len(next(batches)[0][0]) for _ in range(2)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [len(batch[0][0]) for batch in batches] == [2]


def test_a_table_is_no_stream_of_samples():
    with pytest.raises(TypeError, match="to_dict"):
        list(BucketStream(pd.DataFrame({"text": ["a"]}), 2, key=len))
