from types import SimpleNamespace

import numpy as np
import pytest
import torch

from seqbatch import Pad
from seqbatch._loading.duplicates import all_ranks_hold, digest_of, sure_digest

MAKERS = [
    lambda n: n,
    lambda n: f"text {n}",
    lambda n: [1, 2, n],
    lambda n: [[1], [2, n]],
    lambda n: [{"words": ["a", str(n)]}],
    lambda n: np.full((2, 3), n).T,
    lambda n: np.float32(n),
    lambda n: torch.tensor(n),
    lambda n: torch.full((40,), n, dtype=torch.bfloat16, requires_grad=True),
    lambda n: Pad()([[1, n], [3]]),
    lambda n: (object(), n),
    lambda n: SimpleNamespace(steps=np.full(3, n)),
    lambda n: {"ids": [0] * 500 + [n] * 500},
]


@pytest.mark.parametrize("is_quick", [False, True])
@pytest.mark.parametrize("make", MAKERS)
def test_a_digest_depends_on_the_contents_alone(make, is_quick):
    one, same, other = (digest_of(make(n), is_quick=is_quick) for n in (5, 5, 6))
    assert one == same != other


def test_a_whole_digest_sees_every_value_and_where_fields_end():
    changed = np.zeros(1000)
    changed[501] = 1
    assert digest_of(changed) != digest_of(np.zeros(1000))
    assert digest_of((np.ones(1), np.ones(2))) != digest_of((np.ones(2), np.ones(1)))
    assert digest_of((1, 23)) != digest_of((12, 3))


def test_a_sample_that_contains_itself_has_a_digest():
    sample = {"id": 1}
    sample["parents"] = [sample, sample]
    assert digest_of(sample) == digest_of(sample) != digest_of({"id": 2})


def on_ranks(check, *values):
    """What `check` says on ranks that hold these values."""
    sent = []
    ranks = SimpleNamespace(objects=lambda own: sent.append(own) or sent)
    return [check(ranks, value) for value in values][-1]


def test_all_ranks_must_agree_on_what_can_be_read():
    assert on_ranks(all_ranks_hold, (object(), 1), (object(), 1))
    assert not on_ranks(all_ranks_hold, (object(), 1), (object(), 2))
    assert not on_ranks(all_ranks_hold, [1], [1], [2])


def test_a_digest_is_sure_only_if_all_of_a_batch_can_be_read():
    assert sure_digest([1]) == sure_digest([1]) != sure_digest([2])
    assert sure_digest({"x": torch.ones(2, device="meta"), "task": "tagging"}) is None
    assert sure_digest(1) is None
