"""Each way of using accelerate, in one launch: this rank's batches, warnings and error."""

import json
import re
import sys
import warnings
from itertools import islice
from pathlib import Path

import exact_accelerate
from accelerate import Accelerator, DataLoaderConfiguration, PartialState
from accelerate.data_loader import prepare_data_loader
from support import spread_lengths
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from seqbatch import BucketSampler, PadCollator, Padded

LENGTHS = spread_lengths(101)
DATASET = [[index] * length for index, length in enumerate(LENGTHS)]
MAX_TOKENS = 500


def unprepared(kind=BucketSampler, **options):
    sampler = kind(LENGTHS, max_tokens=MAX_TOKENS)
    return sampler, DataLoader(DATASET, batch_sampler=sampler, collate_fn=PadCollator(), **options)


def prepared(accelerator, **options):
    sampler, loader = unprepared(**options)
    return sampler, accelerator.prepare(loader)


def configured(**options):
    return Accelerator(dataloader_config=DataLoaderConfiguration(**options))


def seen(batches, steps=None):
    batches = list(islice(batches, steps))
    assert all(type(batch) is Padded for batch in batches)
    return [batch.data[:, 0].tolist() for batch in batches]


def third_epoch(loader, steps=None):
    loader.set_epoch(2)
    return seen(loader, steps)


def resumed(accelerator, **options):
    """Stop after three steps of the third epoch, and go on without `set_epoch`."""
    (first, loader), (second, again) = (prepared(accelerator, **options) for _ in range(2))
    before = third_epoch(loader, 3)
    second.resume(first.state_after(3))
    return [before + seen(again), seen(again)]


def without_accelerator():
    return [seen(prepare_data_loader(unprepared()[1]))]


def plain():
    loader = prepared(Accelerator())[1]
    epochs = [seen(loader) for _ in range(4)]
    assert len(loader) == len(epochs[0])
    return epochs


def fixed_shapes():
    sampler = BucketSampler(LENGTHS, max_tokens=MAX_TOKENS, shapes=3, heaviest_first=True)
    collate = PadCollator(shapes=sampler.shapes)
    loader = Accelerator().prepare(DataLoader(DATASET, batch_sampler=sampler, collate_fn=collate))
    epochs = [list(loader) for _ in range(3)]
    assert len({batch.data.shape for epoch in epochs for batch in epoch}) <= 3
    return [seen(epoch) for epoch in epochs]


class Delegating(BucketSampler):
    def __iter__(self):
        yield from super().__iter__()


def resume_of_a_subclass():
    return resumed(Accelerator(), kind=Delegating)


def resume():
    return resumed(Accelerator())


def resume_with_stateful_workers():
    return resumed(configured(use_stateful_dataloader=True), num_workers=2)


def loaders_state(epoch=None):
    accelerator = configured(use_stateful_dataloader=True)
    loader, again = (prepared(accelerator)[1] for _ in range(2))
    before = third_epoch(loader, 3)
    again.load_state_dict(loader.state_dict())
    if epoch is not None:
        again.set_epoch(epoch)
    return [before + seen(again), seen(again)]


def loaders_state_and_epoch():
    return loaders_state(epoch=2)


def skip_first_batches():
    accelerator = Accelerator()
    loader, again = (prepared(accelerator)[1] for _ in range(2))
    again.set_epoch(2)
    return [third_epoch(loader, 3) + seen(accelerator.skip_first_batches(again, 3))]


def tensor_parallel():
    accelerator = Accelerator()
    accelerator.state.device_mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    try:
        return resumed(accelerator)
    finally:
        accelerator.state.device_mesh = None


def exact_recipe():
    return [[exact_accelerate.main()]]


def dispatch():
    return [seen(prepared(configured(dispatch_batches=True))[1])]


def wrong_argument():
    loader = DataLoader(DATASET, sampler=unprepared()[0], collate_fn=PadCollator())
    return [seen(Accelerator().prepare(loader))]


def arguments_after_prepare():
    loader = prepared(Accelerator())[1]
    TrainingArguments(sys.argv[1], use_cpu=True)  # which empties accelerate's shared state
    return [seen(loader)]


def outcome(scenario):
    epochs, error = [], ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            epochs = scenario()
        except (ValueError, TypeError) as raised:
            error = str(raised)
    others = re.compile("/torchdata/|<frozen importlib")  # an extension may warn as it is loaded
    said = [str(one.message) for one in caught if not others.search(one.filename)]
    return {"epochs": epochs, "said": " ".join([*said, error]).strip()}


if __name__ == "__main__":
    rank = PartialState(cpu=True).process_index
    scenarios = [
        *(without_accelerator, plain, resume, resume_with_stateful_workers, loaders_state),
        *(loaders_state_and_epoch, skip_first_batches, tensor_parallel, dispatch, wrong_argument),
        *(exact_recipe, fixed_shapes, resume_of_a_subclass),
        arguments_after_prepare,
    ]
    outcomes = {scenario.__name__: outcome(scenario) for scenario in scenarios}
    (Path(sys.argv[1]) / f"{rank}.json").write_text(json.dumps(outcomes))
    PartialState(cpu=True).wait_for_everyone()
    PartialState(cpu=True).destroy_process_group()
