import copy
import io
import operator
import pdb
import pickle
import pprint
import reprlib
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import scatter_gather
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from seqbatch import (
    Pad,
    PadCollator,
    Padded,
    map_batches,
    masked_loss,
    masked_mean,
    with_loss_weights,
)


@pytest.fixture
def batch():
    return PadCollator()([torch.randn(3, 2), torch.randn(1, 2)])


@pytest.mark.parametrize(
    "misuse",
    [
        *(lambda x: x.shape, lambda x: x.float(), lambda x: x[:, 0]),
        *(lambda x: x - x, lambda x: x / 2, lambda x: -x, lambda x: 1 + x, lambda x: x + 1),
        *(lambda x: x * 0.5, lambda x: x + x.data, lambda x: x.data - x, lambda x: x.data * x),
        *(nn.LSTM(2, 2), nn.Linear(2, 2), torch.relu, lambda x: nn.MSELoss()(x.data, x)),
        *(lambda x: x * 2, lambda x: 2 * x, lambda x: x + x),
        *(lambda x: operator.add(x, (1,)), lambda x: operator.add((1,), x)),
        *(lambda x: operator.iadd(x, x), lambda x: operator.imul(x, 2)),
        *(lambda x: x[torch.tensor([1])], lambda x: x[torch.tensor(1)], lambda x: x[np.int64(1)]),
        *(lambda x: x[[0]], lambda x: x[True], lambda x: x[None], lambda x: x[x.mask]),
        *(lambda x: 0 in x, lambda x: x.count(0), lambda x: x.index(x.data), reversed),
        *(np.asarray, np.mean, lambda x: torch.cat([x, x])),
    ],
)
def test_using_it_as_a_tensor_gets_an_error_that_teaches(batch, misuse):
    advice = r"(?s)run_layers.*UnbiasedLoss.*\.data.*output="
    with pytest.raises((AttributeError, TypeError), match=advice):
        misuse(batch)


@pytest.mark.parametrize(
    ("sample", "cure"),
    [
        ((np.ones((3, 2)), 1), "Pass the field"),
        ({"steps": np.ones((3, 2))}, "Pass the field"),
        (np.ones((3, 2), object), "to_numpy"),
    ],
)
def test_a_batch_that_is_no_padded_gets_the_cure_for_its_kind(sample, cure):
    with pytest.raises(TypeError, match=cure):
        masked_mean(PadCollator()([sample, sample]))


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_a_comparison_with_numbers_is_refused_on_either_side(name):
    tags = Pad()([[1, 2], [3]])
    for other in (tags, tags.data, tags.data.numpy(), tags.data.tolist(), 0, 0.5, np.int64(1)):
        for pair in [(tags, other), (other, tags)]:
            with pytest.raises(TypeError, match=r"\.data"):
                getattr(operator, name)(*pair)


def test_each_method_of_a_tuple_is_refused_or_kept_on_purpose():
    inherited = {name for name in vars(tuple) if getattr(Padded, name) is getattr(tuple, name)}
    assert inherited == {"__getattribute__", "__iter__"}


def test_it_answers_the_questions_that_are_asked_of_any_batch(batch):
    assert batch
    assert batch not in (None, (), [], {}, "auto")
    assert batch in [None, batch]
    assert "loss" not in batch
    assert {batch: 1, Padded(*batch): 2}[batch] == 1


def test_it_has_no_attribute_that_frameworks_probe_for(batch):
    assert not any(hasattr(batch, name) for name in ("shape", "pin_memory", "keys", "__array__"))


def test_it_is_indexed_as_a_tuple(batch):
    assert batch[0] is batch.data
    assert len(batch[:2]) == 2


@pytest.mark.parametrize(
    "count",
    [
        lambda batch: len(batch),
        lambda batch: sum(map(len, [batch])),
        lambda batch: list(with_loss_weights([batch], len)),
        lambda batch: map_batches(lambda x: [len(x)], [[1]]),
        lambda batch: map_batches(len, [[1]]),
        lambda batch: checkpoint(lambda x: len(x), batch, use_reentrant=False),
        torch.compiler.disable(lambda batch: len(batch)),
    ],
)
def test_the_users_len_is_refused(batch, count):
    with pytest.raises(TypeError, match=r"len\(padded\.data\)"):
        count(batch)


def test_it_unpacks_in_every_way(batch):
    first, *rest = batch
    match batch:
        case (data, lengths, mask):
            matched = (data, lengths, mask)
    ways = [(first, *rest), matched, list(batch), tuple(batch), [*batch], Padded(*batch)]
    ways += [Padded._make(batch), copy.copy(batch), _pytree.tree_map(lambda part: part, batch)]
    assert all([*map(id, parts)] == [*map(id, batch)] for parts in ways)
    assert batch._replace(data=batch.mask).data is batch.mask
    with pytest.raises(TypeError, match="length"):
        batch._replace(length=1)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_it_pickles(batch, protocol):
    torch.testing.assert_close(pickle.loads(pickle.dumps(batch, protocol)), batch)


def test_it_is_displayed(batch):
    shown = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO("pp batch\nc\n"), stdout=shown, nosigint=True)
    tracer = sys.gettrace()
    debugger.run("pass", {"batch": batch})
    sys.settrace(tracer)  # pdb has removed that of a coverage tool
    assert "lengths=tensor([3, 1])" in shown.getvalue()
    assert "lengths=tensor([3, 1])" in pprint.pformat({"x": batch})
    assert reprlib.repr(batch).startswith("Padded(")


def test_data_parallel_scatters_and_gathers_it(batch, monkeypatch):
    """Only the copies between GPUs are replaced."""
    monkeypatch.setattr(scatter_gather.Scatter, "apply", lambda _, __, dim, x: x.chunk(2, dim))
    monkeypatch.setattr(scatter_gather.Gather, "apply", lambda _, dim, *xs: torch.cat(xs, dim))
    shares = scatter_gather.scatter({"x": batch}, [0, 1])
    assert [share["x"].lengths.tolist() for share in shares] == [[3], [1]]
    torch.testing.assert_close(scatter_gather.gather(shares, 0)["x"], batch)


def test_a_compiled_function_with_breaks_rebuilds_it_and_is_not_compiled_again(batch):
    def step(padded):
        doubled = padded._replace(data=2 * padded.data)
        loss = masked_loss(nn.functional.l1_loss, doubled, padded) / len(padded.data)
        return loss, Padded(part + part.new_zeros(()) for part in doubled)

    compiled = torch.compile(step, backend="eager")
    compiled(batch)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(copy.deepcopy(batch)), step(batch))
