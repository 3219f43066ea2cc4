"""A report ends with a line that can be pasted, and that gives each sample its own result."""

import pytest
import torch
from blocks import Block, convolution
from torch import nn

from seqbatch import PadCollator, Padded, check_padding, run_layers


def classify(self, x, lengths=None, *, mask=None, scale=1):
    steps = x.data if x.shape[2] != 4 else x.data.transpose(1, 2)
    return self.layers(steps).cumsum(2).mean(dim=2) * scale


def with_lengths(rows):
    padded = PadCollator()(rows)
    return padded.data, padded.lengths


CALLS = {
    "batch.transpose(1, 2)": (lambda model, x: model(x.data.transpose(1, 2)), PadCollator()),
    "batch, batch.lengths, mask=batch.with_data(batch.padding_mask), scale=2": (
        lambda model, x: model(x.data, x.lengths, mask=x.padding_mask, scale=2),
        PadCollator(side="left"),
    ),
    "batch['clip']": (
        lambda model, batch: model(x=batch["clip"].data),
        lambda rows: {"clip": PadCollator()(rows)},
    ),
    "Padded.from_lengths(batch[0], batch[1]), Padded.from_lengths(batch[0], batch[1]).lengths": (
        lambda model, batch: model(*batch),
        with_lengths,
    ),
}


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
@pytest.mark.parametrize("arguments", CALLS)
def test_the_last_line_is_the_cure(arguments, norm):
    call, collate = CALLS[arguments]
    model = Block(classify, layers=nn.Sequential(convolution(), norm(4)))
    rows = [torch.randn(length, 4) for length in (9, 5, 12)]
    report = check_padding(model, rows, collate_fn=collate, forward=lambda x: call(model, x))
    line = str(report).splitlines()[-1].strip()
    assert line == f"run_layers(model, {arguments})"
    names = {"run_layers": run_layers, "Padded": Padded, "model": model.eval()}
    found = eval(line, names | {"batch": collate(rows)})
    torch.testing.assert_close(found, torch.cat([call(model, collate([row])) for row in rows]))


def test_a_model_that_needs_a_padded_gets_advice_for_its_layer():
    model = Block(lambda self, x: self.rnn(x.with_data(x.data).data)[0])
    model.rnn = nn.GRU(4, 2, batch_first=True, bidirectional=True)
    report = str(check_padding(model, [torch.randn(length, 4) for length in (9, 5)]))
    assert report.endswith("(GRU).\nIn the code that calls it, write:\n    run_rnn(layer, padded)")
