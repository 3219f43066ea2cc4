from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from loading.loops.job_same_answers import Tagger, evaluate, make_samples, train, without_terms
from support import torchrun

from seqbatch import PadCollator, map_batches, with_loss_weights


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def one_at_a_time(count):
    rows = (Tagger().scores(PadCollator()([sample])) for sample in make_samples(count))
    return [{"scores": row.data[0].detach()} for row in rows]


def test_micro_batches_and_a_resume_change_no_weight():
    whole = train(1)[0]
    assert (whole["gru.bias_ih_l0"] - Tagger().gru.bias_ih_l0).abs().max() > 0.01
    assert_same(train(4)[0], whole)
    assert_same(train(2, 4, train(4, 6))[0], whole)
    assert_same(evaluate(19), one_at_a_time(19))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_change_no_weight_and_no_result(tmp_path, ranks):
    torch.save(train(4, 6), tmp_path / "six steps.pt")
    torchrun(ranks, Path(__file__).with_name("job_same_answers.py"), tmp_path)
    whole = train(1)[0]
    for rank in range(ranks):
        found = torch.load(tmp_path / f"{rank}.pt")
        assert_same([found["whole"], found["resumed"]], [whole] * 2)
        assert_same(found["without terms"], without_terms())
        assert_same(found["evaluated"], [one_at_a_time(count) for count in (1, 2, 19)])
        assert found["gathered"] == [0, 1, 2, 3, 4]
        assert "results on rank 1" in found["too few"]


def test_a_count_that_is_no_number_is_refused():
    with pytest.raises(TypeError, match="count must be a function"):
        with_loss_weights([], 3)
    for wrong in (-1, torch.ones(2), None, float("nan")):
        with pytest.raises(ValueError, match="one number for a batch"):
            list(with_loss_weights([wrong], lambda batch: batch))


@pytest.mark.slow
def test_results_keep_their_structure_and_come_without_gradients():
    Pair, weight = namedtuple("Pair", "rows total"), torch.ones(1, requires_grad=True)

    def fn(batch):
        names = [f"{length} long" for length in batch.lengths.tolist()]
        total = (weight * batch.data).sum(dim=1)
        return {"pair": Pair(batch, total), "names": names, "array": batch.lengths.numpy()}

    state = torch.get_rng_state()
    first, second = map_batches(fn, [[1], [2, 3]], max_tokens=9, lengths=[1, 2], num_workers=1)
    assert (first["names"], first["array"], second["pair"].rows.tolist()) == ("1 long", 1, [2, 3])
    assert (second["pair"].total, second["pair"].total.requires_grad) == (5, False)
    assert torch.equal(torch.get_rng_state(), state)
    wide = map_batches(lambda batch: batch, [np.ones((2, 3)), np.ones((2, 5))], axis=1)
    assert [row.shape for row in wide] == [(2, 3), (2, 5)]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda batch: batch.data[1:], "batch's 3 samples, but its result has 2 rows"),
        (lambda batch: {"loss": batch.data.sum()}, "field 'loss' has no rows"),
        (lambda batch: None, "no rows"),
    ],
)
def test_a_result_without_a_row_for_each_sample_is_refused(fn, message):
    with pytest.raises(ValueError, match=message):
        map_batches(fn, [[1], [2], [3]])
