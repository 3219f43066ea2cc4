"""torchdata's StatefulDataLoader saves and restores the sampler with no help.

python examples/with_torchdata.py
"""

from torchdata.stateful_dataloader import StatefulDataLoader
from toy import make_dataset

from seqbatch import BucketSampler, PadCollator


def make_loader():
    dataset = make_dataset()
    sampler = BucketSampler.from_dataset(dataset, batch_size=8)
    options = {"collate_fn": PadCollator(), "num_workers": 2}
    return StatefulDataLoader(dataset, batch_sampler=sampler, **options)


if __name__ == "__main__":
    loader = make_loader()
    seen = []
    for steps, batch in enumerate(loader, 1):
        seen += batch["index"].tolist()
        if steps == 5:
            break
    state = loader.state_dict()

    loader = make_loader()
    loader.load_state_dict(state)
    rest = [index for batch in loader for index in batch["index"].tolist()]
    print(f"{len(seen)} samples before, {len(rest)} after, {len(set(seen + rest))} distinct")
