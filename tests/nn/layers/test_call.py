"""The arguments that `run_layers` passes on."""

import pytest
import torch
from recurrent import batch_of
from torch import nn

from seqbatch import run_layers

EACH_ROUTE = pytest.mark.parametrize("route", ["auto", "padded", "rows"])


class Model(nn.Module):
    def forward(self, x, extra=None, *others, **options):
        self.extra = extra
        return x


@EACH_ROUTE
@pytest.mark.parametrize(
    ("args", "kwargs", "name"),
    [
        ([torch.ones(3)], {}, "'extra'"),
        ([None, torch.tensor(1.0)], {}, r"'args\[1\]'"),
        ([], {"states": {"h": torch.ones(1, 2)}}, r"'states\.h'"),
        ([], {"memory": batch_of([1, 2, 3])}, "'memory'"),
    ],
)
def test_a_tensor_without_a_row_for_each_sample_is_named(args, kwargs, name, route):
    with pytest.raises(ValueError, match=f"argument {name} has shape .* one row for each sample"):
        run_layers(Model(), batch_of([4, 2]), *args, route=route, **kwargs)


@pytest.mark.parametrize(
    ("lengths", "mask_of"),
    [
        ([4, 4], lambda batch: batch.mask),
        ([4, 4], lambda batch: batch.padding_mask),
        ([4, 2], lambda batch: batch.mask.long()),
        ([4, 2], lambda batch: batch.mask[:, None].float()),
    ],
)
def test_a_bare_mask_is_refused(lengths, mask_of):
    batch = batch_of(lengths)
    with pytest.raises(ValueError, match=r"'extra' is a bare mask.*with_data\(padded\.mask\)"):
        run_layers(Model(), batch, mask_of(batch))


@EACH_ROUTE
def test_another_value_is_passed_as_it_is(route):
    model, value = Model(), {"sizes": [1, 2]}
    run_layers(model, batch_of([4, 4]), value, torch.ones(2, 4), route=route)
    assert model.extra is value


def test_an_unknown_route_is_refused():
    with pytest.raises(ValueError, match="route"):
        run_layers(Model(), batch_of([4, 2]), route="dense")
