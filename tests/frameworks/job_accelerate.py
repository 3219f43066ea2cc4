"""Each way of using accelerate, in one launch: this rank's batches, warnings and error."""

import json
import re
import sys
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import exact_accelerate
from accelerate import Accelerator, DataLoaderConfiguration, PartialState
from accelerate.data_loader import prepare_data_loader
from support import flat, spread_lengths
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from seqbatch import BinPackSampler, BucketSampler, PadCollator, Padded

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


def skip_and_then_set_epoch():
    accelerator = Accelerator()
    loader, again = (prepared(accelerator)[1] for _ in range(2))
    skipping = accelerator.skip_first_batches(again, 3)
    skipping.set_epoch(2)
    return [third_epoch(loader, 3) + seen(skipping)]


def skip_in_an_unknown_epoch():
    accelerator = Accelerator()
    return [seen(accelerator.skip_first_batches(prepared(accelerator)[1], 3))]


def resume_and_skip():
    accelerator = Accelerator()
    sampler, loader = prepared(accelerator)
    sampler.resume(sampler.state_after(3))
    return [seen(accelerator.skip_first_batches(loader, 3))]


def restarted_from_save_state(kind=BucketSampler, **options):
    """In the second epoch after three steps, with no `set_epoch` anywhere."""
    folder = Path(sys.argv[1], "state")
    first = configured(**options)
    loader = prepared(first)[1]
    seen(loader)
    before = seen(loader, 3)
    first.save_state(folder)
    first.wait_for_everyone()
    second = configured(**options)
    again = prepared(second, kind=kind)[1]
    second.load_state(folder)
    second.wait_for_everyone()
    return second, before, again


def save_state_and_skip(kind=BucketSampler):
    accelerator, before, again = restarted_from_save_state(kind)
    return [before + seen(accelerator.skip_first_batches(again, 3)), seen(again)]


def skip_other_batches():
    return save_state_and_skip(partial(BucketSampler, seed=1))


def save_state_of_a_stateful_loader():
    _, before, again = restarted_from_save_state(use_stateful_dataloader=True)
    return [before + seen(again), seen(again)]


def epoch_set_on_the_sampler():
    sampler, loader = prepared(Accelerator())
    sampler.set_epoch(2)
    return [seen(loader), seen(loader)]


def with_options(**options):
    return [seen(prepared(Accelerator(), kind=partial(BucketSampler, **options))[1])]


def rank_given_too():
    return with_options(rank=PartialState().process_index, world_size=2)


def other_rank_given():
    return with_options(rank=0, world_size=3)


def other_seeds():
    return with_options(seed=PartialState().process_index)


def a_look_on_one_rank():
    accelerator = Accelerator()
    sampler, loader = unprepared()
    prepared_loader = accelerator.prepare(loader)
    if accelerator.is_main_process:
        seen(prepared_loader, 1)
    accelerator.wait_for_everyone()
    epochs = [seen(prepared_loader), seen(prepared_loader)]
    assert sampler.epoch == 1
    return epochs


def not_prepared():
    Accelerator()
    loader = unprepared()[1]
    assert seen(loader, 1)
    return [seen(loader)]


def evaluated_on_main():
    sampler = BucketSampler(LENGTHS, 1, shuffle=False)
    loader = DataLoader(DATASET, batch_sampler=sampler, collate_fn=PadCollator())
    return [seen(loader) if Accelerator().is_main_process else []]


def gathered(sampler, workers=0, **options):
    accelerator = configured(**options)
    loader = DataLoader(range(len(sampler.lengths)), batch_sampler=sampler, num_workers=workers)
    loader = accelerator.prepare(loader)
    steps = [accelerator.gather_for_metrics(batch).tolist() for batch in loader]
    assert len(steps) == len(loader)
    return [flat(steps)]


def gathered_by_tokens():
    return gathered(BucketSampler(LENGTHS, max_tokens=MAX_TOKENS, shuffle=False), workers=1)


def gathered_singly():
    return gathered(BucketSampler(LENGTHS, 1, shuffle=False))


def gathered_in_bins():
    return gathered(BinPackSampler(LENGTHS, max_tokens=MAX_TOKENS, shuffle=False))


def dispatched_evenly():
    return gathered(BucketSampler(LENGTHS[:100], 5, shuffle=False), dispatch_batches=True)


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
        *(skip_and_then_set_epoch, skip_in_an_unknown_epoch, resume_and_skip, save_state_and_skip),
        *(skip_other_batches, save_state_of_a_stateful_loader, epoch_set_on_the_sampler),
        *(rank_given_too, other_rank_given, other_seeds, a_look_on_one_rank, not_prepared),
        *(evaluated_on_main, gathered_by_tokens, gathered_singly, gathered_in_bins),
        *(dispatched_evenly, arguments_after_prepare),
    ]
    outcomes = {scenario.__name__: outcome(scenario) for scenario in scenarios}
    (Path(sys.argv[1]) / f"{rank}.json").write_text(json.dumps(outcomes))
    PartialState(cpu=True).wait_for_everyone()
    PartialState(cpu=True).destroy_process_group()
