"""Put all ranks' results in dataset order."""

from typing import Any

import torch.distributed as distributed

from seqbatch._base.arguments import Array
from seqbatch._base.ranks import has_process_group
from seqbatch._samples.structure import map_tensors


def gather_results(
    results: Any, indices: Array, samples: int, world_size: int, group: Any
) -> list[Any]:
    """`indices` are this rank's samples, in the order of its `results`."""
    shares: list[Any] = [(indices, list(results))]
    if world_size > 1:
        if not has_process_group():
            raise ValueError(
                f"gather needs the results of all {world_size} ranks, but there is no process "
                "group. Call torch.distributed.init_process_group first."
            )
        # A view would be sent with all of the tensor that it is part of.
        own = (
            indices,
            map_tensors(shares[0][1], lambda tensor: tensor.detach().to("cpu", copy=True)),
        )
        shares = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(shares, own, group)
    ordered: list[Any] = [None] * samples
    for rank, (places, values) in reversed([*enumerate(shares)]):
        if len(values) != len(places):  # only now, so that every rank raises and none waits
            where = f" on rank {rank}" if world_size > 1 else ""
            raise ValueError(
                f"gather got {len(values):,} results{where}, but "
                f"the pass had {len(places):,} samples. Pass one for each sample, in the order "
                "that they came: extend a list with each batch's."
            )
        for place, value in zip(places.tolist()[::-1], values[::-1], strict=True):
            ordered[place] = value
    return ordered
